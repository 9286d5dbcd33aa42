// Copies and fills. They are done by the time they return, asynchronous or not.
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "context.h"
#include "memory.h"

enum side { ANYWHERE, ON_DEVICE };

// Where the bytes at `address` are kept. Cuts `size` down to what is contiguous there.
static char *locate(CUdeviceptr address, size_t *size) {
    struct memory *memory = object_overlapping(MEMORY, address, 1);
    if (!memory) return (char *)(uintptr_t)address;
    size_t offset = address - memory->object.start;
    if (*size > memory->object.size - offset) *size = memory->object.size - offset;
    return memory->data + offset;
}

static CUresult check_range(CUdeviceptr address, size_t size, enum side side) {
    if (!size) return CUDA_SUCCESS;
    REQUIRE(address);
    bool ours = object_overlapping(MEMORY, address, 1) || object_overlapping(RESERVATION, address, 1);
    if (!ours && side != ON_DEVICE) return CUDA_SUCCESS;
    for (;;) {
        struct memory *memory = object_overlapping(MEMORY, address, 1);
        REQUIRE(memory && memory->accessible);
        size_t rest = memory->object.start + memory->object.size - address;
        if (size <= rest) return CUDA_SUCCESS;
        REQUIRE(memory->origin == FROM_MAPPING); // only mappings may be joined end to end
        address += rest;
        size -= rest;
    }
}

// Graphs hold no work here, so a captured copy is refused rather than silently lost.
static CUresult check_stream(const struct stream *stream) {
    TRY(stream_check(stream));
    return capture_status(stream) == CAPTURE_NONE ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult copy(CUdeviceptr to, enum side to_side, CUdeviceptr from, enum side from_side, size_t size,
                     const struct stream *stream) {
    TRY(check_stream(stream));
    TRY(check_range(to, size, to_side));
    TRY(check_range(from, size, from_side));
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done;
        char *target = locate(to + done, &part);
        const char *source = locate(from + done, &part);
        memmove(target, source, part);
    }
    return CUDA_SUCCESS;
}

// Dropping whole pages zeroes them, and keeps a cleared allocation free of cost to the host.
static void clear(char *data, size_t size) {
    size_t page = getpagesize();
    size_t head = -(uintptr_t)data % page;
    size_t whole = size > head ? (size - head) / page * page : 0;
    if (whole && madvise(data + head, whole, MADV_DONTNEED) == 0) {
        memset(data, 0, head);
        memset(data + head + whole, 0, size - head - whole);
    } else {
        memset(data, 0, size);
    }
}

static void repeat(char *data, size_t size, const void *element, size_t width) {
    memcpy(data, element, width);
    for (size_t done = width; done < size; done *= 2)
        memcpy(data + done, data, done < size - done ? done : size - done);
}

static CUresult fill(CUdeviceptr to, const void *element, size_t width, size_t count,
                     const struct stream *stream) {
    size_t size = product(width, count);
    TRY(check_stream(stream));
    REQUIRE(to % width == 0);
    TRY(check_range(to, size, ON_DEVICE));
    bool zero = memcmp(element, &(uint32_t){0}, width) == 0;
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done;
        char *target = locate(to + done, &part);
        if (zero) clear(target, part);
        else repeat(target, part, element, width);
    }
    return CUDA_SUCCESS;
}

// Each operation has four entry points: blocking or on a stream, with either kind of default stream.

#define COPY(name, suffix, since, to_side, from_side)                                                       \
    API(name##suffix, since, CUdeviceptr to, CUdeviceptr from, size_t size) {                               \
        ENTER();                                                                                            \
        return copy(to, to_side, from, from_side, size, NULL);                                              \
    }                                                                                                       \
    API(name##Async##suffix, since, CUdeviceptr to, CUdeviceptr from, size_t size, struct stream *stream) { \
        ENTER();                                                                                            \
        return copy(to, to_side, from, from_side, size, stream);                                            \
    }                                                                                                       \
    VARIANT(name##suffix##_ptds, 7000, name##suffix(to, from, size), CUdeviceptr to, CUdeviceptr from,      \
            size_t size)                                                                                    \
    VARIANT(name##Async##suffix##_ptsz, 7000, name##Async##suffix(to, from, size, stream), CUdeviceptr to,  \
            CUdeviceptr from, size_t size, struct stream *stream)

#define FILL(name, type)                                                                                 \
    API(name##_v2, 3020, CUdeviceptr to, type value, size_t count) {                                     \
        ENTER();                                                                                         \
        return fill(to, &value, sizeof value, count, NULL);                                              \
    }                                                                                                    \
    API(name##Async, 3020, CUdeviceptr to, type value, size_t count, struct stream *stream) {            \
        ENTER();                                                                                         \
        return fill(to, &value, sizeof value, count, stream);                                            \
    }                                                                                                    \
    VARIANT(name##_v2_ptds, 7000, name##_v2(to, value, count), CUdeviceptr to, type value, size_t count) \
    VARIANT(name##Async_ptsz, 7000, name##Async(to, value, count, stream), CUdeviceptr to, type value,   \
            size_t count, struct stream *stream)

COPY(cuMemcpy, , 4000, ANYWHERE, ANYWHERE)
COPY(cuMemcpyHtoD, _v2, 3020, ON_DEVICE, ANYWHERE)
COPY(cuMemcpyDtoH, _v2, 3020, ANYWHERE, ON_DEVICE)
COPY(cuMemcpyDtoD, _v2, 3020, ON_DEVICE, ON_DEVICE)
FILL(cuMemsetD8, uint8_t)
FILL(cuMemsetD16, uint16_t)
FILL(cuMemsetD32, uint32_t)

API(cuMemcpyPeerAsync, 4000, CUdeviceptr to, struct context *to_context, CUdeviceptr from,
    struct context *from_context, size_t size, struct stream *stream) {
    ENTER();
    TRY(object_check(CONTEXT, to_context));
    TRY(object_check(CONTEXT, from_context));
    return copy(to, ON_DEVICE, from, ON_DEVICE, size, stream);
}
VARIANT(cuMemcpyPeerAsync_ptsz, 7000, cuMemcpyPeerAsync(to, to_context, from, from_context, size, stream),
        CUdeviceptr to, struct context *to_context, CUdeviceptr from, struct context *from_context,
        size_t size, struct stream *stream)
