/* Contexts: a process's first use of a GPU, and the end of everything allocated in one. */
#include "shim.h"

#define MOST_ARRIVALS 64 /* some programs retain it for every call */

static void *_Atomic primaries[MAX_GPUS];
static atomic_int references[MAX_GPUS];

static void count_context(struct call *call, const struct need *need) {
    void *context = *(void **)call->arg[0];
    struct record known;
    if (!records_find(RECORD_CONTEXT, (word)context, &known)) {
        records_add((struct record){
            .kind = RECORD_CONTEXT, .key = (word)context, .gpu = need->gpu, .context = context});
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
    static atomic_int arrivals;
    if (process_is_attached() && arrivals++ < MOST_ARRIVALS && !torch_unlocks && caller_may_be_torch())
        helper_leave((struct errand){.task = TASK_PREPARE});
    return result;
}

static void forget_record(const struct record *record) {
    if (record->kind == RECORD_CONTEXT) {
        shared_page->gpus[record->gpu].contexts--;
        helper_use_context(record->gpu, primaries[record->gpu]); /* it cannot reclaim without one */
    }
    memory_credit(record);
}

/* `gpu` is that of a primary context, which ends only with its last reference; else -1. */
static int destroy(struct call *call, void *context, int gpu) {
    if (!context || !process_is_attached()) return invoke(call);
    helper_forget_context(context);
    shared_page->changes_begun++;
    int result = invoke(call);
    if (gpu >= 0 && driver_primary_is_active(gpu)) {
        helper_use_context(gpu, context);
    } else if (result == CUDA_SUCCESS) {
        if (gpu >= 0) primaries[gpu] = NULL;
        records_drop_context(context, forget_record);
    }
    shared_page->changes_ended++;
    return result;
}

/* While a context may be ending, nothing is rescued; so a release that is surely not the last goes past. */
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
