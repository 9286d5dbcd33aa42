// Contexts, and the streams in them.
#pragma once

#include <pthread.h>

#include "object.h"

struct context {
    struct object object;
    bool active; // a primary context keeps its handle while it is not
    unsigned flags, retains;
    uint64_t small_bytes; // of allocations that share granules
};

CUresult context_current(struct context **context);
CUresult context_add_small_bytes(struct context *context, int64_t change);

// Makes an object that belongs to `context`, on its GPU.
CUresult context_create_object(struct context *context, void *result, size_t struct_size, enum kind kind,
                               uint64_t charged_bytes);

enum capture_status { CAPTURE_NONE, CAPTURE_ACTIVE, CAPTURE_INVALIDATED };
enum capture_mode { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

struct stream {
    struct object object;
    struct capture {
        enum capture_status status;
        enum capture_mode mode;
        pthread_t thread;
        struct stream *next; // among the streams that are capturing
    } capture;
};

// The context of a stream, or the current one for a default stream.
CUresult stream_context(const struct stream *stream, struct context **context);
CUresult stream_check(const struct stream *stream);
bool stream_is_default(const struct stream *stream);

// capture.c. Each of the `forbids` fails, and spoils the capture, when one rules out the call being made.
enum capture_status capture_status(const struct stream *stream);
CUresult capture_forbids_allocation(void);
CUresult capture_forbids_context_wait(const struct context *context);
CUresult capture_forbids_stream_wait(struct stream *stream);
void capture_forget(void *stream);
