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
    atomic_int shares_in_use; // likewise
    struct share_entry {
        _Atomic uint64_t serial, bytes;
        atomic_int gpu;
        atomic_bool imported; // ever; only then are its locks worth a look
    } shares[MAX_SHARES];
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

static off_t account_lock(int index, enum lock_role role) { return 2 * index + role; }
static off_t share_lock(int index, enum share_role role) { return 2 * (MAX_ACCOUNTS + index) + role; }

static bool set_locks(off_t first, int count, short type) {
    return fcntl(file, F_SETLK, &(struct flock){.l_type = type, .l_start = first, .l_len = count}) == 0;
}

static bool take_lock(int index, enum lock_role role) {
    return set_locks(account_lock(index, role), 1, F_WRLCK);
}

static bool any_is_locked(off_t first, int count) {
    // Unlike F_GETLK, this also sees the asking process's own locks.
    struct flock lock = {.l_type = F_WRLCK, .l_start = first, .l_len = count};
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static void raise_mark(atomic_int *in_use, int index) {
    int seen = *in_use;
    while (seen <= index && !atomic_compare_exchange_weak(in_use, &seen, index + 1)) {}
}

struct account *ledger_join(void) {
    for (int index = 0; index < MAX_ACCOUNTS; index++) {
        if (!take_lock(index, CLAIMED)) continue;
        struct account *account = &ledger->accounts[index];
        memset(account, 0, sizeof *account);
        account->pid = getpid();
        account->graphics = setting_is("_ELBOWROOM_SIM_GRAPHICS", "1");
        raise_mark(&ledger->accounts_in_use, index);
        if (take_lock(index, ALIVE)) return account;
    }
    return NULL;
}

struct account *ledger_next(const struct account *previous) {
    int in_use = ledger->accounts_in_use;
    for (int index = previous ? previous - ledger->accounts + 1 : 0; index < in_use && index < MAX_ACCOUNTS;
         index++)
        if (any_is_locked(account_lock(index, ALIVE), 1)) return &ledger->accounts[index];
    return NULL;
}

static uint64_t held_by_importers_alone(int gpu) {
    uint64_t bytes = 0;
    for (int index = 0; index < ledger->shares_in_use && index < MAX_SHARES; index++) {
        const struct share_entry *entry = &ledger->shares[index];
        if (entry->imported && entry->gpu == gpu && any_is_locked(share_lock(index, IMPORTER), 1) &&
            !any_is_locked(share_lock(index, CREATOR), 1))
            bytes += entry->bytes;
    }
    return bytes;
}

static uint64_t held_by_others(const struct account *except, int gpu) {
    uint64_t bytes = 0;
    for (struct account *other = NULL; (other = ledger_next(other));)
        if (other != except) bytes += other->bytes[gpu];
    return bytes;
}

uint64_t ledger_free_bytes(int gpu) {
    uint64_t held = held_by_others(NULL, gpu) + held_by_importers_alone(gpu);
    return held < gpus[gpu].total_bytes ? gpus[gpu].total_bytes - held : 0;
}

// Under WSL, what does not fit spills to the host.
static uint64_t most_bytes(int gpu) { return gpus[gpu].total_bytes * (MACHINE_IS("wsl") ? 3 : 1); }

static enum grant may_hold(const struct account *account, int gpu, uint64_t bytes) {
    uint64_t others = held_by_others(account, gpu);
    if (others && gpus[gpu].compute_mode == MODE_EXCLUSIVE_PROCESS) return GPU_TAKEN;
    return others + held_by_importers_alone(gpu) + bytes <= most_bytes(gpu) ? GRANTED : NO_ROOM;
}

static bool commit(uint64_t generation) {
    return atomic_compare_exchange_strong(&ledger->generation, &generation, generation + 1);
}

enum grant ledger_charge(struct account *account, int gpu, uint64_t bytes) {
    if (bytes > most_bytes(gpu)) return NO_ROOM;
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

bool ledger_create_share(struct share *share, int gpu, uint64_t bytes) {
    for (int index = 0; index < MAX_SHARES; index++) {
        off_t both = share_lock(index, CREATOR);
        if (any_is_locked(both, 2) || !set_locks(both, 2, F_WRLCK)) continue;
        struct share_entry *entry = &ledger->shares[index];
        entry->imported = false;
        entry->gpu = gpu;
        entry->bytes = bytes;
        *share = (struct share){index, ++entry->serial};
        raise_mark(&ledger->shares_in_use, index);
        set_locks(share_lock(index, IMPORTER), 1, F_UNLCK);
        return true;
    }
    return false;
}

static unsigned imports[MAX_SHARES]; // by this process, whose one lock stands for them all

bool ledger_import_share(struct share share) {
    if (share.index < 0 || share.index >= MAX_SHARES) return false;
    if (!set_locks(share_lock(share.index, IMPORTER), 1, F_RDLCK)) return false;
    imports[share.index]++;
    if (ledger->shares[share.index].serial != share.serial) {
        ledger_leave_share(share, IMPORTER);
        return false;
    }
    ledger->shares[share.index].imported = true;
    return true;
}

void ledger_leave_share(struct share share, enum share_role role) {
    if (role == CREATOR || --imports[share.index] == 0) set_locks(share_lock(share.index, role), 1, F_UNLCK);
}
