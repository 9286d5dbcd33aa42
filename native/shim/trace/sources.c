/* Offers allocations for sampling: the driver's, and those inside PyTorch's and CuPy's pools.
 *
 * A pool reuses its blocks, so the line that made it grow is often not the line that holds the memory. */
#include <dlfcn.h>
#include <string.h>
#include <sys/prctl.h>

#include "hooks/rebind.h"
#include "ipc/ipc.h"
#include "reclaim/python_api.h"
#include "trace/trace.h"

#define TORCH_POOL "libc10_cuda.so"
#define TORCH_CUDA 1 /* c10::DeviceType */
#define GRAPH_CREDIT 16
#define MOST_GRAPH_CREDIT 128
#define SET(variable, value) atomic_store_explicit(&(variable), value, memory_order_relaxed)
#define GET(variable) atomic_load_explicit(&(variable), memory_order_relaxed)

static _Thread_local struct thread {
    enum { UNSEEN, PROGRAMS, AUTOGRADS } kind;
    bool is_in_cupy;
    bool has_grown; /* its pool has called the driver. Beside that call, a sample costs nothing */
    uint64_t nodes; /* of autograd's graphs, that it had made at its last sample */
    int bursts, credit;
    uint64_t growing_bytes, page_bytes; /* of an expandable segment: its pages so far, and the next */
} this_thread;
static const char *_Atomic latest_pool = "";
static atomic_bool wants_cupy = true;

static struct thread *own_thread(void) {
    struct thread *thread = &this_thread;
    __asm__("" : "+r"(thread)); /* or the compiler looks the thread's storage up again at each use */
    return thread;
}

const char *trace_latest_pool(void) { return latest_pool; }

void trace_grew(void) {
    this_thread.has_grown = true;
    this_thread.growing_bytes += this_thread.page_bytes;
    this_thread.page_bytes = 0;
}

void trace_freed(const struct resource *resource) {
    if (resource->kind == RESOURCE_POINTER) samples_forget(resource->key);
    this_thread.growing_bytes = 0;
}

static uint64_t draw_in_pool(struct thread *thread, uint64_t bytes) {
    if (!thread->has_grown) return samples_draw(bytes);
    thread->has_grown = false;
    thread->growing_bytes = 0;
    return bytes;
}

/* PyTorch's allocator reports each allocation and free to its profiler, whether or not that is on. We stand
 * in that call, which leaves the profiler and the memory history to the user. */

struct torch_device {
    int8_t type, index;
};
static void (*report_to_profiler)(void *, int64_t, uint64_t, uint64_t, struct torch_device);
static uint64_t (*_Atomic count_nodes)(void);
static struct {
    atomic_u64 live_bytes, reserved_bytes, outside_bytes;
} torch_pools[MAX_GPUS];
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

static void classify(struct thread *thread) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    thread->kind =
        strncmp(name, "pt_autograd", 11) && (frames_exist() || !latest_caller) ? PROGRAMS : AUTOGRADS;
}

/* A backward pass runs on threads of PyTorch's. Its caller allocates the first gradient just before, and
 * frees that just after, while it is still at the same line. */
static void end_backward(struct thread *thread) {
    backward_caller = NULL;
    samples_end_backward();
    thread->nodes = count_nodes ? count_nodes() : 0;
    thread->bursts = thread->credit = 0;
}

static void on_torch_allocation(word address, uint64_t bytes, uint64_t reserved_bytes, int gpu) {
    struct thread *thread = own_thread();
    if (thread->kind == UNSEEN) classify(thread);
    if (thread->kind == PROGRAMS) SET(latest_caller, thread);
    else SET(backward_caller, GET(latest_caller));
    SET(latest_pool, "PyTorch");
    SET(torch_pools[gpu].reserved_bytes, reserved_bytes);
    SET(torch_pools[gpu].outside_bytes, GET(shared_page->gpus[gpu].bytes) - reserved_bytes);
    if (!(bytes = draw_in_pool(thread, bytes))) return;
    enum origin origin = thread->kind == AUTOGRADS ? ORIGIN_BACKWARD
                         : is_recording(thread)    ? ORIGIN_GRAPH
                                                   : ORIGIN_PLAIN;
    samples_add(address, bytes, gpu, origin);
}

static void on_torch_report(void *address, int64_t size, uint64_t live_bytes, uint64_t reserved_bytes,
                            struct torch_device device) {
    int gpu = device.index;
    if (GET(samples_are_on) && device.type == TORCH_CUDA && gpu >= 0 && gpu < MAX_GPUS) {
        SET(torch_pools[gpu].live_bytes, live_bytes);
        struct thread *waiting = GET(backward_caller);
        if (waiting && waiting == &this_thread) end_backward(waiting);
        if (size < 0) samples_forget((word)address);
        else on_torch_allocation((word)address, (uint64_t)size, reserved_bytes, gpu);
    }
    report_to_profiler(address, size, live_bytes, reserved_bytes, device);
}

