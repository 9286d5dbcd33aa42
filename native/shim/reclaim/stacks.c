/* Decides whether a failing thread that holds the GIL may lend it to the helper.
 *
 * That thread may hold locks too. If it lent the GIL to the helper, and a third thread took it and then
 * wanted one of those locks, all three would wait for ever. So it lends only while the other threads are
 * libraries' own (a progress bar's, a notebook's). No bytecode may run here, since that can pass the GIL on.
 */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "reclaim/python_api.h"
#include "reclaim/reclaim.h"

#define MOST_FRAMES 1000

bool stacks_is_users(const char *path) {
    return !strstr(path, "/lib/python3") && !strstr(path, "/lib64/python3") && !strstr(path, "-packages/") &&
           !strstr(path, "<frozen");
}

static void describe(void *frame, const char *path, char line[WHERE_SIZE]) {
    const char *slash = strrchr(path, '/');
    void *number = python_attribute(frame, "f_lineno");
    unsigned cell = python_cell_number(path), row = number ? (unsigned)py.PyLong_AsUnsignedLong(number) : 0;
    if (number && cell) snprintf(line, WHERE_SIZE, "cell %u, line %u", cell, row);
    else if (number) snprintf(line, WHERE_SIZE, "%.100s:%u", slash ? slash + 1 : path, row);
    py.Py_DecRef(number);
}

/* Returns whether the user's code is on this stack, or soon may be. `line`, if given, gets its innermost
 * line. */
static bool serves_user(void *frame, char line[WHERE_SIZE]) {
    bool serves = false;
    py.Py_IncRef(frame);
    for (int depth = 0; frame && !serves && depth < MOST_FRAMES; depth++) {
        void *code = python_attribute(frame, "f_code"), *file = python_attribute(code, "co_filename");
        const char *path = file ? py.PyUnicode_AsUTF8(file) : NULL;
        serves = path && (stacks_is_users(path) || strstr(path, "/concurrent/futures/thread.py"));
        if (serves && line && stacks_is_users(path)) describe(frame, path, line);
        py.PyErr_Clear();
        void *outer = python_attribute(frame, "f_back");
        py.Py_DecRef(file);
        py.Py_DecRef(code);
        py.Py_DecRef(frame);
        frame = outer;
    }
    py.Py_DecRef(frame);
    return serves;
}

bool stacks_others_are_harmless(char own_line[WHERE_SIZE]) {
    void *type, *error, *traceback, *key, *frame;
    py.PyErr_Fetch(&type, &error, &traceback);
    void *function = py.PySys_GetObject("_current_frames");
    void *frames = function ? py.PyObject_CallFunction(function, NULL) : NULL;
    bool harmless = frames != NULL;
    for (ssize_t position = 0; frames && py.PyDict_Next(frames, &position, &key, &frame);) {
        uint64_t thread = py.PyLong_AsUnsignedLong(key);
        if (thread == (uint64_t)pthread_self()) serves_user(frame, own_line);
        else if (thread != helper_thread() && serves_user(frame, NULL)) harmless = false;
    }
    py.Py_DecRef(frames);
    py.PyErr_Restore(type, error, traceback);
    return harmless;
}
