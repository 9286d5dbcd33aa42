/* Clocks, threads and stderr, in forms that are safe inside someone else's program. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden"))) /* on an extern variable, it saves an indirection */
#define MS 1000000ull
#define SECOND (1000 * MS)

uint64_t now_ns(void);
uint64_t start_thread(void *(*run)(void *)); /* returns its id, or 0 */
void write_stderr(const char *text);
