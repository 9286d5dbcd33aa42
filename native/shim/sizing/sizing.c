/* Answers questions about free memory from the room that the governor publishes.
 *
 * The answer is that room less the process's explicit allocations. The driver's figure is no part of it, so
 * a neighbour cannot disturb it. That figure only tells when the room is worth measuring again. */
#include "sizing/sizing.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "reclaim/reclaim.h"

#define ROOM_LIFE (5 * SECOND) /* long enough for a dead governor's successor to start */
#define FIRST_WAIT (2 * SECOND)
#define LATER_WAIT (200 * MS)
#define WAIT_COST 200            /* a wait is paid for by this many times as long without one */
#define MOST_SAVED (10 * SECOND) /* of that time, from the past */
#define REFUSAL_LIFE SECOND

enum source { FROM_CUDA, FROM_NVML, SOURCES };

static _Atomic pid_t initialised_in;
static atomic_u64 paid_at_ns;
static atomic_bool has_waited[MAX_GPUS];
static atomic_u64 last_levels[MAX_GPUS][SOURCES];
static _Thread_local uint64_t refused_at_ns;

__attribute__((constructor)) static void start_clock(void) { paid_at_ns = now_ns(); }

static uint64_t less(uint64_t bytes, uint64_t taken) { return bytes > taken ? bytes - taken : 0; }

static bool is_recent(uint64_t ns, uint64_t life_ns) { return ns && now_ns() < ns + life_ns; }

/* Has the governor read the GPU again, and waits for that, for a bounded time. */
static void await_measurement(const struct page_gpu *gpu, uint64_t limit_ns) {
    while (starter_is_looking()) usleep(1000);
    uint64_t asked_ns = now_ns();
    if (!process_notify_governor()) return;
    while (gpu->room_measured_ns < asked_ns && now_ns() < asked_ns + limit_ns) usleep(200);
}

/* The same, unless such waits have had their share of the process's time. One thread waits at a time. */
static bool await_if_affordable(const struct page_gpu *gpu) {
    uint64_t began_ns = now_ns(), paid_ns = paid_at_ns;
    if (began_ns < paid_ns || !atomic_compare_exchange_strong(&paid_at_ns, &paid_ns, began_ns + LATER_WAIT))
        return false;
    await_measurement(gpu, LATER_WAIT);
    uint64_t oldest_ns = less(began_ns, MOST_SAVED);
    paid_at_ns = (paid_ns > oldest_ns ? paid_ns : oldest_ns) + WAIT_COST * (now_ns() - began_ns);
    return true;
}

static uint64_t in_host_ram(const struct page_gpu *gpu) { return gpu->swapped_bytes + gpu->overflow_bytes; }

/* `true_bytes` must have been read first: the room is published before a neighbour may make a context. */
static uint64_t free_bytes_of(int index, enum source source, uint64_t true_bytes) {
    const struct page_gpu *gpu = process_gpu(index);
    if (!gpu) return true_bytes;
    int saved_errno = errno;
    /* The process's explicit allocations leave this as it is. A module or a neighbour does not. */
    uint64_t level = true_bytes + gpu->bytes - in_host_ram(gpu);
    atomic_u64 *last_level = &last_levels[index][source];
    /* A governor that is still starting is worth its second only if others hold much of the GPU. */
    uint64_t total_bytes = process_gpu_total(index);
    bool awaits_start =
        !gpu->room_measured_ns && level < total_bytes - total_bytes / 8 && starter_is_starting();
    while (awaits_start && starter_is_starting()) usleep(1000);
    if (!gpu->room_measured_ns && (awaits_start || !gpu->contexts) && !has_waited[index]) {
        await_measurement(gpu, FIRST_WAIT); /* the governor has yet to hear of this process */
        has_waited[index] = true;
        *last_level = level;
    } else if (gpu->room && level != *last_level && is_recent(gpu->room_measured_ns, ROOM_LIFE) &&
               await_if_affordable(gpu)) {
        *last_level = level;
    }
    errno = saved_errno;
    uint64_t room = is_recent(gpu->room_measured_ns, ROOM_LIFE) ? gpu->room : 0;
    return room ? less(room - 1, gpu->bytes) : less(true_bytes, in_host_ram(gpu));
}

void sizing_note_refusal(bool is_refused) { refused_at_ns = is_refused ? now_ns() : 0; }

int on_mem_get_info(struct call *call) {
    TRY(invoke(call));
    void *context;
    int gpu = driver_current_gpu(&context);
    call_suspend(call);
    /* PyTorch asks in order to word its out-of-memory error, which must say why the call failed. */
    bool follows_refusal = is_recent(refused_at_ns, REFUSAL_LIFE);
    refused_at_ns = 0;
    size_t *free_bytes = (size_t *)call->arg[0];
    if (free_bytes && !follows_refusal) *free_bytes = free_bytes_of(gpu, FROM_CUDA, *free_bytes);
    return CUDA_SUCCESS;
}

/* The driver's own cuMemGetInfo, for Elbowroom's Python. */
EXPORT int elbowroom_true_memory(size_t *free_bytes, size_t *total_bytes) {
    TRY(barrier_enter());
    int result = driver.cuMemGetInfo_v2(free_bytes, total_bytes);
    barrier_leave();
    return result;
}

/* A program that initialises CUDA means to use a GPU, and one that only has NVML is a monitor. NVIDIA's own
 * monitor and library may initialise CUDA for their purposes. */
int on_init(struct call *call) {
    static atomic_bool is_initialised;
    bool is_first_use = initialised_in != getpid() && strcmp(program_invocation_short_name, "nvidia-smi") &&
                        !caller_is_nvml();
    if (is_first_use) placement_await(is_initialised);
    TRY(invoke(call));
    is_initialised = true;
    if (is_first_use) initialised_in = getpid();
    return CUDA_SUCCESS;
}

static bool has_uuid(int gpu, const char *text) {
    uint8_t uuid[16];
    if (driver.cuDeviceGetUuid(uuid, gpu)) return false;
    char own[48] = "GPU", *end = own + strlen(own);
    for (size_t index = 0; index < sizeof uuid; index++) {
        bool starts_group = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
        end += sprintf(end, starts_group ? "-%02x" : "%02x", uuid[index]);
    }
    return !strcmp(own, text);
}

/* It passes no barrier, so a thread that logs the GPU's state never wakes a parked process. */
EXPORT nvml_free_bytes elbowroom_nvml_free_bytes;
uint64_t elbowroom_nvml_free_bytes(const char *uuid, uint64_t true_bytes) {
    int count = 0;
    if (initialised_in != getpid() || driver.cuDeviceGetCount(&count)) return true_bytes;
    for (int gpu = 0; gpu < count; gpu++)
        if (has_uuid(gpu, uuid)) return free_bytes_of(gpu, FROM_NVML, true_bytes);
    return true_bytes;
}
