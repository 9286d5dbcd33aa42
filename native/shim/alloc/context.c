/* Tracks contexts. Creating one is the first use of a GPU, and destroying one frees all that is in it. */
#include "alloc/alloc.h"
#include "ipc/ipc.h"
#include "reclaim/reclaim.h"

#define MOST_PREPARES 64 /* some programs retain the context for every call */

static void *_Atomic primaries[MAX_GPUS];
static atomic_int references[MAX_GPUS];

static void count_context(struct call *call, const struct need *need) {
    void *context = *(void **)call->arg[0];
    struct resource known;
    if (!table_find(RESOURCE_CONTEXT, (word)context, &known)) {
        table_add((struct resource){
            .kind = RESOURCE_CONTEXT, .key = (word)context, .gpu = need->gpu, .context = context});
        shared_page->gpus[need->gpu].contexts++;
    }
    helper_use_context(need->gpu, context);
    note_work();
}

static int create(struct call *call, int gpu) {
    struct need need = {.gpu = gpu, .ask_first = true, .on_success = count_context};
    int result = retry_call(call, &need);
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
    memory_credit(resource);
}

/* Makes a call that may destroy `context`. `gpu` is -1 unless that is a primary context, which ends only
 * with its last reference. */
static int destroy(struct call *call, void *context, int gpu) {
    if (!context || !process_is_attached()) return invoke(call);
    helper_forget_context(context);
    shared_page->changes_begun++;
    int result = invoke(call);
    if (gpu >= 0 && driver_primary_is_active(gpu)) {
        helper_use_context(gpu, context);
    } else if (result == CUDA_SUCCESS) {
        if (gpu >= 0) primaries[gpu] = NULL;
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
