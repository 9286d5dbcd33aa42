// Who holds how much of each GPU: a file that every simulated process maps.
//
// A process owns one account, and proves that it is alive by a POSIX record lock on the file. The kernel
// drops that lock on exit, kill and exec, and does not hand it to a forked child; so an account stops
// counting when its owner goes, nobody has to clean up, and a reused pid means nothing.
//
// Nothing here waits for another process, so one that is killed or stopped midway stalls no one.
// A file of zeros is an empty ledger, so it does not matter who creates it.
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "gpus.h"

enum { MAX_ACCOUNTS = 1024 };
enum process_state { PROCESS_RUNNING, PROCESS_LOCKED, PROCESS_CHECKPOINTED };

struct account {
    _Atomic pid_t pid;
    atomic_int state;
    atomic_bool in_call;
    atomic_bool graphics;
    atomic_bool restore_failed; // a restore has failed
    atomic_int immovable;       // how many of its allocations rule out a checkpoint
    _Atomic uint64_t bytes[MAX_GPUS];
};

// Loads the GPUs and maps the file. False, with the reason on stderr, when either fails.
bool ledger_open(void);

// Takes an account for this process; NULL when there is none left.
struct account *ledger_join(void);

// The next account of a live process; start from NULL.
struct account *ledger_next(const struct account *previous);
bool ledger_is_alive(const struct account *account);

// What an account has on a GPU now: nothing while it is checkpointed.
uint64_t ledger_resident_bytes(const struct account *account, int gpu);
uint64_t ledger_free_bytes(int gpu);

enum grant { GRANTED, NO_ROOM, GPU_TAKEN };
enum grant ledger_charge(struct account *account, int gpu, uint64_t bytes);
void ledger_refund(struct account *account, int gpu, uint64_t bytes);

// Puts all of a checkpointed account back on its GPUs and leaves it locked, or changes nothing.
enum grant ledger_restore(struct account *account);
