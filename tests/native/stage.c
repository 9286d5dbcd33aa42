#include "stage.h"

#include <dirent.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

struct page *shared_page;
int shared_page_fd = -1;
handle primary;

void pause_briefly(void) { usleep(1000); }

void inject(const char *rules) { SUCCEEDS(setenv("_ELBOWROOM_SIM_FAIL", rules, true)); }

/* Uses the shim's own descriptor: closing a second one would drop the shim's lock. */
static void map_shared_page(void) {
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        char target[64] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
            strstr(target, "memfd:elbowroom"))
            shared_page_fd = atoi(entry->d_name);
    }
    closedir(descriptors);
    CHECK(shared_page_fd >= 0);
    shared_page = mmap(NULL, sizeof *shared_page, PROT_READ | PROT_WRITE, MAP_SHARED, shared_page_fd, 0);
    CHECK(shared_page != MAP_FAILED);
    EQUAL(shared_page->magic, SHARED_PAGE_MAGIC);
}

void begin(void) {
    SUCCEEDS(cu.Init(0));
    SUCCEEDS(cu.DevicePrimaryCtxRetain(&primary, 0));
    SUCCEEDS(cu.CtxSetCurrent(primary));
    map_shared_page();
}

uint64_t counted(void) {
    EQUAL(shared_page->changes_begun, shared_page->changes_ended);
    return shared_page->gpus[0].bytes;
}

uint64_t free_bytes(void) {
    size_t bytes, total_bytes;
    SUCCEEDS(cu.MemGetInfo(&bytes, &total_bytes));
    return bytes;
}

handle allocate(size_t bytes) {
    handle address;
    SUCCEEDS(cu.MemAlloc(&address, bytes));
    return address;
}

handle load_kernel(void) {
    handle module, kernel;
    SUCCEEDS(cu.ModuleLoadData(&module, "image"));
    SUCCEEDS(cu.ModuleGetFunction(&kernel, module, "kernel"));
    return kernel;
}

int launch(handle kernel) { return cu.LaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, NULL, NULL); }

struct properties located(int location, int gpu) {
    return (struct properties){.type = PINNED, .location = location, .gpu = gpu};
}

/* The neighbour lives until our end of the line closes, so it never outlasts a failed scenario. */

static pid_t neighbour;
static int line[2];

void neighbour_start(uint64_t spare_bytes) {
    char byte = 0;
    SUCCEEDS(socketpair(AF_UNIX, SOCK_STREAM, 0, line));
    neighbour = fork();
    CHECK(neighbour >= 0);
    close(line[neighbour ? 1 : 0]);
    if (neighbour) {
        EQUAL(read(line[0], &byte, 1), 1);
        return;
    }
    begin();
    allocate(free_bytes() - spare_bytes);
    EQUAL(write(line[1], &byte, 1), 1);
    _exit((int)read(line[1], &byte, 1));
}

void neighbour_end(void) {
    close(line[0]);
    expect_clean_exit(neighbour);
}

void expect_clean_exit(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void *run_in_background(void *argument) {
    struct background *background = argument;
    SUCCEEDS(cu.CtxSetCurrent(primary));
    background->result = background->call(background->argument);
    background->done = true;
    return NULL;
}

void background_start(struct background *background, int (*call)(handle), handle argument) {
    *background = (struct background){.call = call, .argument = argument};
    SUCCEEDS(pthread_create(&background->thread, NULL, run_in_background, background));
}

int background_finish(struct background *background) {
    SUCCEEDS(pthread_join(background->thread, NULL));
    return background->result;
}

int try_allocate(handle bytes) {
    handle address;
    return cu.MemAlloc(&address, bytes);
}

/* A time far ahead, so that however slowly a scenario runs, the shim never takes the governor for dead. */
void governor_arrive(void) { shared_page->heartbeat_ns = UINT64_MAX / 2; }

void governor_die(void) { shared_page->heartbeat_ns = 0; }

void wake_process(void) {
    shared_page->futex++;
    syscall(SYS_futex, &shared_page->futex, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

struct page_request *next_request(void) {
    for (;; pause_briefly()) {
        for (struct page_request *request = shared_page->requests;
             request < shared_page->requests + MAX_REQUESTS; request++) {
            uint64_t question = request->question;
            if (question && request->answer >> 2 != question) return request;
        }
    }
}

void answer(struct page_request *request, enum answer verdict) {
    request->answer = request->question << 2 | verdict;
    wake_process();
}

/* With no governor, each retry of a blocked call shows as a new question. */
void await_retries(int times) {
    struct page_request *request = next_request();
    uint64_t first = request->question;
    AWAIT(request->question >= first + (uint64_t)times);
}

/* A withdrawn request leaves its time behind. */
uint64_t last_asked_ns(void) { return shared_page->requests[0].since_ns; }
