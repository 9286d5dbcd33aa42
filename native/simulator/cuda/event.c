// Events. Each is complete as soon as it is recorded.
#include <time.h>

#include "context.h"
#include "memory.h"

enum { DISABLE_TIMING = 2 };

struct event {
    struct object object;
    bool timed, recorded;
    struct timespec time;
};

API(cuEventCreate, 2000, struct event **event, unsigned flags) {
    ENTER();
    struct context *context;
    TRY(context_current(&context));
    REQUIRE(event);
    TRY(context_create_object(context, event, sizeof **event, EVENT, 0));
    (*event)->timed = !(flags & DISABLE_TIMING);
    return CUDA_SUCCESS;
}

API(cuEventDestroy_v2, 4000, struct event *event) {
    ENTER();
    return object_destroy_handle(EVENT, event);
}

API(cuEventRecord, 2000, struct event *event, struct stream *stream) {
    ENTER();
    TRY(object_check(EVENT, event));
    TRY(stream_check(stream));
    event->recorded = true;
    clock_gettime(CLOCK_MONOTONIC, &event->time);
    return CUDA_SUCCESS;
}
VARIANT(cuEventRecord_ptsz, 7000, cuEventRecord(event, stream), struct event *event, struct stream *stream)

API(cuEventQuery, 2000, struct event *event) {
    ENTER();
    return object_check(EVENT, event);
}

API(cuEventSynchronize, 2000, struct event *event) {
    ENTER();
    TRY(object_check(EVENT, event));
    pools_settle(event->object.gpu);
    return CUDA_SUCCESS;
}

API(cuStreamWaitEvent, 3020, struct stream *stream, struct event *event, unsigned flags UNUSED) {
    ENTER();
    TRY(stream_check(stream));
    return object_check(EVENT, event);
}
VARIANT(cuStreamWaitEvent_ptsz, 7000, cuStreamWaitEvent(stream, event, flags), struct stream *stream,
        struct event *event, unsigned flags)

API(cuEventElapsedTime_v2, 12080, float *milliseconds, struct event *start, struct event *end) {
    ENTER();
    REQUIRE(milliseconds);
    TRY(object_check(EVENT, start));
    TRY(object_check(EVENT, end));
    if (!(start->timed && start->recorded && end->timed && end->recorded)) return CUDA_ERROR_INVALID_HANDLE;
    *milliseconds =
        (end->time.tv_sec - start->time.tv_sec) * 1e3 + (end->time.tv_nsec - start->time.tv_nsec) / 1e6;
    return CUDA_SUCCESS;
}
VARIANT(cuEventElapsedTime, 2000, cuEventElapsedTime_v2(milliseconds, start, end), float *milliseconds,
        struct event *start, struct event *end)
