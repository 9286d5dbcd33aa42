// Ranges of addresses that hold data, whichever call made them.
#pragma once

#include "object.h"

enum origin { FROM_DEVICE, FROM_HOST, FROM_MANAGED, FROM_MAPPING, FROM_POOL };

struct memory {
    struct object object;
    enum origin origin;
    char *data;      // the same as its address, except for a mapping
    bool accessible; // false for a mapping until cuMemSetAccess
    bool immovable;  // by a checkpoint: it is managed, or has been shared
    void *source;    // the physical memory of a mapping; the pool of a pool's allocation
};

// Host pages that cost nothing until they are written. NULL when the address space is used up.
void *pages_create(size_t size);

// Makes an object with pages of its own, which `model.finish` must pass to memory_finish.
CUresult memory_create(struct memory **result, enum origin origin, struct object model);
void memory_finish(void *self);
CUresult memory_free(CUdeviceptr address);

// What cuMemCreate and cuMemPoolCreate are asked for; the properties of both begin like this.
struct placement {
    int type, handle_types;
    struct location {
        enum { AT_DEVICE = 1, AT_HOST, AT_HOST_NUMA, AT_HOST_NUMA_CURRENT } type;
        int id;
    } location;
    void *windows_only;
};

CUresult placement_gpu(const struct placement *placement, int *gpu);

// pool.c
void pools_settle(int gpu);                              // the host has waited for the GPU
bool pools_release_unused(const struct object *failing); // true if that freed anything
