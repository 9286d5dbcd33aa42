/* Offers allocations for sampling: the driver's, and those inside PyTorch's and CuPy's pools.
 *
 * A pool reuses its blocks, so the line that made it grow is often not the line that holds the memory. An
 * allocation for which a pool has called the driver is always sampled, and takes the place of the driver's.
 */
#include <dlfcn.h>

#include "hooks/rebind.h"
#include "ipc/ipc.h"
#include "reclaim/python_api.h"
#include "reclaim/reclaim.h"
#include "trace/trace.h"

#define TORCH_POOL "libc10_cuda.so"
#define TORCH_CUDA 1 /* c10::DeviceType */
#define GRAPH_CREDIT 16
#define MOST_GRAPH_CREDIT 128
#define RARELY __attribute__((noinline, cold))

static _Thread_local struct thread {
    enum { UNSEEN, PROGRAMS, AUTOGRADS } kind;
    uint64_t nodes; /* of autograd's graphs, that it had made at its last sample */
    int bursts, credit;
    uint64_t growing_bytes, page_bytes; /* of an expandable segment: its pages so far, and the next */
} this_thread;
static const char *_Atomic latest_pool = "";
static atomic_bool wants_cupy = true;

const char *trace_latest_pool(void) { return latest_pool; }

void trace_freed(const struct resource *resource) {
    if (resource->kind != RESOURCE_POINTER) this_thread.growing_bytes = this_thread.page_bytes = 0;
    else if (samples_may_have(resource->key)) samples_forget(resource->key);
}

/* PyTorch's allocator reports each allocation and free to its profiler, whether or not that is on. We stand
 * in that call, which leaves the profiler and the memory history to the user. That history would also take
 * the GIL for each allocation. */

struct torch_device {
    int8_t type, index;
};
static _Alignas(64) struct {
    void (*report)(void *, int64_t, uint64_t, uint64_t, struct torch_device);
    _Atomic pthread_t latest_thread; /* to allocate; 0 if another has freed something since */
    struct {
        atomic_u64 live_bytes, reserved_bytes, outside_bytes;
    } pools[MAX_GPUS];
} torch;
static uint64_t (*_Atomic count_nodes)(void);
static struct thread *_Atomic latest_caller, *_Atomic backward_caller; /* only ever compared */

/* Returns whether the thread is recording a graph. One node may stand for many allocations, as a checkpointed
 * layer's does, so the more often new nodes have been seen, the longer the answer stays yes. */
static bool is_recording(struct thread *thread) {
    uint64_t nodes = count_nodes ? count_nodes() : 0;
    if (nodes == thread->nodes) return thread->credit && thread->credit--;
    thread->nodes = nodes;
    if (thread->bursts < MOST_GRAPH_CREDIT / GRAPH_CREDIT) thread->bursts++;
    thread->credit = thread->bursts * GRAPH_CREDIT;
    return true;
}

/* A backward pass runs on threads of PyTorch's. Its caller allocates the first gradient just before, and
 * frees that just after, while it is still at the same line. */
static void end_backward(struct thread *thread) {
    backward_caller = NULL;
    samples_end_backward();
    thread->nodes = count_nodes ? count_nodes() : 0;
    thread->bursts = thread->credit = 0;
}

static RARELY void sample_in_torch(word address, uint64_t bytes, int gpu) {
    struct thread *thread = &this_thread;
    latest_pool = "PyTorch";
    torch.pools[gpu].outside_bytes = shared_page->gpus[gpu].bytes - torch.pools[gpu].reserved_bytes;
    thread->growing_bytes = thread->page_bytes = 0;
    enum origin origin = thread->kind == AUTOGRADS ? ORIGIN_BACKWARD
                         : is_recording(thread)    ? ORIGIN_GRAPH
                                                   : ORIGIN_PLAIN;
    samples_add(address, bytes, gpu, origin);
}

