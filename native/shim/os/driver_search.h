/* Finds the driver on a search path, for the shim and for the preloaded library. */
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#define DRIVER "libcuda.so.1"

bool join(char path[PATH_MAX], const char *folder, size_t length, const char *name);
bool find_driver(const char *search, char driver[PATH_MAX]);
