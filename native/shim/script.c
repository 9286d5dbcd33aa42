/* The preloaded library's part in a script: it shows a program as many GPUs as it will use.
 *
 * _ELBOWROOM_GPUS lists the script's GPUs. A CUDA_VISIBLE_DEVICES that is the start of that list is a
 * placeholder, which ipc/placement.c replaces. Its length has to be right before the program starts,
 * since Python keeps a copy of the environment, from which PyTorch counts the GPUs. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/ranks.h"

/* Options that give a GPU's number, and those that give how many there are. Each is between spaces. */
#define NUMBER_OPTIONS " gpu gpu-id gpuid card cuda device device-id local-rank "
#define COUNT_OPTIONS " gpus num-gpus ngpus nproc-per-node tensor-parallel-size "

/* Returns the value of one or two digits, or -1. */
static int small_number(const char *text) {
    size_t digits = text ? strspn(text, "0123456789") : 0;
    if (!digits || digits > 2 || text[digits]) return -1;
    return digits == 1 ? text[0] - '0' : (text[0] - '0') * 10 + text[1] - '0';
}

/* Returns the value in `--name value` or `--name=value`, if the name is one of those, and otherwise NULL. */
static const char *option_value(char **word, const char *names) {
    char name[32];
    size_t length = strcspn(*word, "=");
    if (strncmp(*word, "--", 2) || length >= sizeof name) return NULL;
    snprintf(name, sizeof name, " %.*s ", (int)length - 2, *word + 2);
    for (char *at = name; (at = strchr(at, '_'));) *at = '-';
    return !strstr(names, name) ? NULL : (*word)[length] ? *word + length + 1 : word[1];
}

static void widen_placeholder(const char *all, int count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *end = all;
    size_t length = visible ? strlen(visible) : 0;
    if (!length || strncmp(visible, all, length) || all[length] != ',') return;
    while (count-- > 0 && *end) end += 1 + strcspn(end + 1, ",");
    char wider[PATH_MAX];
    snprintf(wider, sizeof wider, "%.*s", (int)(end - all), all);
    if (strlen(wider) > length) setenv("CUDA_VISIBLE_DEVICES", wider, 1);
}

__attribute__((constructor)) static void prepare(int argc, char **argv) {
    const char *all = getenv("_ELBOWROOM_GPUS");
    if (!all) return;
    int count = small_number(ranks_on_this_node()), highest = -1;
    /* glibc gives a constructor the program's arguments. */
    for (int index = 1; index < argc; index++) {
        const char *device = strstr(argv[index], "cuda:");
        const char *named = device ? device + strlen("cuda:") : option_value(argv + index, NUMBER_OPTIONS);
        int counted = small_number(option_value(argv + index, COUNT_OPTIONS));
        if (counted > count) count = counted;
        if (small_number(named) <= highest) continue;
        highest = small_number(named);
        setenv("_ELBOWROOM_GPU", named, 1);
    }
    widen_placeholder(all, count > highest ? count : highest + 1);
}
