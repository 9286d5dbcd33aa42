/* The host RAM that holds swapped blocks, in buffers that are registered with the driver.
 *
 * Getting the pages takes longer than the copy. So several threads each fault in a buffer of huge pages,
 * register it and queue its copies, while the link carries those of the buffers before. Where a park is
 * likely, the pages are faulted in ahead of it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "move/move.h"

#define BUFFER_BYTES (128 * MIB)
#define MOST_PARTS (BUFFER_BYTES / GRANULE)
#define MOST_THREADS 8
#define HUGE_PAGE_BYTES (2 * MIB)
#define REGISTER_PORTABLE 1

struct buffer {
    char *data;
    uint64_t capacity, bytes;
    bool is_registered;
    size_t count;
    struct part {
        word address;
        uint64_t bytes;
    } parts[MOST_PARTS]; /* they lie end to end in `data` */
    struct buffer *next;
};

/* With data; being filled; and empty, until they are released or used. */
static struct buffer *full, *filling, *_Atomic spare;
static struct buffer *_Atomic unclaimed; /* the first of `filling` that no thread has taken */
static atomic_int workers, failure;
static void *context;
static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER; /* for `spare`, unless the process is paused */
static bool is_sparse;

/* A sparse copy takes only the small pages that the driver writes, and is slower. */
__attribute__((constructor)) static void read_environment(void) {
    is_sparse = getenv("_ELBOWROOM_SPARSE_HOST_COPY");
}

static char *map_pages(uint64_t bytes) {
    char *wide =
        mmap(NULL, bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED) return NULL;
    char *data = (char *)round_up((uintptr_t)wide, HUGE_PAGE_BYTES);
    if (data != wide) munmap(wide, (size_t)(data - wide));
    munmap(data + bytes, HUGE_PAGE_BYTES - (size_t)(data - wide));
    madvise(data, bytes, is_sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    madvise(data, bytes, MADV_DONTFORK); /* a child would make them copy-on-write under the GPU */
    madvise(data, bytes, MADV_DONTDUMP);
    return data;
}

static struct buffer *create_buffer(uint64_t most_bytes) {
    struct buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer) return NULL;
    buffer->capacity = most_bytes < BUFFER_BYTES ? round_up(most_bytes, HUGE_PAGE_BYTES) : BUFFER_BYTES;
    return (buffer->data = map_pages(buffer->capacity)) ? buffer : (free(buffer), NULL);
}

/* Begins another buffer, for `bytes` more at most. */
static bool add_buffer(uint64_t bytes) {
    struct buffer *buffer = spare;
    if (buffer) {
        spare = buffer->next;
        shared_page->spare_copy_bytes -= buffer->capacity;
    } else if (!(buffer = create_buffer(bytes))) {
        return false;
    }
    buffer->bytes = buffer->count = 0;
    buffer->next = filling;
    filling = buffer;
    return true;
}

static uint64_t bytes_to_save(const struct block *block) {
    return block->is_chosen && !block->is_blank ? block->bytes : 0;
}

/* Gives each chosen block its place in the buffers. */
static bool lay_out(void) {
    uint64_t left_bytes = 0;
    for (const struct block *block = blocks; block; block = block->next) left_bytes += bytes_to_save(block);
    for (const struct block *block = blocks; block; block = block->next) {
        for (uint64_t offset = 0; offset < bytes_to_save(block);) {
            bool is_full = !filling || filling->bytes == filling->capacity || filling->count == MOST_PARTS;
            if (is_full && !add_buffer(left_bytes)) return false;
            uint64_t room = filling->capacity - filling->bytes, rest = block->bytes - offset;
            uint64_t bytes = rest < room ? rest : room;
            filling->parts[filling->count++] = (struct part){block->address + offset, bytes};
            filling->bytes += bytes, offset += bytes, left_bytes -= bytes;
        }
    }
    return true;
}

enum direction { TO_HOST, TO_GPU };

static int queue_copies(const struct buffer *buffer, enum direction direction) {
    char *data = buffer->data;
    for (const struct part *part = buffer->parts; part < buffer->parts + buffer->count; data += part++->bytes)
        TRY(direction == TO_HOST ? driver.cuMemcpyDtoHAsync_v2(data, part->address, part->bytes, NULL)
                                 : driver.cuMemcpyHtoDAsync_v2(part->address, data, part->bytes, NULL));
    return CUDA_SUCCESS;
}

