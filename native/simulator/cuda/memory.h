// Ranges of addresses that hold data, whichever call made them.
#pragma once

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "context.h"
#include "pages.h"

enum origin { FROM_DEVICE, FROM_HOST, FROM_MANAGED, FROM_MAPPING, FROM_POOL, FROM_REGISTRATION };
enum { NO_ACCESS = 0, READ_ONLY = 1, READ_WRITE = 3 };

struct memory {
    struct object object;
    enum origin origin;
    void *source;             // the physical memory of a mapping; the pool of a pool's allocation
    uint8_t access[MAX_GPUS]; // to a mapping
    bool sync_memops;
    moment used_until; // by work on a stream
};

struct pages memory_pages(const struct memory *memory);
int memory_access(const struct memory *memory, const struct context *context); // by that context's kernels

// Makes an object with pages of its own, which `model.finish` must pass to memory_finish.
CUresult memory_create(struct memory **result, enum origin origin, struct object model);
void memory_finish(void *self);
CUresult memory_allocate(CUdeviceptr *address, size_t size, enum origin origin);
CUresult memory_free(CUdeviceptr address);

// What cuMemCreate and cuMemPoolCreate are asked for; the properties of both begin like this.
struct placement {
    int type, handle_types;
    struct location {
        enum { AT_DEVICE = 1, AT_HOST, AT_HOST_NUMA, AT_HOST_NUMA_CURRENT, AT_LOCALITY_DOMAIN = 6 } type;
        int id;
    } location;
    void *windows_only;
};

CUresult placement_gpu(const struct placement *placement, int *gpu);

struct access {
    struct location location;
    int flags;
};

// Applies all of `grants` to a table like that in struct memory, or none.
CUresult access_grant(uint8_t table[MAX_GPUS], const struct access *grants, size_t count);
CUresult access_look_up(const uint8_t table[MAX_GPUS], const struct location *location, int *flags);

// physical.c
enum { FD_HANDLE = 1 }; // among a placement's handle types

struct physical {
    struct object object; // it starts at its handle
    struct physical_properties {
        struct placement placement;
        uint8_t compression, rdma_capable, reserved[6];
    } properties;
    struct pages pages;
    size_t size;
    unsigned handles, mappings; // it lasts until both are zero
    int file;                   // -1 until it is exported or imported
    bool has_share;
    struct share share;
    enum share_role role;
};

void physical_destroy_if_unused(struct physical *physical);

// pool.c
struct pool;
int pool_access(const struct pool *pool, int gpu);
void pools_settle(int gpu);                              // the host has waited for the GPU
bool pools_release_unused(const struct object *failing); // true if that freed anything

// memfd_create, which an old glibc lacks.
static inline int anonymous_file(const char *name) { return syscall(SYS_memfd_create, name, MFD_CLOEXEC); }
