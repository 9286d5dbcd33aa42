/* Allocator hooks for NumPy and PyTorch, through which the allocations of an Executor's task wait in place.
 *
 * On any other thread, and between tasks, they only pass the call on. _executor/allocations.py decides. */
#include <errno.h>
#include <stddef.h>

#include "abi/cuda_errors.h"
#include "abi/executor.h"
#include "rebind.h"

#define EXPORT __attribute__((visibility("default")))

static _Thread_local struct task_watch *this_threads;

EXPORT void hooks_watch_thread(struct task_watch *watch) { this_threads = watch; }

/* Returns the watch of a thread that is in a task, once that task may take so many more bytes. */
static struct task_watch *begin(uint64_t bytes) {
    struct task_watch *watch = this_threads;
    if (!watch || !watch->allowed_bytes) return NULL;
    if (watch->held_bytes + bytes > watch->allowed_bytes) watch->before_growth(bytes);
    return watch;
}

/* NumPy's PyDataMem_Handler, version 1. */

struct numpy_handler {
    char name[127];
    uint8_t version;
    void *context;
    void *(*malloc)(void *, size_t);
    void *(*calloc)(void *, size_t, size_t);
    void *(*realloc)(void *, void *, size_t);
    void (*free)(void *, void *, size_t);
};
static struct numpy_handler numpy_default, numpy_hooked;

static void *numpy_allocate(void *context, size_t count, size_t size, bool is_zeroed) {
    struct task_watch *watch = begin(count * size);
    for (int failures = 0;; failures++) {
        void *memory =
            is_zeroed ? numpy_default.calloc(context, count, size) : numpy_default.malloc(context, size);
        if (memory && watch) watch->held_bytes += count * size;
        if (memory || !watch || !watch->after_failure(count * size, failures)) return memory;
    }
}

static void *numpy_malloc(void *context, size_t size) { return numpy_allocate(context, 1, size, false); }

static void *numpy_calloc(void *context, size_t count, size_t size) {
    return numpy_allocate(context, count, size, true);
}

static void *numpy_realloc(void *context, void *old, size_t size) {
    struct task_watch *watch = begin(0); /* the old size is not given, so the growth is not counted */
    for (int failures = 0;; failures++) {
        void *memory = numpy_default.realloc(context, old, size);
        if (memory || !watch || !watch->after_failure(size, failures)) return memory;
    }
}

static void numpy_free(void *context, void *memory, size_t size) {
    struct task_watch *watch = this_threads;
    if (watch && watch->allowed_bytes)
        watch->held_bytes -= size < watch->held_bytes ? size : watch->held_bytes;
    numpy_default.free(context, memory, size);
}

/* Returns a handler that wraps NumPy's default one. */
EXPORT struct numpy_handler *hooks_wrap_numpy(const struct numpy_handler *handler) {
    numpy_default = *handler;
    numpy_hooked = (struct numpy_handler){
        "elbowroom", 1, handler->context, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free};
    return &numpy_hooked;
}

/* PyTorch has no hook after which it tries an allocation again, so the calls beneath its allocators are
 * wrapped. Its out-of-memory observer comes too late, and a dispatch mode changes which kernels run. */

static int (*cuda_malloc)(void **, size_t), (*cuda_get_last_error)(void);
static int (*host_memalign)(void **, size_t, size_t);

static int torch_cuda_malloc(void **memory, size_t size) {
    struct task_watch *watch = begin(size);
    if (watch) watch->on_pool_growth(size);
    for (int failures = 0;; failures++) {
        int result = cuda_malloc(memory, size);
        if (!result && watch) watch->held_bytes += size;
        if (result != CUDA_ERROR_OUT_OF_MEMORY || !watch) return result;
        cuda_get_last_error(); /* or the next launch would report this failure as its own */
        if (!watch->after_failure(size, failures)) return result;
    }
}

static int torch_host_memalign(void **memory, size_t alignment, size_t size) {
    for (int failures = 0;; failures++) {
        int result = host_memalign(memory, alignment, size);
        struct task_watch *watch = result == ENOMEM ? begin(0) : NULL;
        if (!watch || !watch->after_failure(size, failures)) return result;
    }
}

EXPORT int hooks_wrap_torch_cuda(void) {
    cuda_get_last_error = imported_by("libc10_cuda.so", "cudaGetLastError");
    return cuda_get_last_error &&
           rebind("libc10_cuda.so", "cudaMalloc", torch_cuda_malloc, (void **)&cuda_malloc);
}

EXPORT int hooks_wrap_torch_host(void) {
    return rebind("libc10.so", "posix_memalign", torch_host_memalign, (void **)&host_memalign);
}
