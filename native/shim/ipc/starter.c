/* Finds the governor of a standalone process, and starts one if none is running.
 *
 * Both are left to the starter, a shell command that runs _protocol/starter.py. It writes the path of the
 * governor's socket, and exits once a governor listens there. It also leaves a link to that socket, the
 * shortcut, so that later processes with the same settings need not run it. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ipc/ipc.h"

#define COMMAND_FILE "start-governor.sh" /* beside our link, in the folder that `enable` makes */
#define SOCKET_LIMIT (500 * MS)          /* how long a new context waits to learn of the socket */
#define START_LIMIT (10 * SECOND)        /* and a call that has failed, for a governor to start */
#define RUN_LIMIT_MS 90000
#define ACCEPT_LIMIT (2 * SECOND)
#define PAUSE_AFTER_FAILURE (60 * SECOND)
#define MOST_COMMAND_BYTES (64 << 10)
#define MOST_DESCRIPTORS 65536 /* that are closed one by one, on a kernel without close_range */
#ifndef SYS_close_range
#define SYS_close_range 436
#endif

static char *_Atomic command;
static char **environment; /* a copy, since the program may change its own at any time */
static char shortcut[96];
static atomic_bool is_running;
static atomic_u64 began_ns, paused_until_ns;

static char **copy_environment(void) {
    size_t count = 0, copied = 0;
    while (environ && environ[count]) count++;
    char **copy = calloc(count + 1, sizeof *copy);
    for (size_t index = 0; copy && index < count; index++)
        if ((copy[copied] = strdup(environ[index]))) copied++;
    return copy;
}

/* Names the shortcut after all that _platform/paths.py chooses a governor by. */
static void name_shortcut(void) {
    static const char *const variables[] = {"HOME",           "XDG_STATE_HOME",     "XDG_CONFIG_HOME",
                                            "ELBOWROOM_HOME", "ELBOWROOM_SIMULATE", "SLURM_JOB_ID"};
    struct utsname host;
    const char *home = getenv("ELBOWROOM_HOME");
    if (uname(&host) || (home && *home && *home != '/')) return; /* it would depend on the directory */
    uint64_t key = hash_text(HASH_SEED, host.nodename);
    for (size_t index = 0; index < COUNT(variables); index++) {
        const char *value = getenv(variables[index]);
        key = hash_text(hash_text(key, "\n"), value ? value : "");
    }
    snprintf(shortcut, sizeof shortcut, "/tmp/elbowroom-%u/shortcut-%016llx", (unsigned)geteuid(),
             (unsigned long long)key);
}

/* Gives the starter's command. elbowroom.guard() calls it. A job's supervisor starts its governors. */
EXPORT void elbowroom_set_starter(const char *text) {
    if (command || !process_is_standalone() || !(environment = copy_environment())) return;
    name_shortcut();
    command = strdup(text);
}

