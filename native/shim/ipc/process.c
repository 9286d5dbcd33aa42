/* Creates this process's shared page, and notifies the governor.
 *
 * The page is an anonymous file, so it needs no disk and leaves nothing behind. Each notification carries
 * its descriptor, so a new governor learns of the process in the same way as the first one did. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "record/record.h"

#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

struct page *_Atomic shared_page;
static _Atomic pid_t owner;
static atomic_bool attaching = true, knows_governor;
static int shared_page_fd = -1;
static struct sockaddr_un governor = {.sun_family = AF_UNIX};
static atomic_u64 gpu_totals[MAX_GPUS];

/* Read at load, before the program can clear its environment. The value is "JOB:PATH". */
static uint64_t job;
static void read_environment(void) {
    const char *text = getenv("_ELBOWROOM_JOB");
    if (!text) return;
    flight_set_folder(getenv("_ELBOWROOM_FLIGHT"));
    for (; *text >= '0' && *text <= '9'; text++) job = job * 10 + (uint64_t)(*text - '0');
    if (*text == ':') process_set_governor(text + 1);
}

__attribute__((constructor)) static void on_load(void) {
    read_environment();
    if (!job) starter_read_command();
}

void process_set_governor(const char *notify_socket) {
    if (strlen(notify_socket) >= sizeof governor.sun_path) return;
    strcpy(governor.sun_path, notify_socket);
    knows_governor = true;
}

bool process_knows_governor(void) { return knows_governor; }

/* Names the governor's socket. elbowroom.guard() calls it in a process that no supervisor started. */
EXPORT void elbowroom_join(const char *notify_socket) {
    if (!job && !shared_page) read_environment(); /* a Ray task loads us before it has been given its job */
    if (!job && !knows_governor) process_set_governor(notify_socket);
    /* Our run path resolves this name to the shim, and the loader remembers that for later look-ups. */
    if (!dlopen("libcuda.so", RTLD_LAZY)) dlerror();
}

bool process_is_standalone(void) { return !job; }

uint64_t process_job(void) { return job; }

void process_set_job(uint64_t number) { job = number; }

static struct page *create_shared_page(void) {
    int first = (int)syscall(SYS_memfd_create, "elbowroom", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (first < 0) return NULL;
    int fd = fcntl(first, F_DUPFD_CLOEXEC, 3); /* never stand in for a closed stdout */
    close(first);
    /* This lock tells the governor that we live: it ends at exit and at exec, and no child inherits it. */
    struct flock lock = {.l_type = F_WRLCK};
    struct page *page = MAP_FAILED;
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

/* Returns whether the shared page is this process's own. It is not in a child, forked or cloned, of a
 * process that had used the GPU. The driver refuses such a child, and it must touch neither its parent's
 * allocation table nor its parent's locks. */
bool process_is_attached(void) { return shared_page && owner == getpid(); }

/* For the Executor, which yields when other processes wait. NULL until the process has used a GPU. */
EXPORT struct page *elbowroom_shared_page(void) { return process_is_attached() ? shared_page : NULL; }

/* Creates the shared page and starts the shim's threads, at the first call. Returns process_is_attached(). */
bool process_attach(void) {
    pid_t self = getpid(), found = 0;
    if (!owner) python_find(); /* takes the loader's lock, so not while other threads wait for us */
    if (atomic_compare_exchange_strong(&owner, &found, self)) {
        shared_page = create_shared_page();
        if (shared_page) flight_watch_exit();
        if (shared_page) starter_begin();
        if (shared_page) helper_start();
        if (shared_page) park_start();
        attaching = false;
    } else if (found != self) {
        return false;
    }
    while (attaching) usleep(100);
    return shared_page != NULL;
}

struct page_gpu *process_gpu(int gpu) {
    if (gpu < 0 || gpu >= MAX_GPUS || !process_attach()) return NULL;
    struct page_gpu *entry = &shared_page->gpus[gpu];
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

void process_note_link(void) {
    if (process_attach()) shared_page->is_linked = 1;
}

uint64_t process_gpu_total(int gpu) { return gpu_totals[gpu]; }

/* Sends the governor a descriptor, and returns whether it is there. One whose queue is full is, and whoever
 * waits for it sends again. */
bool process_send(int descriptor) {
    int sender = knows_governor ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (sender < 0) return false;
    bool is_there = send_descriptor(sender, &governor, descriptor, job, MSG_DONTWAIT) || errno == EAGAIN;
    close(sender);
    return is_there;
}

bool process_notify_governor(void) {
    /* The program may have closed our descriptor, and the number may now be a file of its own. */
    return fcntl(shared_page_fd, F_GET_SEALS) == SEALS && process_send(shared_page_fd);
}

/* Wakes every thread that is in process_sleep. It is safe in a signal handler. */
void process_wake(void) {
    shared_page->futex++;
    syscall(SYS_futex, &shared_page->futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Sleeps until process_wake, or for `ns`. Read `futex` before checking the condition, so that no wake-up
 * is missed. */
void process_sleep(uint32_t futex, uint64_t ns) {
    struct timespec timeout = {(time_t)(ns / SECOND), (long)(ns % SECOND)};
    syscall(SYS_futex, &shared_page->futex, FUTEX_WAIT, futex, &timeout, NULL, 0);
}
