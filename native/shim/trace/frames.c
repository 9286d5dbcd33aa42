/* Reads the calling thread's Python stack without the GIL.
 *
 * A thread's frames cannot change while it is in a C function, and they keep their code objects alive. So it
 * may read them, as faulthandler does. CPython's functions for that need the GIL, so this goes by the layout
 * of each version. It reads nothing unless that layout has been checked against those functions. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "reclaim/python_api.h"
#include "reclaim/reclaim.h"
#include "trace/trace.h"

#define MOST_FRAMES 500
#define KNOWN_PATHS 1024
#define FRAME_IN_OBJECT 24 /* from 3.11, a frame object only points to the interpreter's frame */
#define TAG_BITS 3ul
#define AT(base, offset) (*(char **)((char *)(base) + (offset)))

/* Offsets: of the innermost frame in the thread's state, or in what is found there; and within a frame. */
static const struct layout {
    int minor, in_thread, in_cframe, previous, code, instruction;
} layouts[] = {
    {8, 24, -1, 24, 32, 104}, {9, 24, -1, 24, 32, 104}, {10, 24, -1, 24, 32, 96}, {11, 56, 8, 48, 32, 56},
    {12, 56, 0, 8, 0, 56},    {13, 72, -1, 8, 0, 56},   {14, 72, -1, 8, 0, 56},
};
static struct layout layout;
static atomic_bool is_checked;
static void *code_type;
static size_t path_offset, name_offset, instructions_offset;
static int (*line_of_frame)(void *), (*line_of_offset)(void *, int);

static char *innermost(void) {
    char *state = py.PyGILState_GetThisThreadState(), *found = state ? AT(state, layout.in_thread) : NULL;
    return found && layout.in_cframe >= 0 ? AT(found, layout.in_cframe) : found;
}

static char *code_of(char *frame) { return (char *)((word)AT(frame, layout.code) & ~TAG_BITS); }

static int line_of(char *frame) {
    if (line_of_frame) return line_of_frame(frame);
    char *code = code_of(frame);
    return line_of_offset(code, (int)(AT(frame, layout.instruction) - code - instructions_offset));
}

static size_t size_of_instances(void *type) { return python_number(type, "__basicsize__"); }

/* Returns where in the code object that attribute is, or 0. */
static size_t offset_of(void *code, const char *name) {
    void *value = python_attribute(code, name);
    py.Py_DecRef(value);
    for (size_t offset = 0; value && offset < instructions_offset; offset += sizeof value)
        if (AT(code, offset) == value) return offset;
    return 0;
}

static char *frame_in(void *object) { return layout.minor >= 11 ? AT(object, FRAME_IN_OBJECT) : object; }

/* Each pointer is compared with CPython's own before it is followed. */
static bool matches(void *object, void *outer, void *code) {
    char *frame = frame_in(object);
    if (innermost() != frame || code_of(frame) != code || AT(frame, layout.previous) != frame_in(outer))
        return false;
    code_type = AT(code, sizeof(void *));
    instructions_offset = size_of_instances(code_type);
    path_offset = offset_of(code, "co_filename");
    name_offset = offset_of(code, "co_name");
    return path_offset && name_offset && (line_of_frame || (layout.minor == 11 && line_of_offset)) &&
           line_of(frame) == (int)python_number(object, "f_lineno");
}

void frames_calibrate(void) {
    const char *version = py.Py_GetVersion();
    for (size_t index = 0; index < COUNT(layouts); index++)
        if (!strncmp(version, "3.", 2) && atoi(version + 2) == layouts[index].minor) layout = layouts[index];
    void *object_type = py.PyDict_GetItemString(py.PyEval_GetBuiltins(), "object");
    /* A build without the GIL, or one that traces references, has larger objects. */
    if (!layout.minor || sizeof(void *) != 8 || size_of_instances(object_type) != 16) return;
    line_of_offset = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
    line_of_frame = dlsym(RTLD_DEFAULT, layout.minor <= 10 ? "PyFrame_GetLineNumber"
                                                           : "PyUnstable_InterpreterFrame_GetLine");
    dlerror();
    void *object = py.PyEval_GetFrame();
    void *outer = python_attribute(object, "f_back"), *code = python_attribute(object, "f_code");
    is_checked = outer && code && matches(object, outer, code);
    py.Py_DecRef(outer);
    py.Py_DecRef(code);
}