static RARELY void on_other_thread(bool allocates) {
    struct thread *thread = &this_thread;
    if (backward_caller == thread) end_backward(thread);
    STORE(torch.latest_thread, allocates ? pthread_self() : 0);
    if (!allocates) return;
    if (thread->kind == UNSEEN) thread->kind = caller_is_torch_thread() ? AUTOGRADS : PROGRAMS;
    if (thread->kind == PROGRAMS) STORE(latest_caller, thread);
    else STORE(backward_caller, LOAD(latest_caller));
}

static void on_torch_report(void *address, int64_t size, uint64_t live_bytes, uint64_t reserved_bytes,
                            struct torch_device device) {
    int gpu = device.index;
    if (LOAD(sampler.is_on) && device.type == TORCH_CUDA && gpu >= 0 && gpu < MAX_GPUS) {
        STORE(torch.pools[gpu].live_bytes, live_bytes);
        if (LOAD(torch.latest_thread) != pthread_self()) on_other_thread(size >= 0);
        uint64_t bytes = (uint64_t)size;
        if (size < 0) {
            if (samples_may_have((word)address)) samples_forget((word)address);
        } else if (LOAD(torch.pools[gpu].reserved_bytes) != reserved_bytes || (bytes = samples_draw(bytes))) {
            STORE(torch.pools[gpu].reserved_bytes, reserved_bytes);
            sample_in_torch((word)address, bytes, gpu);
        }
    }
    torch.report(address, size, live_bytes, reserved_bytes, device);
}

/* PyTorch does not report the emptying of its cache, so what the process has freed since is taken for that.
 */
struct pool_size trace_torch_pool(int gpu) {
    struct pool_size size = {torch.pools[gpu].live_bytes, torch.pools[gpu].reserved_bytes,
                             this_thread.page_bytes && torch.report ? this_thread.growing_bytes : 0};
    int64_t left_bytes =
        (int64_t)(shared_page->gpus[gpu].bytes - size.growing_bytes - torch.pools[gpu].outside_bytes);
    if (left_bytes < (int64_t)size.reserved_bytes)
        size.reserved_bytes = left_bytes > (int64_t)size.live_bytes ? (uint64_t)left_bytes : size.live_bytes;
    return size;
}

static bool hook_torch(void *replacement) {
    static const char *const names[] = {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
                                        "_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE"};
    for (size_t index = 0; index < COUNT(names); index++)
        if (imported_by(TORCH_POOL, names[index]))
            return rebind(TORCH_POOL, names[index], replacement, (void **)&torch.report);
    return false;
}

/* A pool's first allocation makes it call the driver, so this is in time for all of them. */
static void look_for_frameworks(void) {
    static atomic_u64 loads;
    static atomic_bool is_hooked;
    wants_cupy = true; /* the program may have set a new pool */
    uint64_t count = count_library_loads();
    if (atomic_exchange(&loads, count) == count) return;
    process_wake();
    if (is_hooked || !hook_torch(on_torch_report)) return;
    is_hooked = true;
    count_nodes = imported_by("libtorch_cpu.so", "_ZN2at15sequence_number4peekEv");
}

/* `address` is 0 for a page that is about to be asked for. */
void trace_allocated(word address, const struct need *need) {
    if (!sampler.is_on) return;
    if (need->pooling != POOL_ASYNC) {
        look_for_frameworks();
        sampler.driver_calls++;
        this_thread.growing_bytes += this_thread.page_bytes;
        this_thread.page_bytes = address ? 0 : need->bytes;
    }
    uint64_t bytes = address ? samples_draw(need->bytes) : 0;
    if (bytes) samples_add(address, bytes, need->gpu, ORIGIN_PLAIN);
}

/* CuPy lets a program set its allocator. Ours is a method of the pool, since that is how programs find the
 * pool that is in use. A sampled block carries a capsule, which is destroyed with it. */

static bool cupy_is_too_old; /* its blocks take no attributes, so only the pool's growth is sampled */

static void on_cupy_free(void *capsule) { samples_forget((word)py.PyCapsule_GetPointer(capsule, NULL)); }

