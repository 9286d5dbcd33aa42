/* This process's shared page, and its line to the governor.
 *
 * The shared page is an anonymous file, so it needs no disk and leaves nothing behind. Each ring carries its
 * descriptor, so a new governor learns of the process in the same way as the first one did. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "shim.h"

#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

struct shared_page *_Atomic shared_page;
static _Atomic pid_t owner;
static atomic_bool attaching = true;
static int shared_page_fd = -1;
static struct sockaddr_un governor = {.sun_family = AF_UNIX};
static cell gpu_totals[MAX_GPUS];

/* Read at load, before the program can clear its environment. The value is "JOB:PATH". */
static uint64_t job;
__attribute__((constructor)) static void read_environment(void) {
    const char *text = getenv("_ELBOWROOM_JOB");
    if (!text) return;
    flight_read_environment();
    for (; *text >= '0' && *text <= '9'; text++) job = job * 10 + (uint64_t)(*text - '0');
    if (*text == ':' && strlen(text + 1) < sizeof governor.sun_path) strcpy(governor.sun_path, text + 1);
}

/* For elbowroom.guard(), which loads us into a process that no supervisor started. */
EXPORT void elbowroom_join(const char *notify_socket) {
    if (!job && !shared_page) read_environment(); /* a Ray task loads us before it has been given its job */
    if (!job && !governor.sun_path[0] && strlen(notify_socket) < sizeof governor.sun_path)
        strcpy(governor.sun_path, notify_socket);
    /* Our run path leads this name to us, and the loader remembers that for whoever asks for it next. */
    if (!dlopen("libcuda.so", RTLD_LAZY)) dlerror();
}

bool process_is_standalone(void) { return !job; }

const char *process_notify_socket(void) { return governor.sun_path; }

/* Returns its id, or 0. */
uint64_t process_start_thread(void *(*run)(void *)) {
    sigset_t all, before;
    sigfillset(&all); /* the program's signals are not for our threads */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, NULL) == 0;
    if (started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started ? (uint64_t)thread : 0;
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static struct shared_page *create_shared_page(void) {
    int first = (int)syscall(SYS_memfd_create, "elbowroom", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (first < 0) return NULL;
    int fd = fcntl(first, F_DUPFD_CLOEXEC, 3); /* never stand in for a closed stdout */
    close(first);
    /* The governor knows us alive by this lock: it ends at exit and at exec, and no child inherits it. */
    struct flock lock = {.l_type = F_WRLCK};
    struct shared_page *page = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, sizeof *page) == 0 && fcntl(fd, F_ADD_SEALS, SEALS) == 0 &&
        fcntl(fd, F_SETLK, &lock) == 0)
        page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED) {
        if (fd >= 0) close(fd);
        return NULL;
    }
    page->magic = SHARED_PAGE_MAGIC;
    page->job = job;
    shared_page_fd = fd;
    return page;
}

/* False in a child, forked or cloned, of a process that had used the GPU. The driver refuses such a
 * child, and it must touch neither its parent's records nor its parent's locks. */
bool process_is_attached(void) { return shared_page && owner == getpid(); }

bool process_attach(void) {
    pid_t self = getpid(), found = 0;
    if (!owner) python_find(); /* takes the loader's lock, so not while other threads wait for us */
    if (atomic_compare_exchange_strong(&owner, &found, self)) {
        shared_page = create_shared_page();
        if (shared_page) helper_start();
        if (shared_page) park_start();
        attaching = false;
    } else if (found != self) {
        return false;
    }
    while (attaching) usleep(100);
    return shared_page != NULL;
}

struct gpu *process_gpu(int gpu) {
    if (gpu < 0 || gpu >= MAX_GPUS || !process_attach()) return NULL;
    struct gpu *entry = &shared_page->gpus[gpu];
    if (!entry->known) {
        uint8_t uuid[16];
        uint64_t total_bytes;
        if (!driver_describe(gpu, uuid, &total_bytes)) return NULL;
        memcpy(entry->uuid, uuid, sizeof uuid);
        gpu_totals[gpu] = total_bytes;
        entry->known = 1;
    }
    return entry;
}

uint64_t process_gpu_total(int gpu) { return gpu_totals[gpu]; }

bool process_ring_governor(void) {
    /* The program may have closed our descriptor, and the number may now be a file of its own. */
    if (!governor.sun_path[0] || fcntl(shared_page_fd, F_GET_SEALS) != SEALS) return false;
    int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0) return false;
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.space = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &shared_page_fd, sizeof(int));
    struct iovec body = {"!", 1};
    struct msghdr message = {.msg_name = &governor,
                             .msg_namelen = sizeof governor,
                             .msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    bool sent = sendmsg(sender, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
    close(sender);
    return sent;
}

/* Safe in a signal handler. */
void process_wake(void) {
    shared_page->bell++;
    syscall(SYS_futex, &shared_page->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Read the bell before looking for news, and pass that value: then no wake-up is missed. */
void process_sleep(uint32_t bell, uint64_t ns) {
    struct timespec timeout = {(time_t)(ns / SECOND), (long)(ns % SECOND)};
    syscall(SYS_futex, &shared_page->bell, FUTEX_WAIT, bell, &timeout, NULL, 0);
}
