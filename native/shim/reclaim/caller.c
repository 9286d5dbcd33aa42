/* Names the library that made a failing call, by the native stack. */
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <string.h>
#include <sys/prctl.h>

#include "reclaim/reclaim.h"

#define DEPTH 64
#define NEAR_DEPTH 8
#define THREAD_DEPTH 256
#define START_DEPTH 4 /* the C library, the C++ one, then the thread's own function */
#define POOL_DEPTH 24 /* the shim, the runtime, then the pool */
#define AUTOGRAD_THREAD "pt_autograd"

enum kind { NUMERICAL, POOL, WAITING_POOL };

static const struct library {
    const char *in_path, *name;
    enum kind kind;
} libraries[] = {
    {"/libmagma", "MAGMA", NUMERICAL},
    {"/libcublas", "cuBLAS", NUMERICAL},
    {"/libcusolver", "cuSOLVER", NUMERICAL},
    {"/libcudnn", "cuDNN", NUMERICAL},
    {"/libcufft", "cuFFT", NUMERICAL},
    {"/libcusparse", "cuSPARSE", NUMERICAL},
    {"/libcurand", "cuRAND", NUMERICAL},
    {"/libcutensor", "cuTENSOR", NUMERICAL},
    {"/libnccl", "NCCL", NUMERICAL},
    {"/libnvinfer", "TensorRT", POOL},
    {"/libc10", "PyTorch", POOL},
    {"/libtorch", "PyTorch", POOL},
    {"/cupy/", "CuPy", POOL},
    {"/cupy_backends/", "CuPy", POOL},
    {"/xla_cuda", "JAX", WAITING_POOL},
    {"/libtensorflow", "TensorFlow", WAITING_POOL},
    {"/libonnxruntime", "ONNX Runtime", POOL},
    {"/librmm", "RMM", POOL},
};

static const struct library *library_of(const Dl_info *info) {
    /* PyTorch links MAGMA in, so only its symbols tell it apart. */
    if (info->dli_sname && strstr(info->dli_sname, "magma_")) return &libraries[0];
    for (size_t index = 0; index < COUNT(libraries); index++)
        if (strstr(info->dli_fname, libraries[index].in_path)) return &libraries[index];
    return NULL;
}

/* These allocators double each region that they take, and a tenth comes off at each refusal. We still wait
 * for the whole region: they never join two, so after a smaller one a job that fits alone may run out. */
static const char *exact_setting_of(const char *library) {
    static const char *const settings[][2] = {
        {"JAX", "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async"},
        {"TensorFlow", "TF_GPU_ALLOCATOR=cuda_malloc_async"},
        {"ONNX Runtime", "the option arena_extend_strategy=kSameAsRequested"}};
    for (size_t index = 0; index < COUNT(settings); index++)
        if (!strcmp(library, settings[index][0])) return settings[index][1];
    return NULL;
}

/* MAGMA and cuSOLVER call other libraries, and it is their error that the user would have seen. */
static bool is_solver(const char *library) {
    return !strcmp(library, "MAGMA") || !strcmp(library, "cuSOLVER");
}

struct caller caller_identify(void) {
    struct caller caller = {0};
    Dl_info self = {0}, info;
    dladdr((void *)caller_identify, &self);
    void *frames[DEPTH];
    int count = backtrace(frames, DEPTH);
    for (int index = 0; index < count; index++) {
        if (!dladdr(frames[index], &info) || !info.dli_fname || info.dli_fbase == self.dli_fbase) continue;
        /* Beyond the interpreter is whoever called the Python code, which has no part in this call. */
        if (info.dli_sname && strstr(info.dli_sname, "PyEval_EvalFrame")) break;
        if (index < POOL_DEPTH) caller.site = caller.site * 31 + (uintptr_t)frames[index];
        caller.is_torch |= index < POOL_DEPTH && strstr(info.dli_fname, "/libc10_cuda.so");
        const struct library *library = library_of(&info);
        if (library && !caller.library) {
            caller.library = library->name;
            caller.is_numerical = library->kind == NUMERICAL;
            caller.waits_itself = library->kind == WAITING_POOL;
        } else if (library && is_solver(library->name) && strcmp(caller.library, library->name)) {
            caller.called_by = library->name;
        }
        caller.has_pool |= library && library->kind != NUMERICAL;
    }
    if (!caller.library) caller.library = "CUDA";
    caller.exact_setting = exact_setting_of(caller.library);
    return caller;
}

bool caller_may_be_torch(void) {
    void *loaded = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD); /* it is never unloaded anyway */
    if (!loaded) dlerror();
    return loaded != NULL;
}

struct search {
    const char *in_path;
    void *frames[NEAR_DEPTH + 1];
};

static int has_frame(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    if (!strstr(library->dlpi_name, search->in_path)) return false;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        for (void **frame = search->frames; part->p_type == PT_LOAD && *frame; frame++)
            if ((uintptr_t)*frame - library->dlpi_addr - part->p_vaddr < part->p_memsz) return true;
    return false;
}

/* Runs on calls that succeed, so it avoids dladdr, which searches every symbol of a library. */
static inline __attribute__((always_inline)) bool is_called_from(const char *in_path) {
    struct search search = {.in_path = in_path};
    backtrace(search.frames, NEAR_DEPTH);
    return dl_iterate_phdr(has_frame, &search);
}

/* Older versions do not name the thread, and then the function that it began with tells. */
bool caller_is_torch_thread(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (!strncmp(name, AUTOGRAD_THREAD, strlen(AUTOGRAD_THREAD))) return true;
    void *frames[THREAD_DEPTH];
    int count = backtrace(frames, THREAD_DEPTH);
    if (count < START_DEPTH || count == THREAD_DEPTH) return false;
    struct search search = {.in_path = "/libtorch"};
    memcpy(search.frames, frames + count - START_DEPTH, START_DEPTH * sizeof *frames);
    return dl_iterate_phdr(has_frame, &search);
}

bool caller_is_nccl(void) { return is_called_from("/libnccl"); }

/* The real NVML has its own name, or the one under which sizing/nvml.c loads it. */
bool caller_is_nvml(void) { return is_called_from("/libnvidia-ml.") || is_called_from("-driver-nvml."); }
