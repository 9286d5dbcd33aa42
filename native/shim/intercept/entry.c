/* Wraps the calls of entries.def, whether the program finds them by name or through cuGetProcAddress. */
#include <string.h>

#include "intercept/intercept.h"
#include "ipc/ipc.h"
#include "overflow/overflow.h"
#include "record/record.h"
#include "sizing/sizing.h"
#include "threads/threads.h"

static handler on_get_proc_address;

static int on_plain(struct call *call) { return invoke(call); }

static int on_work(struct call *call) {
    note_work();
    threads_note_work();
    if (heat_is_sampling) heat_note_copy(call->arg[0], call->arg[1]);
    return threads_invoke_blocking(call);
}

static const struct entry {
    const char *name, *base;
    int since;
    handler *handle;
} entries[] = {
#define ENTRY(name, base, since, handler) {#name, #base, since, handler},
#include "entries.def"
#undef ENTRY
};

enum {
#define ENTRY(name, base, since, handler) INDEX_##name,
#include "entries.def"
#undef ENTRY
    ENTRY_COUNT
};

static __attribute__((noinline)) int enter(PARAMETERS, driver_function real, handler *handle,
                                           bool is_per_thread) {
    struct call call = {.real = real, .arg = {ARGUMENTS}, .is_per_thread = is_per_thread};
    int result = handle(&call);
    call_suspend(&call);
    /* retry.c records a lack of memory itself, once it has given up. */
    if (result && result != CUDA_ERROR_NOT_READY && result != CUDA_ERROR_OUT_OF_MEMORY && !call.is_probe)
        flight_failed(real, result);
    return result;
}

static __attribute__((noinline, cold)) int launch_failed(PARAMETERS, driver_function real, int result) {
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return enter(ARGUMENTS, real, retry_launch, false);
    flight_failed(real, result);
    return result;
}

/* The fast path of the launch handlers, which is all that nearly every launch needs. */
static inline __attribute__((always_inline)) int launch(PARAMETERS, driver_function real, handler *handle) {
    if (__builtin_expect(!threads_has_fast_path() || !barrier_try_enter(), 0))
        return enter(ARGUMENTS, real, handle, false);
    note_work();
    int result = real(ARGUMENTS);
    barrier_leave();
    return __builtin_expect(result, 0) ? launch_failed(ARGUMENTS, real, result) : result;
}

static inline bool is_launch(handler *handle) {
    return handle == on_launch || handle == on_launch_ex || handle == on_launch_opaque;
}

static driver_function named[ENTRY_COUNT];

__attribute__((constructor)) static void find_named(void) {
    for (int index = 0; index < ENTRY_COUNT; index++)
        named[index] = (driver_function)driver_symbol(entries[index].name);
}

#define ENTRY(name, base, since, handler)                                                 \
    EXPORT int name(PARAMETERS) {                                                         \
        driver_function real = named[INDEX_##name];                                       \
        if (is_launch(handler)) return launch(ARGUMENTS, real, handler);                  \
        return enter(ARGUMENTS, real, handler, __builtin_strstr(#name, "_ptsz") != NULL); \
    }
#include "entries.def"
#undef ENTRY

/* cuGetProcAddress has one pointer for each version and stream variant of a name, and they need not be
 * the exported ones. So each distinct pointer gets a wrapper of its own. */
#define PER_THREAD_STREAM 2 /* its flag */
#define SLOTS 384
#define LAUNCH_SLOTS 32 /* the first ones */
static struct {
    _Atomic driver_function real;
    handler *_Atomic handle;
    atomic_bool is_per_thread;
} slots[SLOTS];
static const char *_Atomic slot_names[SLOTS];

const char *entry_name(driver_function real) {
    for (int slot = 0; slot < SLOTS; slot++)
        if (slots[slot].real == real && slot_names[slot]) return slot_names[slot];
    for (int index = 0; index < ENTRY_COUNT; index++)
        if (named[index] == real) return entries[index].base;
    return "";
}

/* clang-format off */
#define EIGHT(each, prefix) \
    each(prefix##0) each(prefix##1) each(prefix##2) each(prefix##3) \
    each(prefix##4) each(prefix##5) each(prefix##6) each(prefix##7)
#define SIXTY_FOUR(each, prefix) \
    EIGHT(each, prefix##0) EIGHT(each, prefix##1) EIGHT(each, prefix##2) EIGHT(each, prefix##3) \
    EIGHT(each, prefix##4) EIGHT(each, prefix##5) EIGHT(each, prefix##6) EIGHT(each, prefix##7)
#define EVERY_SLOT(each) \
    SIXTY_FOUR(each, 00) SIXTY_FOUR(each, 01) SIXTY_FOUR(each, 02) \
    SIXTY_FOUR(each, 03) SIXTY_FOUR(each, 04) SIXTY_FOUR(each, 05)
/* clang-format on */

#define DEFINE(octal)                                                                                \
    static int wrapper_##octal(PARAMETERS) {                                                         \
        if (octal < LAUNCH_SLOTS) return launch(ARGUMENTS, slots[octal].real, slots[octal].handle);  \
        return enter(ARGUMENTS, slots[octal].real, slots[octal].handle, slots[octal].is_per_thread); \
    }
EVERY_SLOT(DEFINE)
#define NAME(octal) wrapper_##octal,
static const driver_function wrappers[SLOTS] = {EVERY_SLOT(NAME)};

static driver_function wrap(driver_function real, const struct entry *entry, bool is_per_thread) {
    handler *handle = entry->handle;
    for (int slot = is_launch(handle) ? 0 : LAUNCH_SLOTS; slot < SLOTS; slot++) {
        driver_function found = NULL;
        if (atomic_compare_exchange_strong(&slots[slot].real, &found, real)) found = real;
        if (found != real) continue;
        /* A driver may answer several names with one "not supported" function. */
        handler *current = NULL;
        if (!atomic_compare_exchange_strong(&slots[slot].handle, &current, handle) && current != handle)
            continue;
        slot_names[slot] = entry->base;
        slots[slot].is_per_thread = is_per_thread;
        return wrappers[slot];
    }
    return passthrough_wrap(real, entry->base);
}

static int on_get_proc_address(struct call *call) {
    int result = invoke(call);
    const char *base = (const char *)call->arg[0];
    driver_function *out = (driver_function *)call->arg[1];
    if (result != CUDA_SUCCESS || !base || !out || !*out) return result;
    const struct entry *entry = NULL;
    for (int index = 0; index < ENTRY_COUNT; index++)
        if (entries[index].since <= (int)call->arg[2] && strcmp(entries[index].base, base) == 0)
            entry = &entries[index];
    *out = entry ? wrap(*out, entry, call->arg[3] & PER_THREAD_STREAM) : passthrough_wrap(*out, base);
    return result;
}
