// Streams. Work is done as it is submitted, so there is never any to wait for.
#include "context.h"
#include "memory.h"

bool stream_is_default(const struct stream *stream) {
    return (uintptr_t)stream <= 2; // NULL, and the constants for the legacy and the per-thread stream
}

CUresult stream_context(const struct stream *stream, struct context **context) {
    if (stream_is_default(stream)) return context_current(context);
    TRY(object_check(STREAM, stream));
    *context = (struct context *)stream->object.owner;
    return CUDA_SUCCESS;
}

CUresult stream_check(const struct stream *stream) {
    struct context *context;
    return stream_context(stream, &context);
}

static CUresult create(struct stream **stream, unsigned flags) {
    struct context *context;
    TRY(context_current(&context));
    REQUIRE(stream && flags <= 1);
    TRY(context_create_object(context, stream, sizeof **stream, STREAM, GRANULE));
    (*stream)->object.finish = capture_forget;
    return CUDA_SUCCESS;
}

API(cuStreamCreate, 2000, struct stream **stream, unsigned flags) {
    ENTER();
    return create(stream, flags);
}

API(cuStreamCreateWithPriority, 5050, struct stream **stream, unsigned flags, int priority UNUSED) {
    ENTER();
    return create(stream, flags);
}

API(cuStreamDestroy_v2, 4000, struct stream *stream) {
    ENTER();
    return object_destroy_handle(STREAM, stream);
}

API(cuStreamGetCtx, 9020, struct stream *stream, struct context **context) {
    ENTER();
    REQUIRE(context);
    return stream_context(stream, context);
}
VARIANT(cuStreamGetCtx_ptsz, 9020, cuStreamGetCtx(stream, context), struct stream *stream,
        struct context **context)

API(cuStreamQuery, 2000, struct stream *stream) {
    ENTER();
    TRY(stream_check(stream));
    return capture_forbids_stream_wait(stream);
}
VARIANT(cuStreamQuery_ptsz, 7000, cuStreamQuery(stream), struct stream *stream)

API(cuStreamSynchronize, 2000, struct stream *stream) {
    ENTER();
    struct context *context;
    TRY(stream_context(stream, &context));
    TRY(capture_forbids_stream_wait(stream));
    pools_settle(context->object.gpu);
    return CUDA_SUCCESS;
}
VARIANT(cuStreamSynchronize_ptsz, 7000, cuStreamSynchronize(stream), struct stream *stream)
