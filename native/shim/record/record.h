/* Recording rescues, failures and crashes: on stderr, and in the job's flight record. */
#pragma once
#include "reclaim/reclaim.h"

/* report.c: tells the user, once for each call site. */
struct size {
    char text[32];
};
struct size format_size(uint64_t bytes);
void report(const struct rescue *rescue, const struct need *need, bool rescued);

/* flight.c: notes in the flight record. A note begins with a line of numbers. */
void flight_set_folder(const char *path);
bool flight_is_recorded(void);
const char *flight_folder(void);
void flight_watch_exit(void);
int flight_begin_note(const char *kind, const uint64_t figures[], int count); /* safe in a signal handler */
void flight_ran_out(const struct call *call, const struct need *need, const struct rescue *rescue);
void flight_allocated(void); /* after a refusal, it shows that the process has gone on */
void flight_failed(driver_function real, int code);

/* usage.c: the note of what fills the memory of some GPUs, with the reply to OP_MEASURE for each. */
void usage_note(const char *kind, int first_gpu, int count, const struct helper_reply replies[]);

/* crash.c: the note of a fatal signal. */
void crash_watch(void);
void crash_install_alternate_stack(void);