void starter_read_command(void) {
    Dl_info self;
    char path[PATH_MAX];
    const char *slash = dladdr((void *)starter_read_command, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (!slash) return;
    snprintf(path, sizeof path, "%.*s/" COMMAND_FILE, (int)(slash - self.dli_fname), self.dli_fname);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    char *text = calloc(MOST_COMMAND_BYTES, 1);
    if (text && read(file, text, MOST_COMMAND_BYTES - 1) > 0) elbowroom_set_starter(text);
    free(text);
    close(file);
}

bool starter_exists(void) { return command && process_is_standalone(); }

/* By system call, since glibc before 2.33 has no function named lstat. */
static bool is_private(const char *folder) {
    struct stat found;
    return syscall(SYS_newfstatat, AT_FDCWD, folder, &found, AT_SYMLINK_NOFOLLOW) == 0 &&
           S_ISDIR(found.st_mode) && found.st_uid == geteuid() && !(found.st_mode & 077);
}

/* The shortcut is trusted only in a folder that is ours alone. */
static void follow_shortcut(void) {
    char folder[sizeof shortcut], target[sizeof(struct sockaddr_un)] = "";
    if (!shortcut[0]) return;
    *strrchr(strcpy(folder, shortcut), '/') = '\0';
    if (is_private(folder) && readlink(shortcut, target, sizeof target - 1) > 0) process_set_governor(target);
}

/* Runs in a child that shares our memory but not our descriptors, and ends once the starter is running. */
static int launch(void *output) {
    if (dup2(*(int *)output, STDOUT_FILENO) < 0 || fcntl(STDOUT_FILENO, F_SETFD, 0) || setsid() < 0) return 1;
    close(STDIN_FILENO);
    if (syscall(SYS_close_range, STDERR_FILENO, ~0u, 0))
        for (int descriptor = STDERR_FILENO; descriptor < MOST_DESCRIPTORS; descriptor++) close(descriptor);
    if (open("/dev/null", O_RDWR) != STDIN_FILENO || dup(STDIN_FILENO) != STDERR_FILENO) return 1;
    posix_spawnattr_t options;
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawnattr_init(&options);
    posix_spawnattr_setsigdefault(&options, &all);
    posix_spawnattr_setsigmask(&options, &none);
    posix_spawnattr_setflags(&options, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);
    char *arguments[] = {"sh", "-c", command, "sh", shortcut, NULL};
    return posix_spawn(&(pid_t){0}, "/bin/sh", NULL, &options, arguments, environment);
}

/* Starts the starter as an orphan. The child in between has no exit signal, so the program gets no SIGCHLD,
 * and its wait() does not see it. */
static void spawn(int output) {
    static _Alignas(16) char stack[128 << 10];
    pid_t child = clone(launch, stack + sizeof stack, CLONE_VM | CLONE_VFORK, &output);
    if (child > 0) waitpid(child, NULL, __WCLONE);
}

/* Reads until the starter has exited. The path comes in one write, with a newline. Any other line is a
 * message. */
static void read_socket_path(int input) {
    static bool has_said;
    char text[NOTICE_SIZE];
    ssize_t length;
    while (poll(&(struct pollfd){.fd = input, .events = POLLIN}, 1, RUN_LIMIT_MS) > 0 &&
           (length = read(input, text, sizeof text - 1)) > 0) {
        text[length] = '\0';
        if (text[0] != '/' && !has_said) write_stderr(text), has_said = true;
        if (text[0] != '/' || text[length - 1] != '\n') continue;
        text[length - 1] = '\0';
        process_set_governor(text);
        process_notify_governor();
    }
}

static bool is_accepted(void) { return shared_page->heartbeat_ns > began_ns; }

static void *run(void *unused) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) == 0) {
        spawn(ends[1]);
        close(ends[1]);
        read_socket_path(ends[0]);
        close(ends[0]);
    }
    if (process_notify_governor())
        for (uint64_t deadline = now_ns() + ACCEPT_LIMIT; !is_accepted() && now_ns() < deadline;)
            usleep(2000);
    paused_until_ns = now_ns() + (is_accepted() ? SECOND : PAUSE_AFTER_FAILURE);
    is_running = false;
    process_wake();
    request_print_notice(); /* of a bad setting, since no call may be waiting to print it */
    return unused;
}

/* Runs the starter, on a thread of its own, unless it is running or has just run. */
void starter_run(void) {
    if (!starter_exists() || now_ns() < paused_until_ns || atomic_exchange(&is_running, true)) return;
    began_ns = now_ns();
    if (!start_thread(run)) is_running = false;
}

/* Joins the governor at the first use of a GPU, or has one started. It does not wait. */
void starter_begin(void) {
    if (!starter_exists()) return;
    if (!process_knows_governor()) follow_shortcut();
    if (!process_notify_governor()) starter_run();
}

/* Returns whether a governor is worth waiting for. It is safe in a signal handler. */
bool starter_is_starting(void) { return is_running && now_ns() < began_ns + START_LIMIT; }

/* Returns whether the socket is about to be known, where a governor may be listening already. */
bool starter_is_looking(void) {
    return is_running && !process_knows_governor() && now_ns() < began_ns + SOCKET_LIMIT;
}
