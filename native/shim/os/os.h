/* Clocks, threads, sockets and stderr, in forms that are safe inside someone else's program. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#define EXPORT __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden"))) /* on an extern variable, it saves an indirection */
#define MS 1000000ull
#define SECOND (1000 * MS)
#define MIB (UINT64_C(1) << 20)
#define GIB (1024 * MIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Returns the expression's value from the function, unless that is 0. */
#define TRY(expression)            \
    do {                           \
        int error_ = (expression); \
        if (error_) return error_; \
    } while (0)

/* Holds a mutex until the enclosing block is left. */
#define LOCK(mutex) LOCK_AS(mutex, __COUNTER__)
#define LOCK_AS(mutex, number) LOCK_NAMED(mutex, number)
#define LOCK_NAMED(mutex, number) \
    __attribute__((cleanup(unlock_mutex), unused)) pthread_mutex_t *locked_##number = lock_mutex(mutex)
static inline pthread_mutex_t *lock_mutex(pthread_mutex_t *mutex) { return pthread_mutex_lock(mutex), mutex; }
static inline void unlock_mutex(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

uint64_t now_ns(void);
uint64_t start_thread(void *(*run)(void *)); /* returns its id, or 0 */
void write_stderr(const char *text);
uint64_t count_library_loads(void);
void exit_status_record(int status); /* exit_status.c */

#define GOLDEN_RATIO 0x9e3779b97f4a7c15ull /* a product with it has well-mixed high bits */
#define HASH_SEED 0xcbf29ce484222325ull
uint64_t hash_text(uint64_t hash, const char *text); /* FNV-1a, continued from `hash` */

/* A message is a number with a file descriptor attached. `to` is NULL on a connected socket. */
bool send_descriptor(int socket, const struct sockaddr_un *to, int descriptor, uint64_t number, int flags);
int receive_descriptor(int socket, uint64_t *number); /* returns -1 if none came */
