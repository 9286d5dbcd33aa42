/* Tracks contexts. Creating one is the first use of a GPU, and destroying one frees all that is in it. */
#include <unistd.h>

#include "ipc/ipc.h"
#include "move/move.h"
#include "reclaim/reclaim.h"

#define MOST_PREPARES 64 /* some programs retain the context for every call */
#define MOST_CONTEXTS 256
#define DESTROY_LIMIT (5 * SECOND) /* for a thread of ours that waits for the context's work */

static void *_Atomic primaries[MAX_GPUS];
static atomic_int references[MAX_GPUS];
static void *_Atomic live[MOST_CONTEXTS];
static atomic_int synchronizing; /* threads in contexts_synchronize */

static bool replace(void *old, void *new) {
    for (size_t index = 0; index < MOST_CONTEXTS; index++)
        if (atomic_compare_exchange_strong(&live[index], &(void *){old}, new)) return true;
    return false;
}

static void add(void *context) {
    if (!replace(NULL, context)) blockers_add(BLOCKER_UNSUPPORTED); /* its work could not be waited for */
}

/* Returns false for a context that we have not seen made, such as a green one. */
bool contexts_has(void *context) {
    for (size_t index = 0; context && index < MOST_CONTEXTS; index++)
        if (live[index] == context) return true;
    return false;
}

void *contexts_any(void) {
    void *context = NULL;
    for (size_t index = 0; !context && index < MOST_CONTEXTS; index++) context = live[index];
    return context;
}

/* Waits for all of the process's work. During a capture, which that would spoil, it only returns an error. */
int contexts_synchronize(void) {
    synchronizing++;
    int result = capture_is_under_way() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
    for (size_t index = 0; !result && index < MOST_CONTEXTS; index++) {
        void *context = live[index];
        if (!context || (result = driver.cuCtxPushCurrent_v2(context))) continue;
        result = driver.cuCtxSynchronize();
        driver.cuCtxPopCurrent_v2(&context);
    }
    synchronizing--;
    return result;
}

void contexts_await_synchronizing(uint64_t limit_ns) {
    for (uint64_t began_ns = now_ns(); synchronizing && now_ns() - began_ns < limit_ns;) usleep(100);
}

static int create_and_count(struct call *call, const struct need *need) {
    TRY(peers_admit(call, need->gpu));
    TRY(invoke(call));
    void *context = *(void **)call->arg[0];
    struct resource known;
    if (!table_find(RESOURCE_CONTEXT, (word)context, &known)) {
        table_add((struct resource){
            .kind = RESOURCE_CONTEXT, .key = (word)context, .gpu = need->gpu, .context = context});
        shared_page->gpus[need->gpu].contexts++;
        add(context);
    }
    blockers_allow_movable_memory(need->gpu); /* so that the governor knows of any from the start */
    helper_use_context(need->gpu, context);
    note_work();
    return CUDA_SUCCESS;
}

static int create(struct call *call, int gpu) {
    struct need need = {.gpu = gpu, .ask_first = true, .attempt = create_and_count};
    int result = retry_call(call, &need);
    call_suspend(call);
    if (result == CUDA_SUCCESS && process_gpu(gpu)) {
        /* Only NVML knows what a context costs, and a short program would be gone before its next sample. */
        struct pending pending = {0};
        request_await(&pending, REQUEST_REPORT, &need);
        request_withdraw(&pending);
        helper_await_watch();
    }
    return result;
}

int on_ctx_create(struct call *call) { return create(call, (int)call->arg[2]); }

int on_ctx_create_v3(struct call *call) { return create(call, (int)call->arg[4]); }

int on_ctx_create_v4(struct call *call) { return create(call, (int)call->arg[3]); }

int on_primary_retain(struct call *call) {
    int gpu = (int)call->arg[1];
    if (gpu < 0 || gpu >= MAX_GPUS) return invoke(call);
    int result = primaries[gpu] ? invoke(call) : create(call, gpu);
    if (result != CUDA_SUCCESS) return result;
    primaries[gpu] = *(void **)call->arg[0];
    references[gpu]++;
    /* Each framework retains the context as it starts, so this is when a second may have joined PyTorch. */
    static atomic_int prepares;
    if (process_is_attached() && prepares++ < MOST_PREPARES && !torch_unlocks && caller_may_be_torch())
        helper_post((struct helper_request){.op = OP_PREPARE});
    return result;
}

static void forget_resource(const struct resource *resource) {
    if (resource->kind == RESOURCE_CONTEXT) {
        shared_page->gpus[resource->gpu].contexts--;
        helper_use_context(resource->gpu, primaries[resource->gpu]); /* it cannot reclaim without one */
    }
    if (resource->range) range_destroy(resource->range);
    memory_credit(resource);
}

/* Makes a call that may destroy `context`. `gpu` is -1 unless that is a primary context, which ends only
 * with its last reference. */
static int destroy(struct call *call, void *context, int gpu) {
    if (!context || !process_is_attached()) return invoke(call);
    helper_forget_context(context);
    TRY(call_resume(call));
    bool was_live = replace(context, NULL);
    contexts_await_synchronizing(DESTROY_LIMIT);
    if (was_live && host_copy_has_spare() && !driver.cuCtxPushCurrent_v2(context)) {
        host_copy_release(UINT64_MAX); /* it may be registered with this context */
        driver.cuCtxPopCurrent_v2(&(void *){NULL});
    }
    shared_page->changes_begun++;
    int result = invoke(call);
    bool lives_on = gpu >= 0 ? driver_primary_is_active(gpu) : result != CUDA_SUCCESS;
    if (lives_on) {
        if (was_live) add(context);
        if (gpu >= 0) helper_use_context(gpu, context);
    } else if (result == CUDA_SUCCESS) {
        if (gpu >= 0) primaries[gpu] = NULL;
        pools_forget_context(context);
        table_drop_context(context, forget_resource);
    }
    shared_page->changes_ended++;
    return result;
}

/* Nothing is rescued during `destroy`, so a release that cannot be the last one bypasses it. */
int on_primary_release(struct call *call) {
    int gpu = (int)call->arg[0];
    if (gpu < 0 || gpu >= MAX_GPUS) return invoke(call);
    if (references[gpu]-- > 1) return invoke(call);
    references[gpu] = 0;
    return on_primary_reset(call);
}

int on_primary_reset(struct call *call) {
    int gpu = (int)call->arg[0];
    return gpu < 0 || gpu >= MAX_GPUS ? invoke(call) : destroy(call, primaries[gpu], gpu);
}

int on_ctx_destroy(struct call *call) { return destroy(call, (void *)call->arg[0], -1); }
