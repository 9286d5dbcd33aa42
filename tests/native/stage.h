/* What scenarios are written with. Each runs in a process of its own, with two empty GPUs of 1 GiB. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "abi/shared_page.h"
#include "driver.h"

#define MIB (UINT64_C(1) << 20)
#define GPU_BYTES (1024 * MIB)

/* test_shim.py finds the scenarios by this macro's name. */
#define SCENARIO(name)                                          \
    static void name(void);                                     \
    __attribute__((constructor)) static void add_##name(void) { \
        static struct scenario scenario = {#name, name, NULL};  \
        scenario_add(&scenario);                                \
    }                                                           \
    static void name(void)

struct scenario {
    const char *name;
    void (*run)(void);
    struct scenario *next;
};
void scenario_add(struct scenario *scenario);

#define EQUAL(actual, expected) \
    check_equal((uint64_t)(actual), (uint64_t)(expected), #actual, __FILE__, __LINE__)
#define CHECK(condition) check_equal(!!(condition), true, #condition, __FILE__, __LINE__)
#define SUCCEEDS(call) EQUAL(call, OK)
void check_equal(uint64_t actual, uint64_t expected, const char *text, const char *file, int line);

/* Waits for something that another thread brings about. test_shim.py bounds the whole scenario. */
#define AWAIT(condition) \
    while (!(condition)) pause_briefly()
void pause_briefly(void);

/* The process under test */
extern struct page *shared_page;
extern int shared_page_fd;
extern handle primary;
void inject(const char *rules); /* before the first driver call */
void begin(void);               /* makes GPU 0's primary context current, and maps the shared page */
uint64_t counted(void);         /* on GPU 0 */
uint64_t free_bytes(void);
handle allocate(size_t bytes);
handle load_kernel(void);
int launch(handle kernel);
struct properties located(int location, int gpu);

/* Another process, which leaves only `spare_bytes` of GPU 0 free. Start it before the first driver call. */
void neighbour_start(uint64_t spare_bytes);
void neighbour_end(void);
void expect_clean_exit(pid_t child);

/* A call that is expected to block, on a thread of its own with the primary context. */
struct background {
    int (*call)(handle argument);
    handle argument;
    pthread_t thread;
    atomic_bool done;
    int result;
};
void background_start(struct background *background, int (*call)(handle), handle argument);
int background_finish(struct background *background);
int try_allocate(handle bytes);

/* The governor's side of the shared page */
void governor_arrive(void); /* from now on the shim does nothing without an answer */
void governor_die(void);
void wake_process(void);
struct page_request *next_request(void); /* waits for an unanswered one */
void answer(struct page_request *request, enum answer verdict);
void await_retries(int times);
uint64_t last_asked_ns(void); /* changes whenever a call turns to the governor */
