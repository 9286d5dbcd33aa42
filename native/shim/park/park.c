/* The thread that moves the process to host RAM and back, through the driver's checkpoint calls.
 *
 * A process moves itself, so a governor that dies halfway leaves nothing half done. It is not the helper's
 * thread, which can be stuck behind the very call that is waiting for memory. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "intercept/intercept.h"
#include "ipc/ipc.h"
#include "park/park.h"

#define HEARTBEAT (500 * MS)
#define NOTIFY_AFTER (1500 * MS)
#define ORPHANED_AFTER (5 * SECOND)
#define LOCK_LIMIT_MS 5000 /* for the kernels that are running */
#define DRAIN_US 10000     /* for calls that have just passed the barrier */
#define EXIT_LIMIT (300 * SECOND)

atomic_bool park_is_exiting;
atomic_u64 park_restore_wanted_ns;
static atomic_u64 blockers;

typedef int checkpoint_call(int pid, void *options);
static checkpoint_call *lock, *checkpoint, *restore, *unlock;

__attribute__((constructor)) static void find_calls(void) {
    lock = driver_symbol("cuCheckpointProcessLock");
    checkpoint = driver_symbol("cuCheckpointProcessCheckpoint");
    restore = driver_symbol("cuCheckpointProcessRestore");
    unlock = driver_symbol("cuCheckpointProcessUnlock");
    dlerror();
    if (!(lock && checkpoint && restore && unlock)) blockers |= BLOCKER_UNSUPPORTED;
    if (getenv("CUDA_INJECTION64_PATH") || getenv("NV_SANITIZER_INJECTION_PORT_BASE") ||
        getenv("NV_NSIGHT_INJECTION_PORT_BASE"))
        blockers |= BLOCKER_TOOL;
}

void park_rule_out(enum park_blocker blocker) {
    blockers |= blocker;
    if (process_is_attached()) shared_page->park_blockers |= blocker;
}

static int checkpoint_step(checkpoint_call *call, uint64_t first_option) {
    uint64_t options[8] = {first_option};
    return call(getpid(), options);
}

static bool is_moving(void) {
    return shared_page->residency == RESIDENCY_PARKING || shared_page->residency == RESIDENCY_RESTORING;
}

/* Delays exit until a move has ended, since the driver must not be torn down in the middle of one. */
static void on_exit_begun(void) {
    if (!process_is_attached()) return;
    park_is_exiting = true;
    for (uint64_t deadline = now_ns() + EXIT_LIMIT; is_moving() && now_ns() < deadline;) usleep(1000);
}

static void set_residency(enum residency residency) {
    barrier_is_closed = residency != RESIDENCY_RESIDENT;
    shared_page->residency = residency;
    process_wake();
}

static enum residency fail_restore(int error) {
    char text[320];
    snprintf(
        text, sizeof text,
        "elbowroom: pid %d could not be brought back to the GPU (%s, error %d). The driver allows no second"
        " try, so its GPU data is lost and its CUDA calls now fail. Run it again.\n",
        (int)getpid(),
        error == CUDA_ERROR_OUT_OF_MEMORY ? "another process took its room just then" : "the driver refused",
        error);
    write_stderr(text);
    return RESIDENCY_RESTORE_FAILED;
}

static enum residency park_now(void) {
    atexit(on_exit_begun); /* anew, so that it runs before the handlers of libraries loaded since */
    usleep(DRAIN_US);
    if (park_is_exiting || shared_page->park_blockers) return RESIDENCY_RESIDENT;
    int result = checkpoint_step(lock, LOCK_LIMIT_MS);
    if (result == CUDA_SUCCESS) {
        /* A call that the lock waited for may have ruled out parking. */
        if (!shared_page->park_blockers && (result = checkpoint_step(checkpoint, 0)) == CUDA_SUCCESS)
            return RESIDENCY_PARKED;
        int error = checkpoint_step(unlock, 0);
        if (error) return fail_restore(error);
    }
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) park_rule_out(BLOCKER_REFUSED);
    return RESIDENCY_RESIDENT;
}

static enum residency restore_now(void) {
    if (park_is_exiting) return RESIDENCY_PARKED;
    int error = checkpoint_step(restore, 0);
    if (!error) error = checkpoint_step(unlock, 0);
    return error ? fail_restore(error) : RESIDENCY_RESIDENT;
}

/* Announces a move, and makes it unless its order has lapsed. The time is checked after the announcement,
 * so that the governor never takes a move that has begun for a lapsed one. */
static void move(enum residency through, enum residency (*how)(void), uint64_t until_ns) {
    enum residency from = shared_page->residency;
    set_residency(through);
    set_residency(now_ns() > until_ns ? from : how());
}

static void carry_out(uint64_t order) {
    uint64_t until_ns = shared_page->order_until_ns;
    if (order & 1 && shared_page->residency == RESIDENCY_RESIDENT)
        move(RESIDENCY_PARKING, park_now, until_ns);
    if (!(order & 1) && shared_page->residency == RESIDENCY_PARKED)
        move(RESIDENCY_RESTORING, restore_now, until_ns);
    shared_page->order_done = order;
    process_notify_governor();
}

static bool is_orphaned(void) {
    return shared_page->residency == RESIDENCY_PARKED &&
           now_ns() > shared_page->heartbeat_ns + ORPHANED_AFTER;
}

/* Restores the process without a governor. The file lock keeps two orphans from counting on the same
 * memory. */
static void restore_orphan(void) {
    char path[160];
    snprintf(path, sizeof path, "%s.returning", process_notify_socket());
    int turn = open(path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if ((turn < 0 || flock(turn, LOCK_EX | LOCK_NB) == 0) && orphan_has_room() && is_orphaned())
        move(RESIDENCY_RESTORING, restore_now, UINT64_MAX);
    if (turn < 0) return;
    flock(turn, LOCK_UN); /* a child forked meanwhile has the descriptor too */
    close(turn);
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "elbowroom-park");
    for (;;) {
        uint32_t futex = shared_page->futex;
        uint64_t order = shared_page->order;
        if (order != shared_page->order_done) carry_out(order);
        else if (is_orphaned() && now_ns() < park_restore_wanted_ns + SECOND) restore_orphan();
        process_sleep(futex, HEARTBEAT);
        if (now_ns() > shared_page->heartbeat_ns + NOTIFY_AFTER) process_notify_governor();
    }
    return unused;
}

void park_start(void) {
    atexit(on_exit_begun);
    if (!start_thread(run)) blockers |= BLOCKER_REFUSED;
    shared_page->park_blockers |= blockers;
}
