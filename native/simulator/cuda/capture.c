// Stream capture, for the sake of what it forbids. The graphs that it yields are empty.
#include "context.h"

static struct stream *capturing;
static _Thread_local enum capture_mode thread_mode;

enum capture_status capture_status(const struct stream *stream) {
    return stream_is_default(stream) ? CAPTURE_NONE : stream->capture.status;
}

static CUresult spoil(struct stream *stream) {
    stream->capture.status = CAPTURE_INVALIDATED;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static bool began_here(const struct stream *stream) {
    return pthread_equal(stream->capture.thread, pthread_self());
}

static bool binds_this_thread(const struct stream *stream) {
    if (thread_mode == CAPTURE_RELAXED || stream->capture.mode == CAPTURE_RELAXED) return false;
    return began_here(stream) || (thread_mode == CAPTURE_GLOBAL && stream->capture.mode == CAPTURE_GLOBAL);
}

CUresult capture_forbids_unsafe_call(void) {
    CUresult result = CUDA_SUCCESS;
    for (struct stream *stream = capturing; stream; stream = stream->capture.next)
        if (binds_this_thread(stream)) result = spoil(stream);
    return result;
}

CUresult capture_forbids_context_wait(const struct context *context) {
    CUresult result = CUDA_SUCCESS;
    for (struct stream *stream = capturing; stream; stream = stream->capture.next)
        if (stream->object.owner == &context->object) result = spoil(stream);
    return result;
}

CUresult capture_forbids_stream_wait(struct stream *stream) {
    return capture_status(stream) == CAPTURE_NONE ? CUDA_SUCCESS : spoil(stream);
}

void capture_forget(void *stream) {
    struct stream **link = &capturing;
    while (*link && *link != stream) link = &(*link)->capture.next;
    if (!*link) return;
    (*link)->capture.status = CAPTURE_NONE;
    *link = (*link)->capture.next;
}

API(cuThreadExchangeStreamCaptureMode, 10010, enum capture_mode *mode) {
    ENTER();
    REQUIRE(mode && *mode <= CAPTURE_RELAXED);
    enum capture_mode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

API(cuStreamBeginCapture_v2, 10010, struct stream *stream, enum capture_mode mode) {
    ENTER();
    TRY(stream_check(stream));
    REQUIRE(mode <= CAPTURE_RELAXED);
    if (stream_is_default(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture.status != CAPTURE_NONE) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = (struct capture){CAPTURE_ACTIVE, mode, pthread_self(), capturing};
    capturing = stream;
    return CUDA_SUCCESS;
}
VARIANT(cuStreamBeginCapture_v2_ptsz, 10010, cuStreamBeginCapture_v2(stream, mode), struct stream *stream,
        enum capture_mode mode)
VARIANT(cuStreamBeginCapture, 10000, cuStreamBeginCapture_v2(stream, CAPTURE_GLOBAL), struct stream *stream)
VARIANT(cuStreamBeginCapture_ptsz, 10000, cuStreamBeginCapture(stream), struct stream *stream)
VARIANT(cuStreamBeginRecaptureToGraph, 13030, cuStreamBeginCapture_v2(stream, mode), struct stream *stream,
        enum capture_mode mode)

API(cuStreamEndCapture, 10000, struct stream *stream, struct object **graph) {
    ENTER();
    TRY(stream_check(stream));
    enum capture_status status = capture_status(stream);
    if (status == CAPTURE_NONE) return CUDA_ERROR_ILLEGAL_STATE;
    if (stream->capture.mode != CAPTURE_RELAXED && !began_here(stream))
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    capture_forget(stream);
    if (graph) *graph = NULL;
    if (status == CAPTURE_INVALIDATED) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    return graph ? object_create(graph, sizeof **graph, (struct object){.kind = GRAPH}) : CUDA_SUCCESS;
}
VARIANT(cuStreamEndCapture_ptsz, 10000, cuStreamEndCapture(stream, graph), struct stream *stream,
        struct object **graph)

API(cuStreamIsCapturing, 10000, struct stream *stream, enum capture_status *status) {
    ENTER();
    TRY(stream_check(stream));
    REQUIRE(status);
    *status = capture_status(stream);
    return CUDA_SUCCESS;
}
VARIANT(cuStreamIsCapturing_ptsz, 10000, cuStreamIsCapturing(stream, status), struct stream *stream,
        enum capture_status *status)

API(cuGraphDestroy, 10000, struct object *graph) {
    ENTER();
    REQUIRE(!object_destroy_handle(GRAPH, graph));
    return CUDA_SUCCESS;
}

API(cuGraphInstantiateWithFlags, 11040, struct object **executable, struct object *graph,
    uint64_t flags UNUSED) {
    ENTER();
    struct context *context;
    TRY(context_current(&context));
    REQUIRE(executable && !object_check(GRAPH, graph));
    return context_create_object(context, executable, sizeof **executable, EXECUTABLE, GRANULE);
}

API(cuGraphLaunch, 10000, struct object *executable, struct stream *stream) {
    ENTER();
    REQUIRE(!object_check(EXECUTABLE, executable));
    return stream_check(stream);
}
VARIANT(cuGraphLaunch_ptsz, 10000, cuGraphLaunch(executable, stream), struct object *executable,
        struct stream *stream)

API(cuGraphExecDestroy, 10000, struct object *executable) {
    ENTER();
    REQUIRE(!object_destroy_handle(EXECUTABLE, executable));
    return CUDA_SUCCESS;
}

// Of a capture for a graphics queue, only its beginning and end are modelled.
VARIANT(cuStreamBeginCaptureToCig, 13010, cuStreamBeginCapture_v2(stream, CAPTURE_RELAXED),
        struct stream *stream)
VARIANT(cuStreamEndCaptureToCig, 13010, cuStreamEndCapture(stream, NULL), struct stream *stream)
