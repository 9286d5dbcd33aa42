#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct ledger {
    // Growth is optimistic: note this number, check for room, write the growth down, then advance the number.
    // If somebody else advanced it first, the check was stale, so the growth is taken back and tried again.
    _Atomic uint64_t generation;
    atomic_int accounts_in_use; // a high-water mark, which keeps scans short
    struct account accounts[MAX_ACCOUNTS];
} *ledger;

// Never closed: closing any descriptor of a file drops all of the process's record locks on it.
static int file = -1;

bool ledger_open(void) {
    if (ledger) return true;
    if (!gpus_load()) return false;
    const char *path = getenv("_ELBOWROOM_SIM_STATE");
    if (!path) {
        fputs("elbowroom: the simulated GPU needs _ELBOWROOM_SIM_STATE to name its state file\n", stderr);
        return false;
    }
    if (file < 0) file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    void *mapped = MAP_FAILED;
    if (file >= 0 && ftruncate(file, sizeof *ledger) == 0)
        mapped = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) {
        fprintf(stderr, "elbowroom: the simulated GPU cannot use %s: %s\n", path, strerror(errno));
        return false;
    }
    ledger = mapped;
    return true;
}

// Each account has two locks, so that it is wiped after it is claimed and before it counts again.
enum lock_role { CLAIMED, ALIVE };

static struct flock lock_of(int index, enum lock_role role) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = 2 * index + role, .l_len = 1};
}

static bool take_lock(int index, enum lock_role role) {
    struct flock lock = lock_of(index, role);
    return fcntl(file, F_SETLK, &lock) == 0;
}

bool ledger_is_alive(const struct account *account) {
    // Unlike F_GETLK, this also sees the asking process's own lock.
    struct flock lock = lock_of(account - ledger->accounts, ALIVE);
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

struct account *ledger_join(void) {
    for (int index = 0; index < MAX_ACCOUNTS; index++) {
        if (!take_lock(index, CLAIMED)) continue;
        struct account *account = &ledger->accounts[index];
        memset(account, 0, sizeof *account);
        account->pid = getpid();
        account->graphics = setting_is("_ELBOWROOM_SIM_GRAPHICS", "1");
        int in_use = ledger->accounts_in_use;
        while (in_use <= index &&
               !atomic_compare_exchange_weak(&ledger->accounts_in_use, &in_use, index + 1)) {}
        if (take_lock(index, ALIVE)) return account;
    }
    return NULL;
}

struct account *ledger_next(const struct account *previous) {
    int in_use = ledger->accounts_in_use;
    for (int index = previous ? previous - ledger->accounts + 1 : 0; index < in_use && index < MAX_ACCOUNTS;
         index++)
        if (ledger_is_alive(&ledger->accounts[index])) return &ledger->accounts[index];
    return NULL;
}

uint64_t ledger_resident_bytes(const struct account *account, int gpu) {
    return account->state == PROCESS_CHECKPOINTED ? 0 : account->bytes[gpu];
}

static uint64_t held_by_others(const struct account *except, int gpu) {
    uint64_t bytes = 0;
    for (struct account *other = NULL; (other = ledger_next(other));)
        if (other != except) bytes += ledger_resident_bytes(other, gpu);
    return bytes;
}

uint64_t ledger_free_bytes(int gpu) {
    uint64_t held = held_by_others(NULL, gpu);
    return held < gpus[gpu].total_bytes ? gpus[gpu].total_bytes - held : 0;
}

static enum grant may_hold(const struct account *account, int gpu, uint64_t bytes) {
    uint64_t others = held_by_others(account, gpu);
    if (others && gpus[gpu].compute_mode == MODE_EXCLUSIVE_PROCESS) return GPU_TAKEN;
    return others + bytes <= gpus[gpu].total_bytes ? GRANTED : NO_ROOM;
}

static bool commit(uint64_t generation) {
    return atomic_compare_exchange_strong(&ledger->generation, &generation, generation + 1);
}

enum grant ledger_charge(struct account *account, int gpu, uint64_t bytes) {
    if (bytes > gpus[gpu].total_bytes) return NO_ROOM;
    for (;;) { // goes round only when another process has made progress
        uint64_t generation = ledger->generation;
        enum grant grant = may_hold(account, gpu, account->bytes[gpu] + bytes);
        if (grant != GRANTED) return grant;
        account->bytes[gpu] += bytes;
        if (commit(generation)) return GRANTED;
        account->bytes[gpu] -= bytes;
    }
}

void ledger_refund(struct account *account, int gpu, uint64_t bytes) { account->bytes[gpu] -= bytes; }

enum grant ledger_restore(struct account *account) {
    for (;;) {
        uint64_t generation = ledger->generation;
        for (int gpu = 0; gpu < gpu_count; gpu++) {
            enum grant grant = account->bytes[gpu] ? may_hold(account, gpu, account->bytes[gpu]) : GRANTED;
            if (grant != GRANTED) return grant;
        }
        account->state = PROCESS_LOCKED;
        if (commit(generation)) return GRANTED;
        account->state = PROCESS_CHECKPOINTED;
    }
}