static void fault_in(const struct buffer *buffer) {
    for (uint64_t offset = 0; !is_sparse && offset < buffer->capacity; offset += HOST_PAGE_BYTES)
        ((volatile char *)buffer->data)[offset] = 0;
}

/* A buffer that cannot be registered still works, but more slowly. */
static void prepare(struct buffer *buffer) {
    if (buffer->is_registered) return;
    fault_in(buffer);
    buffer->is_registered = !driver.cuMemHostRegister_v2(buffer->data, buffer->capacity, REGISTER_PORTABLE);
}

static struct buffer *claim(void) {
    struct buffer *buffer = unclaimed;
    while (buffer && !atomic_compare_exchange_weak(&unclaimed, &buffer, buffer->next)) continue;
    return buffer;
}

static void *fault_in_buffers(void *unused) {
    for (struct buffer *buffer; (buffer = claim());) fault_in(buffer);
    workers--;
    return unused;
}

static void *fill_buffers(void *unused) {
    driver_adopt(context);
    for (struct buffer *buffer; !failure && (buffer = claim());) {
        prepare(buffer);
        int error = queue_copies(buffer, TO_HOST);
        if (error) failure = error;
    }
    workers--;
    return unused;
}

/* Runs `work` on this thread and others, which claim the buffers of `filling`, and waits for them. */
static void run_workers(void *(*work)(void *)) {
    unclaimed = filling;
    workers = 1;
    int threads = 1;
    for (const struct buffer *buffer = filling->next; buffer && threads < MOST_THREADS;
         buffer = buffer->next) {
        threads++, workers++;
        if (!start_thread(work)) workers--;
    }
    work(NULL);
    while (workers) usleep(100);
}

static void move_all(struct buffer **from, struct buffer **to) {
    for (struct buffer *buffer; (buffer = *from);) *from = buffer->next, buffer->next = *to, *to = buffer;
}

static void make_spare(struct buffer **buffers) {
    for (const struct buffer *buffer = *buffers; buffer; buffer = buffer->next)
        shared_page->spare_copy_bytes += buffer->capacity;
    struct buffer *all = spare;
    move_all(buffers, &all);
    spare = all;
}

int host_copy_save(void) {
    failure = lay_out() ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    if (!filling) return failure;
    driver.cuCtxGetCurrent(&context);
    run_workers(fill_buffers);
    int result = driver.cuCtxSynchronize();
    if (failure) result = failure;
    if (result) make_spare(&filling);
    else move_all(&filling, &full);
    return result;
}

/* Copies all the data back to its addresses. Only if that succeeds is the host copy given up. */
int host_copy_load(void) {
    if (!full) return CUDA_SUCCESS;
    int queued = CUDA_SUCCESS;
    for (const struct buffer *buffer = full; buffer && !queued; buffer = buffer->next)
        queued = queue_copies(buffer, TO_GPU);
    TRY(driver.cuCtxSynchronize());
    TRY(queued);
    make_spare(&full);
    return CUDA_SUCCESS;
}

/* Adds a spare buffer for each thread, up to that size in all, and returns whether it added any. It makes no
 * driver call, so the program runs on. The park registers them. */
bool host_copy_grow(uint64_t total_bytes) {
    uint64_t bytes = shared_page->spare_copy_bytes;
    for (int count = 0; count < MOST_THREADS && bytes < total_bytes; count++) {
        struct buffer *buffer = create_buffer(total_bytes - bytes);
        if (!buffer) break;
        bytes += buffer->capacity, buffer->next = filling, filling = buffer;
    }
    if (!filling) return false;
    run_workers(fault_in_buffers);
    LOCK(&spare_lock);
    make_spare(&filling);
    return true;
}

bool host_copy_has_spare(void) { return spare != NULL; }

bool host_copy_has_registered_spare(void) {
    LOCK(&spare_lock);
    for (const struct buffer *buffer = spare; buffer; buffer = buffer->next)
        if (buffer->is_registered) return true;
    return false;
}

/* Gives back at least that much of the spare buffers. Unregistering waits for the GPU, which could deadlock a
 * program whose kernels wait for each other, unless the process is paused. */
void host_copy_release(uint64_t bytes) {
    LOCK(&spare_lock);
    for (uint64_t released = 0; spare && released < bytes;) {
        struct buffer *buffer = spare;
        spare = buffer->next;
        if (buffer->is_registered) driver.cuMemHostUnregister(buffer->data);
        munmap(buffer->data, buffer->capacity);
        released += buffer->capacity;
        shared_page->spare_copy_bytes -= buffer->capacity;
        free(buffer);
    }
}
