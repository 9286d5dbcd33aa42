#include "os/driver_search.h"

#include <elf.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool join(char path[PATH_MAX], const char *folder, size_t length, const char *name) {
    return snprintf(path, PATH_MAX, "%.*s/%s", (int)length, folder, name) < PATH_MAX;
}

static bool is_64_bit(const char *path) {
    unsigned char start[EI_NIDENT];
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    bool is_read = read(file, start, sizeof start) == sizeof start;
    close(file);
    return is_read && !memcmp(start, ELFMAG, SELFMAG) && start[EI_CLASS] == ELFCLASS64;
}

/* Finds the driver that the search path would lead to without the folders of shims. */
bool find_driver(const char *search, char driver[PATH_MAX]) {
    char path[PATH_MAX];
    for (size_t length; *search; search += length + (search[length] == ':')) {
        length = strcspn(search, ":");
        if (!length || !join(path, search, length, DRIVER) || !is_64_bit(path) || !realpath(path, driver))
            continue;
        if (!strstr(driver, "/libelbowroom-shim.so")) return true;
    }
    return false;
}