/* PyTorch does not report the emptying of its cache, so what the process has freed since is taken for that.
 */
struct pool_size trace_torch_pool(int gpu) {
    struct pool_size size = {torch_pools[gpu].live_bytes, torch_pools[gpu].reserved_bytes,
                             this_thread.page_bytes && report_to_profiler ? this_thread.growing_bytes : 0};
    int64_t left_bytes =
        (int64_t)(shared_page->gpus[gpu].bytes - size.growing_bytes - torch_pools[gpu].outside_bytes);
    if (left_bytes < (int64_t)size.reserved_bytes)
        size.reserved_bytes = left_bytes > (int64_t)size.live_bytes ? (uint64_t)left_bytes : size.live_bytes;
    return size;
}

static bool hook_torch(void *replacement) {
    static const char *const names[] = {"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
                                        "_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE"};
    for (size_t index = 0; index < COUNT(names); index++)
        if (imported_by(TORCH_POOL, names[index]))
            return rebind(TORCH_POOL, names[index], replacement, (void **)&report_to_profiler);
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
    if (!samples_are_on || this_thread.is_in_cupy) return;
    if (need->pooling != POOL_ASYNC) look_for_frameworks();
    this_thread.page_bytes = address ? 0 : need->bytes;
    uint64_t bytes = address ? samples_draw(need->bytes) : 0;
    if (bytes) samples_add(address, bytes, need->gpu, ORIGIN_PLAIN);
}

/* CuPy lets a program set its allocator. Ours is a method of the pool, since that is how programs find the
 * pool that is in use. A sampled block carries a capsule, which is destroyed with it. */

static bool cupy_is_too_old; /* its blocks take no attributes, so only the pool's growth is sampled */

static void on_cupy_free(void *capsule) { samples_forget((word)py.PyCapsule_GetPointer(capsule, NULL)); }

static void sample_in_cupy(void *pointer, uint64_t bytes) {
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

static void *allocate_in_cupy(void *malloc, void *const arguments[], ssize_t count, void *keywords) {
    void *size = count == 2 || (count == 1 && keywords) ? arguments[1] : NULL; /* after the pool */
    struct thread *thread = own_thread();
    bool was_in_cupy = thread->is_in_cupy; /* a collection of garbage may allocate */
    thread->is_in_cupy = !cupy_is_too_old;
    void *pointer = py.PyObject_CallFunctionObjArgs(malloc, size, NULL);
    thread->is_in_cupy = was_in_cupy;
    if (!pointer || !size || cupy_is_too_old || !GET(samples_are_on)) return pointer;
    SET(latest_pool, "CuPy");
    uint64_t bytes = py.PyLong_AsUnsignedLong(size);
    if (bytes == UINT64_MAX) py.PyErr_Clear();
    else if ((bytes = draw_in_pool(thread, bytes))) sample_in_cupy(pointer, bytes);
    return pointer;
}

bool trace_wants_cupy(void) {
    return samples_are_on && !shared_page->is_ending && atomic_exchange(&wants_cupy, false);
}

/* For helper.py: wrap(cupy.cuda, allocator, pool). No bytecode runs between the look and the change, so no
 * allocator that another thread has just set is replaced. */
void *trace_wrap_cupy(void *self, void *arguments) {
    (void)self;
    static struct python_method method = {"malloc", (void *)allocate_in_cupy,
                                          PY_METH_FASTCALL | PY_METH_KEYWORDS, NULL};
    void *cuda, *malloc, *pool;
    if (!py.PyArg_UnpackTuple(arguments, "wrap", 3, 3, &cuda, &malloc, &pool)) return NULL;
    void *function = py.PyCFunction_NewEx(&method, malloc, NULL);
    void *wrapper = function ? py.PyMethod_New(function, pool) : NULL;
    void *current = wrapper ? py.PyObject_CallMethod(cuda, "get_allocator", NULL) : NULL;
    void *result = current == malloc ? py.PyObject_CallMethod(cuda, "set_allocator", "(O)", wrapper) : NULL;
    py.Py_DecRef(current);
    py.Py_DecRef(wrapper);
    py.Py_DecRef(function);
    return result;
}

/* For benchmarks/overhead.py, which compares the two within one process. The samples are wrong afterwards. */
EXPORT void elbowroom_trace_torch(int is_on) {
    if (report_to_profiler) hook_torch(is_on ? on_torch_report : report_to_profiler);
}
