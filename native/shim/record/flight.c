/* Writes this process's failed calls to its job's flight record, as notes that _flight/notes.py reads.
 *
 * They go straight to files, since the process may die before any governor looks. A process has one file
 * of each kind, named by its pid modulo NOTE_SLOTS, which bounds the record however many there are. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "record/record.h"

#define MOST_CODES 1000

static char folder[PATH_MAX - 32];
static atomic_bool has_failed, has_sticky_error, codes_seen[MOST_CODES];
/* This process's while its latest allocation is one that was refused. A forked child has another pid. */
static atomic_int refused_pid;

void flight_set_folder(const char *path) {
    if (path && strlen(path) < sizeof folder) strcpy(folder, path);
}

bool flight_is_recorded(void) { return folder[0] || (starter_exists() && shared_page); }

/* Returns the record's folder, or "". A standalone process is told it by its governor, so this waits for
 * one that is starting. It is safe in a signal handler. */
const char *flight_folder(void) {
    if (folder[0] || !shared_page) return folder;
    while (process_is_attached() && !shared_page->heartbeat_ns && starter_is_starting())
        nanosleep(&(struct timespec){0, 5 * MS}, NULL);
    return shared_page->flight_folder;
}

static void report_exit(int status, void *unused) {
    (void)unused;
    if (process_is_attached()) shared_page->exit_status = 1 + (uint8_t)status;
}

/* Has a standalone process report its exit status, which no supervisor is there to collect. */
void flight_watch_exit(void) {
    if (starter_exists()) shared_page->watches_exit = on_exit(report_exit, NULL) == 0;
}

static char *put_number(char *at, uint64_t number) {
    if (number >= 10) at = put_number(at, number / 10);
    *at++ = (char)('0' + number % 10);
    return at;
}

int flight_begin_note(const char *kind, const uint64_t figures[], int count) {
    char path[PATH_MAX], head[160];
    uint64_t pid = (uint64_t)getpid();
    const char *record = flight_folder();
    if (!record[0]) return -1;
    char *at = stpcpy(stpcpy(stpcpy(stpcpy(path, record), "/"), kind), "-");
    strcpy(put_number(at, pid % NOTE_SLOTS), ".v1");
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (file < 0) return -1;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    at = put_number(stpcpy(put_number(head, pid), " "), (uint64_t)now.tv_sec * 1000 + now.tv_nsec / MS);
    for (int index = 0; index < count; index++) at = put_number(stpcpy(at, " "), figures[index]);
    *at++ = '\n';
    if (write(file, head, (size_t)(at - head)) > 0) return file;
    close(file);
    return -1;
}

static bool is_sticky(int code) {
    enum { CALL, CONTEXT, PROCESS };
#define CUDA_ERROR(name, number, breaks, text) \
    if (code == number) return breaks == PROCESS;
#include "abi/cuda_errors.def"
    return false;
}

/* Returns whether it is an error that libraries cause in normal use, as they probe and clean up. */
static bool is_routine(const char *call, int code) {
    if (code == CUDA_ERROR_INVALID_VALUE) return strncmp(call, "cuLaunch", 8) != 0;
    if (code == CUDA_ERROR_NOT_INITIALIZED) return strcmp(call, "cuInit") != 0;
    return code == CUDA_ERROR_DEINITIALIZED || code == CUDA_ERROR_INVALID_CONTEXT ||
           code == CUDA_ERROR_INVALID_HANDLE || code == CUDA_ERROR_NOT_FOUND ||
           code == CUDA_ERROR_NOT_SUPPORTED;
}

static void note(const char *call, int code, const struct need *need, const struct rescue *rescue) {
    const char *kind = is_sticky(code) ? "sticky" : atomic_exchange(&has_failed, true) ? "latest" : "first";
    uint64_t figures[] = {(uint64_t)code, need ? need->bytes : 0,
                          need ? shared_page->gpus[need->gpu].bytes : 0,
                          need ? process_gpu_total(need->gpu) : 0};
    int file = flight_begin_note(kind, figures, 4);
    if (file < 0) return;
    dprintf(file, "%s\n%s\n%s\n%s\n", call, driver_error_name(code), rescue->caller.library, rescue->where);
    close(file);
}

static void note_exit(int status, void *unused) {
    (void)unused;
    if (!status || refused_pid != getpid()) return;
    int file = flight_begin_note("exit", &(uint64_t){(uint8_t)status}, 1);
    if (file >= 0) close(file);
}

void flight_ran_out(const struct call *call, const struct need *need, const struct rescue *rescue) {
    static atomic_bool watches_exit;
    if (!flight_is_recorded() || has_sticky_error) return;
    note(entry_name(call->real), CUDA_ERROR_OUT_OF_MEMORY, need, rescue);
    struct helper_call measure = {.request = {.op = OP_MEASURE, .gpu = need->gpu},
                                  .holds_torch_lock = rescue->holds_torch_lock};
    if (rescue->obstacle == OBSTACLE_NONE) helper_ask(&measure);
    static atomic_bool is_noting; /* threads that fail together would write over each other */
    if (!atomic_exchange(&is_noting, true)) {
        usage_note("memory", need->gpu, 1, &measure.reply);
        is_noting = false;
    }
    refused_pid = getpid();
    if (!atomic_exchange(&watches_exit, true)) on_exit(note_exit, NULL);
}

void flight_allocated(void) {
    if (refused_pid) refused_pid = 0;
}

void flight_failed(driver_function real, int code) {
    if (!flight_is_recorded() || has_sticky_error || code < 0 || code >= MOST_CODES || codes_seen[code])
        return;
    const char *call = entry_name(real);
    if (is_routine(call, code) ||
        atomic_exchange(is_sticky(code) ? &has_sticky_error : &codes_seen[code], true))
        return;
    int saved_errno = errno;
    struct rescue rescue = {.caller = {.library = "CUDA"}};
    /* A forked child has no helper, and may have been copied with the loader's lock held. */
    if (process_is_attached() && (uint64_t)pthread_self() != helper_thread()) {
        /* We do not know which locks this thread holds, so the GIL is never lent. */
        struct helper_call locate = {.request.op = OP_WHERE, .holds_torch_lock = true};
        helper_ask(&locate);
        memcpy(rescue.where, locate.reply.where, WHERE_SIZE);
        rescue.caller = caller_identify();
    }
    note(call, code, NULL, &rescue);
    errno = saved_errno;
}
