// Modules and launches. No image is read and no kernel runs: every module has every function.
//
// One kernel is special, for tests: simulated_work(void *address, unsigned ms) keeps its stream busy for that
// long, and meanwhile uses the allocation or mapping at that address, if it is not NULL.
#include <string.h>
#include <unistd.h>

#include "context.h"
#include "memory.h"

enum { MAX_BLOCK_THREADS = 1024 };

struct function {
    struct object object;
    char name[];
};

struct launch {
    unsigned grid[3], block[3], shared_bytes;
    struct stream *stream;
};

static CUresult load(struct object **module, const void *image) {
    struct context *context;
    TRY(context_current(&context));
    REQUIRE(module && image);
    return context_create_object(context, module, sizeof **module, MODULE, GRANULE);
}

API(cuModuleLoad, 2000, struct object **module, const char *path) {
    ENTER();
    if (path && access(path, R_OK) != 0) return CUDA_ERROR_FILE_NOT_FOUND;
    return load(module, path);
}

API(cuModuleLoadData, 2000, struct object **module, const void *image) {
    ENTER();
    return load(module, image);
}

API(cuModuleLoadDataEx, 2010, struct object **module, const void *image, unsigned option_count UNUSED,
    int *options UNUSED, void **values UNUSED) {
    ENTER();
    return load(module, image);
}

API(cuModuleLoadFatBinary, 2000, struct object **module, const void *image) {
    ENTER();
    return load(module, image);
}

API(cuModuleUnload, 2000, struct object *module) {
    ENTER();
    return object_destroy_handle(MODULE, module);
}

static CUresult find_function(struct function **function, struct object *module, const char *name) {
    REQUIRE(function && name);
    for (struct object *known = module->children; known; known = known->next) {
        *function = (struct function *)known;
        if (strcmp((*function)->name, name) == 0) return CUDA_SUCCESS;
    }
    TRY(object_create(function, sizeof **function + strlen(name) + 1,
                      (struct object){.kind = FUNCTION, .owner = module, .gpu = module->gpu}));
    strcpy((*function)->name, name);
    return CUDA_SUCCESS;
}

API(cuModuleGetFunction, 2000, struct function **function, struct object *module, const char *name) {
    ENTER();
    TRY(object_check(MODULE, module));
    return find_function(function, module, name);
}

// A library's kernel is a module's function here, and has a second handle as a function.
VARIANT(cuLibraryGetKernel, 12000, cuModuleGetFunction(kernel, library, name), struct function **kernel,
        struct object *library, const char *name)

API(cuKernelGetFunction, 12000, struct function **function, struct function *kernel) {
    ENTER();
    TRY(object_check(FUNCTION, kernel));
    return find_function(function, &kernel->object, kernel->name);
}

// Every attribute is 0.
API(cuFuncGetAttribute, 2020, int *value, int attribute UNUSED, struct function *function) {
    ENTER();
    REQUIRE(value);
    *value = 0;
    return object_check(FUNCTION, function);
}
VARIANT(cuKernelGetAttribute, 12000, cuFuncGetAttribute(value, attribute, kernel), int *value, int attribute,
        struct function *kernel, CUdevice device UNUSED)

// Only simulated_work has parameters.
API(cuFuncGetParamInfo, 12040, struct function *function, size_t index, size_t *offset, size_t *bytes) {
    ENTER();
    TRY(object_check(FUNCTION, function));
    REQUIRE(offset && bytes && index < 2 && strcmp(function->name, "simulated_work") == 0);
    *offset = index * sizeof(void *);
    *bytes = index ? sizeof(unsigned) : sizeof(void *);
    return CUDA_SUCCESS;
}

static CUresult simulate_work(struct stream *stream, void **arguments) {
    REQUIRE(arguments);
    CUdeviceptr address = *(CUdeviceptr *)arguments[0];
    moment end = work_add(stream, 0, *(unsigned *)arguments[1]);
    if (!address) return CUDA_SUCCESS;
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    if (memory && memory_access(memory, (struct context *)stream->object.owner)) work_uses(memory, end);
    else work_fault();
    return CUDA_SUCCESS;
}

static CUresult run(struct function *function, const struct launch *launch, void **arguments) {
    struct stream *stream = launch->stream;
    TRY(stream_resolve(&stream));
    TRY(object_check(FUNCTION, function));
    uint64_t threads = product(launch->block[0], product(launch->block[1], launch->block[2]));
    REQUIRE(launch->grid[0] && launch->grid[1] && launch->grid[2] && threads && threads <= MAX_BLOCK_THREADS);
    if (capture_status(stream) == CAPTURE_INVALIDATED) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    TRY(object_charge(&function->object, GRANULE)); // lazy loading: only the first launch needs room
    bool takes_time = capture_status(stream) == CAPTURE_NONE && strcmp(function->name, "simulated_work") == 0;
    return takes_time ? simulate_work(stream, arguments) : CUDA_SUCCESS;
}

#define LAUNCH_PARAMETERS                                                                                   \
    struct function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,         \
        unsigned block_y, unsigned block_z, unsigned shared_bytes, struct stream *stream, void **arguments, \
        void **extra UNUSED

API(cuLaunchKernel, 4000, LAUNCH_PARAMETERS) {
    ENTER();
    return run(function,
               &(struct launch){{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream},
               arguments);
}
VARIANT(cuLaunchKernel_ptsz, 7000,
        cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                       per_thread(stream), arguments, extra),
        LAUNCH_PARAMETERS)

API(cuLaunchKernelEx, 11060, const struct launch *launch, struct function *function, void **arguments,
    void **extra UNUSED) {
    ENTER();
    REQUIRE(launch);
    return run(function, launch, arguments);
}

API(cuLaunchKernelEx_ptsz, 11060, const struct launch *launch, struct function *function, void **arguments,
    void **extra) {
    if (!launch) return cuLaunchKernelEx(NULL, function, arguments, extra);
    struct launch own = *launch;
    own.stream = per_thread(own.stream);
    return cuLaunchKernelEx(&own, function, arguments, extra);
}