void frames_stop(void) { is_checked = false; }

/* Writes the string's last `most` letters, as the inside of a JSON string. */
static void write_json(void *text, ssize_t most, char *json) {
    ssize_t length = py.PyUnicode_GetLength(text);
    for (ssize_t index = length > most ? length - most : 0; index < length; index++) {
        uint32_t letter = py.PyUnicode_ReadChar(text, index), high = (letter - 0x10000) >> 10 & 0x3ff;
        if (letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\') *json++ = (char)letter;
        else if (letter >> 16)
            json += sprintf(json, "\\u%04x\\u%04x", 0xd800 + high, 0xdc00 + (letter & 0x3ff));
        else json += sprintf(json, "\\u%04x", letter >> 11 == 0xd800 >> 11 ? 0xfffd : letter);
    }
    *json = 0;
}

void frames_path(const struct python_line *place, char json[JSON_SIZE(PATH_LETTERS)]) {
    write_json(AT(place->code, path_offset), PATH_LETTERS, json);
}

void frames_function(const struct python_line *place, char json[JSON_SIZE(NAME_LETTERS)]) {
    write_json(AT(place->code, name_offset), NAME_LETTERS, json);
}

enum author { AUTHOR_USER, AUTHOR_PACKAGE, AUTHOR_FRAMEWORK };

static bool has_any(const char *path, const char *const parts[]) {
    while (*parts && !strstr(path, *parts)) parts++;
    return *parts != NULL;
}

/* The verdict is remembered by the string's address. A string that is freed may leave a wrong one, which
 * costs a line and no more. */
static enum author author_of(void *code) {
    static const char *const frameworks[] = {"-packages/torch/",
                                             "-packages/cupy",
                                             "/torchinductor_",
                                             "/elbowroom/_",
                                             "<eval_with_key>",
                                             "<shim>",
                                             NULL};
    static atomic_u64 known[KNOWN_PATHS];
    void *text = AT(code, path_offset);
    uint64_t key = ((word)text ^ (uint64_t)py.PyUnicode_GetLength(text) << 48) & ~TAG_BITS;
    atomic_u64 *slot = &known[(key * GOLDEN_RATIO >> 32) % KNOWN_PATHS];
    uint64_t found = *slot;
    if ((found & ~TAG_BITS) == key) return found & TAG_BITS;
    char path[JSON_SIZE(PATH_LETTERS)];
    write_json(text, PATH_LETTERS, path);
    enum author author = has_any(path, frameworks)    ? AUTHOR_FRAMEWORK
                         : stacks_is_users(path)      ? AUTHOR_USER
                         : strstr(path, "-packages/") ? AUTHOR_PACKAGE
                                                      : AUTHOR_FRAMEWORK;
    *slot = key | author;
    return author;
}

static struct python_line place_of(char *frame, int depth) {
    uint32_t instruction;
    memcpy(&instruction, frame + layout.instruction, sizeof instruction);
    return (struct python_line){code_of(frame), line_of(frame), instruction, depth};
}

/* A program that is installed itself has no line of the user's. Its innermost one will do. */
int frames_of_user(struct python_line places[], int most) {
    if (!is_checked || !python_is_running()) return 0;
    char *frame = innermost(), *installed = NULL;
    int count = 0, depth = 0, installed_depth = 0;
    for (; frame && count < most && depth < MOST_FRAMES; frame = AT(frame, layout.previous)) {
        char *code = code_of(frame);
        if (!code || AT(code, sizeof(void *)) != code_type) continue; /* it marks a call from C */
        enum author author = author_of(code);
        if (author == AUTHOR_USER) places[count++] = place_of(frame, depth);
        if (author == AUTHOR_PACKAGE && !installed) installed = frame, installed_depth = depth;
        depth++;
    }
    if (!count && installed) places[count++] = place_of(installed, installed_depth);
    return count;
}
