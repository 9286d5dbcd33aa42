/* What scenarios are written with. Each runs in a process of its own, on the first of two empty GPUs of 1
 * GiB. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "abi/shared_page.h"
#include "driver.h"

#define MIB (UINT64_C(1) << 20)
#define GPU_BYTES (1024 * MIB)
#define CONTEXT_BYTES (16 * MIB)
#define BLOCK_BYTES (32 * MIB) /* the largest that the shim makes on such a GPU */
#define ALL UINT64_MAX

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
#define COUNTS (shared_page->gpus[0])
void set_variable(const char *name, const char *value); /* this and the next: before the first driver call */
void see_both_gpus(void);                               /* as a rank, whose allocations are the driver's */
void inject(const char *rules);
void begin(void); /* makes GPU 0's primary context current, and maps the shared page */
void begin_on(int gpu);
uint64_t counted(void);    /* on GPU 0 */
uint64_t free_bytes(void); /* even while the process is parked */
handle allocate(size_t bytes);
handle load_kernel(void);
int launch(handle kernel);
struct properties located(int location, int gpu);
handle create_stream(void);
void start_work(handle address, unsigned ms, handle stream); /* a kernel that uses that memory, if not 0 */
uint64_t now_ms(void);

/* Leaves only `spare_bytes` free, unknown to the shim, as a neighbour would. Give it to `bare.MemFree`. */
handle take_ballast(uint64_t spare_bytes);

/* data.c: allocations whose contents can be checked. */
struct data {
    handle address;
    uint64_t bytes, seed;
};
struct data data_write(handle address, uint64_t bytes);
void data_check(struct data data);
struct data data_plain(uint64_t bytes);
struct data data_pooled(uint64_t bytes, handle stream);
struct data data_mapped(uint64_t bytes, handle *physical);
handle reserve(uint64_t bytes);
handle map_for_use(handle physical, uint64_t bytes);

/* A second process. Start it before the first driver call. Either side can send and receive. */
pid_t peer_start(void (*run)(void));
void peer_send(const void *message, size_t bytes);
void peer_receive(void *message, size_t bytes);
void peer_meet(void); /* returns when the other side has got as far */
void peer_end(void);  /* meets it once more, and waits for its exit */
void in_own_process(void (*run)(const char *argument), const char *argument); /* likewise, and waits for it */

/* A peer that leaves only `spare_bytes` of GPU 0 free. Start it before the first driver call. */
void neighbour_start(uint64_t spare_bytes);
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
int make_stream(handle unused);
int synchronize(handle unused);

/* The governor's side of the shared page */
void governor_arrive(void); /* from now on the shim does nothing without an answer */
void governor_die(void);
void wake_process(void);
struct page_request *next_request(void); /* waits for an unanswered one */
void answer(struct page_request *request, enum answer verdict);
struct page_request *expect(enum request_kind kind, int gpu, uint64_t bytes); /* the same, and checks it */
void order_begin(enum order_kind kind, uint64_t bytes, uint64_t until_ns);
enum order_outcome order_finish(void);
enum order_outcome order(enum order_kind kind, uint64_t bytes);
void park(uint64_t bytes); /* these two must succeed */
void restore(uint64_t overflow_bytes);
void await_retries(int times);
uint64_t last_asked_ns(void); /* changes whenever a call turns to the governor */
