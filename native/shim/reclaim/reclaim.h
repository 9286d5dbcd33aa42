/* Freeing the process's own caches, through a helper thread that runs helper.py. */
#pragma once
#include "abi/helper.h"
#include "alloc/alloc.h"

/* caller.c: which library made the failing call. */
struct caller {
    bool is_torch;     /* the nearest framework on the stack is PyTorch's allocator or stream pool */
    bool is_numerical; /* the call is a numerical library's own, such as cuBLAS's for a handle */
    bool waits_itself; /* the framework tries smaller sizes, and waits for its own threads */
    bool has_pool;     /* the framework passes memory from one thread to another unseen */
    const char *library, *called_by;
    const char *exact_setting; /* if it asks for more than it needs, what makes it stop */
    uintptr_t site;            /* tells call sites apart where there is no Python line */
};
struct caller caller_identify(void);
bool caller_may_be_torch(void);
bool caller_is_torch_thread(void); /* PyTorch has started this thread, as for backward passes */
bool caller_is_nccl(void);
bool caller_is_nvml(void);

/* rescue.c: empties the caches, cheapest first, until a call succeeds. */
enum obstacle { OBSTACLE_NONE, OBSTACLE_CAPTURE, OBSTACLE_GIL, OBSTACLE_TIMEOUT };
struct rescue {
    struct caller caller;
    bool holds_torch_lock;
    uint64_t reclaimed_bytes, moved_bytes; /* from caches; to host RAM */
    uint64_t began_ns;                     /* of the latest reclaim */
    enum obstacle obstacle;                /* why the caches could not be emptied */
    char where[WHERE_SIZE];
};
bool rescue_was_lately_in_vain(void); /* a thorough one */
int rescue_call(struct call *call, const struct need *need, struct rescue *rescue, bool thoroughly);

/* helper.c: the helper thread. */
struct helper_call {
    struct helper_request request;
    struct helper_reply reply;
    bool holds_torch_lock;  /* the calling thread does, or may */
    uint64_t trimmed_bytes; /* what OP_RECLAIM freed from the driver's own pools */
};
extern atomic_int threads_holding_torch_lock;
void helper_start(void);
void helper_await_watch(void);
uint64_t helper_thread(void);
void helper_use_context(int gpu, void *context);
void helper_forget_context(void *context);
enum obstacle helper_ask(struct helper_call *call);
void helper_post(struct helper_request request);
void helper_await_reclaim(void);

/* cell.c: messages, which in a notebook's kernel go to the running cell. */
void cell_say(const char *text);
char *cell_take_message(void); /* for the helper, which frees it; NULL if there is none */
void cell_locate(char where[WHERE_SIZE]);
void cell_begin_first_use(char where[WHERE_SIZE]);
void cell_end_first_use(void);

/* python.c: the job's interpreter, if it has one. */
extern atomic_bool torch_unlocks, torch_in_private_pool; /* from the latest replies */
void python_find(void);
bool python_is_running(void);
bool python_gil_is_mine(void);
void *python_release_gil(void);
void python_restore_gil(void *state);
unsigned python_cell_number(const char *path); /* 0 if it is no cell's. The caller must hold the GIL */
void python_serve(struct helper_call *call, int (*allowed)(void));

/* stacks.c: what the interpreter's threads are running. The caller must hold the GIL. */
bool stacks_others_are_harmless(char own_line[WHERE_SIZE]);
bool stacks_is_users(const char *path); /* it needs no GIL */
