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

#include "shim.h"

#define HEARTBEAT (500 * MS)
#define RING_AFTER (1500 * MS)
#define ORPHANED_AFTER (5 * SECOND)
#define LOCK_LIMIT_MS 5000 /* for the kernels that are running */
#define DRAIN_US 10000     /* for calls that have just passed the gate */
#define EXIT_LIMIT (300 * SECOND)

atomic_bool park_is_exiting;
cell park_knocked_ns;
static cell ties;

typedef int checkpoint_call(int pid, void *options);
static checkpoint_call *lock, *checkpoint, *restore, *unlock;

__attribute__((constructor)) static void find_calls(void) {
    lock = driver_symbol("cuCheckpointProcessLock");
    checkpoint = driver_symbol("cuCheckpointProcessCheckpoint");
    restore = driver_symbol("cuCheckpointProcessRestore");
    unlock = driver_symbol("cuCheckpointProcessUnlock");
    dlerror();
    if (!(lock && checkpoint && restore && unlock)) ties |= TIE_UNSUPPORTED;
    if (getenv("CUDA_INJECTION64_PATH") || getenv("NV_SANITIZER_INJECTION_PORT_BASE") ||
        getenv("NV_NSIGHT_INJECTION_PORT_BASE"))
        ties |= TIE_TOOL;
}

void park_rule_out(enum tie tie) {
    ties |= tie;
    if (process_is_attached()) shared_page->ties |= tie;
}

static int make(checkpoint_call *call, uint64_t first_option) {
    uint64_t options[8] = {first_option};
    return call(getpid(), options);
}

static bool is_moving(void) { return shared_page->place == PLACE_LEAVING || shared_page->place == PLACE_RETURNING; }

/* The driver must not be torn down in the middle of a move. */
static void on_exit_begun(void) {
    if (!process_is_attached()) return;
    park_is_exiting = true;
    for (uint64_t deadline = now_ns() + EXIT_LIMIT; is_moving() && now_ns() < deadline;) usleep(1000);
}

static void arrive(enum place place) {
    gate_is_closed = place != PLACE_RESIDENT;
    shared_page->place = place;
    process_wake();
}

static enum place strand(int error) {
    char text[320];
    snprintf(
        text, sizeof text,
        "elbowroom: pid %d could not be brought back to the GPU (%s, error %d). The driver allows no second"
        " try, so its GPU data is lost and its CUDA calls now fail. Run it again.\n",
        (int)getpid(),
        error == CUDA_OUT_OF_MEMORY ? "another process took its room just then" : "the driver refused",
        error);
    report_write(text);
    return PLACE_STRANDED;
}

static enum place leave(void) {
    atexit(on_exit_begun); /* anew, so that it runs before the handlers of libraries loaded since */
    usleep(DRAIN_US);
    if (park_is_exiting || shared_page->ties) return PLACE_RESIDENT;
    int result = make(lock, LOCK_LIMIT_MS);
    if (result == CUDA_SUCCESS) {
        /* A call that the lock waited for may have made a tie. */
        if (!shared_page->ties && (result = make(checkpoint, 0)) == CUDA_SUCCESS) return PLACE_PARKED;
        int error = make(unlock, 0);
        if (error) return strand(error);
    }
    if (result != CUDA_SUCCESS && result != CUDA_NOT_READY) park_rule_out(TIE_REFUSED);
    return PLACE_RESIDENT;
}

static enum place come_back(void) {
    if (park_is_exiting) return PLACE_PARKED;
    int error = make(restore, 0);
    if (!error) error = make(unlock, 0);
    return error ? strand(error) : PLACE_RESIDENT;
}

/* The time is checked after the move has been announced: then the governor never takes it for void wrongly.
 */
static void move(enum place through, enum place (*how)(void), uint64_t until_ns) {
    enum place from = shared_page->place;
    arrive(through);
    arrive(now_ns() > until_ns ? from : how());
}

static void obey(uint64_t order) {
    uint64_t until_ns = shared_page->order_until_ns;
    if (order & 1 && shared_page->place == PLACE_RESIDENT) move(PLACE_LEAVING, leave, until_ns);
    if (!(order & 1) && shared_page->place == PLACE_PARKED) move(PLACE_RETURNING, come_back, until_ns);
    shared_page->order_done = order;
    process_ring_governor();
}

static bool is_orphaned(void) {
    return shared_page->place == PLACE_PARKED && now_ns() > shared_page->heard_ns + ORPHANED_AFTER;
}

/* The lock keeps two orphans from counting on the same room. */
static void come_back_alone(void) {
    char path[160];
    snprintf(path, sizeof path, "%s.returning", process_notify_socket());
    int turn = open(path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if ((turn < 0 || flock(turn, LOCK_EX | LOCK_NB) == 0) && room_is_steadily_free() && is_orphaned())
        move(PLACE_RETURNING, come_back, UINT64_MAX);
    if (turn < 0) return;
    flock(turn, LOCK_UN); /* a child forked meanwhile has the descriptor too */
    close(turn);
}

static void *run(void *unused) {
    prctl(PR_SET_NAME, "elbowroom-park");
    for (;;) {
        uint32_t bell = shared_page->bell;
        uint64_t order = shared_page->order;
        if (order != shared_page->order_done) obey(order);
        else if (is_orphaned() && now_ns() < park_knocked_ns + SECOND) come_back_alone();
        process_sleep(bell, HEARTBEAT);
        if (now_ns() > shared_page->heard_ns + RING_AFTER) process_ring_governor();
    }
    return unused;
}

void park_start(void) {
    atexit(on_exit_begun);
    if (!process_start_thread(run)) ties |= TIE_REFUSED;
    shared_page->ties |= ties;
}
