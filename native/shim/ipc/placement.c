/* Has the governor make a job of a script's program, and choose its GPUs, before the driver reads
 * CUDA_VISIBLE_DEVICES. The other side is _governor/queue/programs.py.
 *
 * The question and the answer pass through a socket of their own, so a governor's death shows as its end,
 * and the next governor is asked again. */
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ipc/ipc.h"
#include "record/record.h"

#define UNGOVERNED_WAIT (30 * SECOND) /* the script's supervisor starts a governor well within this */
#define RETRY_US 100000
#define REFUSED 125

/* The program may have set these since it was started, which /proc does not show. */
static const char *const variables[] = {"_ELBOWROOM_GPUS", "_ELBOWROOM_GPU", "CUDA_VISIBLE_DEVICES",
                                        "CUDA_DEVICE_ORDER"};

/* Returns the socket on which the answer will come, or -1 if there is no governor. */
static int ask(bool is_initialised) {
    char text[COUNT(variables) * 2048];
    int length = snprintf(text, sizeof text, "%llu", (unsigned long long)process_job()) + 1;
    for (size_t index = is_initialised; index < COUNT(variables); index++) {
        const char *value = getenv(variables[index]);
        if (value) length += sprintf(text + length, "%s=%.1900s", variables[index], value) + 1;
    }
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return -1;
    bool is_sent = send(ends[0], text, (size_t)length, MSG_NOSIGNAL) > 0 && process_send(ends[1]);
    close(ends[1]);
    if (!is_sent) close(ends[0]);
    return is_sent ? ends[0] : -1;
}

/* The answer has the job, its flight folder, its GPUs and a message, each ended by a NUL. */
static void obey(const char *job) {
    const char *folder = strchr(job, 0) + 1, *gpus = strchr(folder, 0) + 1, *message = strchr(gpus, 0) + 1;
    if (*message) write_stderr(message);
    if (!*job) _exit(REFUSED); /* after a failed cuInit, many programs would go on with the CPU */
    uint64_t number = 0;
    for (; *job; job++) number = number * 10 + (uint64_t)(*job - '0');
    process_set_job(number);
    flight_set_folder(folder);
    if (*gpus) setenv("CUDA_VISIBLE_DEVICES", gpus, 1);
}

static void await_answer(bool is_initialised) {
    static char answer[3 * PATH_MAX];
    uint64_t began_ns = now_ns(), governed_ns = began_ns;
    int line = -1;
    while (!interrupt_since(began_ns) && now_ns() < governed_ns + UNGOVERNED_WAIT) {
        if (line < 0 && (line = ask(is_initialised)) < 0) {
            usleep(RETRY_US);
            continue;
        }
        int ready = poll(&(struct pollfd){.fd = line, .events = POLLIN}, 1, RETRY_US / 1000);
        governed_ns = now_ns();
        if (ready <= 0) continue;
        if (recv(line, answer, sizeof answer - 4, 0) > 0) {
            obey(answer);
            break;
        }
        close(line);
        line = -1;
        usleep(RETRY_US);
    }
    if (line >= 0) close(line);
}

/* Without an answer, the process stays a part of the script's own job, on the GPU that it sees.
 * `is_initialised` says that the driver has read the variable already, so that it cannot be changed. */
void placement_await(bool is_initialised) {
    static _Atomic pid_t asking;
    static atomic_bool is_done;
    if (is_done || !process_job() || !getenv("_ELBOWROOM_GPUS")) return;
    if (atomic_exchange(&asking, getpid()) != getpid()) {
        interrupt_watch();
        await_answer(is_initialised);
        interrupt_unwatch();
        is_done = true;
    }
    while (!is_done) usleep(1000);
}