static RARELY void sample_in_cupy(void *pointer, uint64_t bytes) {
    if (bytes == UINT64_MAX) return py.PyErr_Clear();
    if (cupy_is_too_old || !sampler.is_on) return;
    latest_pool = "CuPy";
    word address = python_number(pointer, "ptr");
    uint64_t gpu = python_number(pointer, "device_id");
    void *memory = python_attribute(pointer, "mem");
    void *capsule =
        memory && address && gpu < MAX_GPUS ? py.PyCapsule_New((void *)address, NULL, on_cupy_free) : NULL;
    if (capsule) cupy_is_too_old = py.PyObject_SetAttrString(memory, "elbowroom_sample", capsule) != 0;
    if (capsule && !cupy_is_too_old) samples_add(address, bytes, (int)gpu, ORIGIN_PLAIN);
    py.Py_DecRef(capsule);
    py.Py_DecRef(memory);
    py.PyErr_Clear();
}

typedef void *fast_method(void *self, void *const arguments[], ssize_t count, void *keywords);
static fast_method *compiled_malloc; /* the function behind MemoryPool.malloc, if that is a built-in method */

static void *any_malloc(void *pool, void *const arguments[], ssize_t count, void *keywords) {
    bool has_size = count == 1 || (!count && keywords);
    return py.PyObject_CallMethod(pool, "malloc", has_size ? "(O)" : NULL, has_size ? arguments[0] : NULL);
}

static inline void *allocate(fast_method *malloc, void *pool, void *const arguments[], ssize_t count,
                             void *keywords) {
    uint64_t driver_calls = LOAD(sampler.driver_calls);
    void *pointer = malloc(pool, arguments, count, keywords);
    if (!pointer || !count) return pointer;
    uint64_t bytes = py.PyLong_AsUnsignedLong(arguments[0]);
    if (LOAD(sampler.driver_calls) != driver_calls || (bytes = samples_draw(bytes)))
        sample_in_cupy(pointer, bytes);
    return pointer;
}

static void *allocate_directly(void *pool, void *const arguments[], ssize_t count, void *keywords) {
    return allocate(compiled_malloc, pool, arguments, count, keywords);
}

static void *allocate_by_name(void *pool, void *const arguments[], ssize_t count, void *keywords) {
    return allocate(any_malloc, pool, arguments, count, keywords);
}

bool trace_wants_cupy(void) {
    return sampler.is_on && !shared_page->is_ending && atomic_exchange(&wants_cupy, false);
}

/* For helper.py: wrap(cupy.cuda, allocator, pool). No bytecode runs between the look and the change, so no
 * allocator that another thread has just set is replaced. */
void *trace_wrap_cupy(void *self, void *arguments) {
    (void)self;
    enum { FLAGS = PY_METH_FASTCALL | PY_METH_KEYWORDS };
    static struct python_method direct = {"malloc", (void *)allocate_directly, FLAGS, NULL},
                                by_name = {"malloc", (void *)allocate_by_name, FLAGS, NULL};
    void *cuda, *malloc, *pool;
    if (!py.PyArg_UnpackTuple(arguments, "wrap", 3, 3, &cuda, &malloc, &pool)) return NULL;
    fast_method *compiled =
        py.PyCFunction_GetFlags(malloc) == FLAGS ? py.PyCFunction_GetFunction(malloc) : NULL;
    py.PyErr_Clear();
    if (!compiled_malloc) compiled_malloc = compiled;
    void *wrapper =
        py.PyCFunction_NewEx(compiled && compiled == compiled_malloc ? &direct : &by_name, pool, NULL);
    void *current = wrapper ? py.PyObject_CallMethod(cuda, "get_allocator", NULL) : NULL;
    void *result = current == malloc ? py.PyObject_CallMethod(cuda, "set_allocator", "(O)", wrapper) : NULL;
    py.Py_DecRef(current);
    py.Py_DecRef(wrapper);
    return result;
}

/* For benchmarks/overhead.py, which compares the two within one process. The samples are wrong afterwards. */
EXPORT void elbowroom_trace_torch(int is_on) {
    if (torch.report) hook_torch(is_on ? on_torch_report : torch.report);
}
