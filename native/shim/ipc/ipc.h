/* Talking to the governor through the shared page, and to an Executor in this process. */
#pragma once
#include "abi/shared_page.h"
#include "os/os.h"

#define POLL (20 * MS) /* how often a waiting thread shows that it is alive */

struct need;
struct rescue;

/* process.c: this process's shared page. */
extern HIDDEN struct page *_Atomic shared_page;
bool process_attach(void);
bool process_is_attached(void);
bool process_is_standalone(void);
struct page_gpu *process_gpu(int gpu);
uint64_t process_gpu_total(int gpu);
void process_note_link(void); /* with other processes, through shared GPU memory or NCCL */
void process_set_governor(const char *notify_socket);
bool process_knows_governor(void);
uint64_t process_job(void);
void process_set_job(uint64_t number);
bool process_send(int descriptor);
bool process_notify_governor(void);
void process_wake(void);
void process_sleep(uint32_t futex, uint64_t ns);

/* Tells the governor that the process is not idle. */
static inline void note_work(void) {
    struct page *page = atomic_load_explicit(&shared_page, memory_order_acquire);
    if (page && !atomic_load_explicit(&page->worked, memory_order_relaxed))
        atomic_store_explicit(&page->worked, 1, memory_order_relaxed);
}

/* request.c: one thread's request to the governor. */
struct pending {
    struct page_request *request;
    uint64_t since_ns;
    bool has_fallback;
    const char *exact_setting; /* of its caller; a long wait names it */
    char where[WHERE_SIZE];
};
enum answer request_await(struct pending *pending, enum request_kind kind, const struct need *need);
enum answer request_restore(struct pending *pending);
void request_suspend(struct pending *pending); /* the call goes on waiting, but not for the governor */
void request_withdraw(struct pending *pending);
void request_print_notice(void);

/* starter.c: finds or starts the governor of a standalone process. */
void starter_read_command(void);
bool starter_exists(void);
void starter_begin(void);
void starter_run(void);
bool starter_is_starting(void);
bool starter_is_looking(void);

/* placement.c: queues a script's program as a job of its own. */
void placement_await(bool is_initialised);

/* interrupt.c: lets Ctrl-C end a wait. */
void interrupt_watch(void);
void interrupt_unwatch(void);
bool interrupt_since(uint64_t ns);

/* task_wait.c: waits for the other tasks of an Executor. Returns whether to try the call again. */
bool task_is_running(void); /* on this thread */
bool task_wait(const struct need *need, const struct rescue *rescue);
