/* Lets Ctrl-C and SIGTERM end a wait.
 *
 * A handler that only sets a flag, as Python's does, has no effect until the waiting call returns. So
 * while a thread waits, our handler wraps the program's. Other signals never end a wait. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>

#include "ipc/ipc.h"

static struct watched {
    int number;
    struct sigaction theirs;
    bool installed;
    bool retired; /* the program replaced ours and may chain to it: wrapping again would loop */
} watched[] = {{.number = SIGINT}, {.number = SIGTERM}};
#define WATCHED (sizeof watched / sizeof *watched)

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int watchers;
static atomic_u64 arrived_ns;

static void on_signal(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    const struct sigaction *theirs = &watched[number == SIGINT ? 0 : 1].theirs;
    if (theirs->sa_flags & SA_SIGINFO) theirs->sa_sigaction(number, info, context);
    else theirs->sa_handler(number);
    arrived_ns = now_ns();
    if (process_is_attached()) process_wake();
    errno = saved_errno;
}

static void install(struct watched *signal) {
    struct sigaction current;
    if (signal->retired || sigaction(signal->number, NULL, &current) != 0) return;
    if (current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN || current.sa_sigaction == on_signal)
        return;
    signal->theirs = current;
    current.sa_sigaction = on_signal;
    current.sa_flags |= SA_SIGINFO;
    signal->installed = sigaction(signal->number, &current, NULL) == 0;
}

static void remove_ours(struct watched *signal) {
    struct sigaction current;
    if (!signal->installed || sigaction(signal->number, NULL, &current) != 0) return;
    signal->installed = false;
    if (current.sa_sigaction == on_signal) sigaction(signal->number, &signal->theirs, NULL);
    else signal->retired = true;
}

void interrupt_watch(void) {
    pthread_mutex_lock(&mutex);
    if (watchers++ == 0)
        for (size_t index = 0; index < WATCHED; index++) install(&watched[index]);
    pthread_mutex_unlock(&mutex);
}

void interrupt_unwatch(void) {
    pthread_mutex_lock(&mutex);
    if (--watchers == 0)
        for (size_t index = 0; index < WATCHED; index++) remove_ours(&watched[index]);
    pthread_mutex_unlock(&mutex);
}

/* Returns whether a wait that began at `ns` is to end. A pool retries after a failure, so a signal also
 * ends the waits that begin within a second after it. */
bool interrupt_since(uint64_t ns) {
    uint64_t arrived = arrived_ns;
    return arrived && arrived + SECOND > ns;
}
