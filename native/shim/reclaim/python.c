/* Runs helper.py in the job's own interpreter, whatever its version or environment.
 *
 * Every CPython exports its C API for its extension modules, so we look it up rather than link
 * to it. Nothing is put on the job's path, and -I, -S or a new PYTHONPATH make no difference. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "ipc/ipc.h"
#include "reclaim/python_api.h"
#include "reclaim/reclaim.h"
#include "record/record.h"
#include "trace/trace.h"

__asm__(".pushsection .rodata\n"
        "helper_source: .incbin \"" HELPER_SOURCE "\"\n"
        ".byte 0\n"
        ".popsection");
extern HIDDEN const char helper_source[];

#define PY_FILE_INPUT 257

struct python_api py;
static void *(*current_thread_state)(void);
static bool found;
static void *helper_globals; /* guarded by the GIL */
atomic_bool torch_unlocks, torch_in_private_pool;

/* Looks up the C API. It runs at the first use of a GPU, when an embedding program has loaded its Python. */
void python_find(void) {
    current_thread_state = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");
    if (!current_thread_state) current_thread_state = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
#define FIND(result, name, ...) &&(py.name = dlsym(RTLD_DEFAULT, #name))
    found = current_thread_state PYTHON_FUNCTIONS(FIND);
    dlerror();
}

bool python_is_running(void) { return found && py.Py_IsInitialized(); }

/* Not PyGILState_Check, which always says yes once there has been a subinterpreter. */
bool python_gil_is_mine(void) {
    void *mine = python_is_running() ? py.PyGILState_GetThisThreadState() : NULL;
    return mine && mine == current_thread_state();
}

void *python_release_gil(void) { return py.PyEval_SaveThread(); }

void python_restore_gil(void *state) { py.PyEval_RestoreThread(state); }

void *python_attribute(void *object, const char *name) {
    void *value = object ? py.PyObject_GetAttrString(object, name) : NULL;
    if (!value) py.PyErr_Clear();
    return value;
}

static void *note_ending(void *self, void *arguments) {
    (void)self, (void)arguments;
    if (process_is_attached()) { /* a forked child has the same exit handlers */
        samples_stop_reading_frames();
        shared_page->is_ending = 1;
        process_notify_governor();
    }
    return py.Py_BuildValue("");
}

static void *get_flight_folder(void *self, void *arguments) {
    (void)self, (void)arguments;
    return py.Py_BuildValue("y", flight_folder());
}

static void *calibrate_frames(void *self, void *arguments) {
    (void)self, (void)arguments;
    frames_calibrate();
    return py.Py_BuildValue("");
}

/* Calls the function of helper.py that has that name, with one of ours as its argument. */
static void pass_method(void *globals, const char *name, struct python_method *method) {
    py.Py_DecRef(py.PyObject_CallFunction(py.PyDict_GetItemString(globals, name), "N",
                                          py.PyCFunction_NewEx(method, NULL, NULL)));
    py.PyErr_Clear();
}

/* Runs helper.py, and returns its globals, which are never freed. */
static void *load(void) {
    void *globals = py.PyDict_New();
    void *result =
        globals ? py.PyRun_StringFlags(helper_source, PY_FILE_INPUT, globals, globals, NULL) : NULL;
    if (!result) return NULL;
    py.Py_DecRef(result);
    static struct python_method ending = {"elbowroom_ending", note_ending, PY_METH_NOARGS, NULL},
                                folder = {"elbowroom_flight_folder", get_flight_folder, PY_METH_NOARGS, NULL},
                                calibrate = {"elbowroom_calibrate", calibrate_frames, PY_METH_NOARGS, NULL},
                                wrap = {"elbowroom_wrap", trace_wrap_cupy, PY_METH_VARARGS, NULL};
    /* Python's atexit tells the governor of the shutdown. C's exit handlers would be too late: most of the
     * time goes on taking Python's modules apart. */
    pass_method(globals, "call_at_exit", &ending);
    if (flight_is_recorded()) pass_method(globals, "note_exception_at_exit", &folder);
    if (sampler.is_on) pass_method(globals, "call_nested", &calibrate);
    pass_method(globals, "set_wrap_allocator", &wrap);
    return globals;
}

static bool set_number(void *object, const char *name, long long number) {
    void *value = py.Py_BuildValue("L", number);
    bool is_set = value && py.PyObject_SetAttrString(object, name, value) == 0;
    py.Py_DecRef(value);
    return is_set;
}

/* Returns what helper.py's `serve` does: a HelperReply, None, or NULL after an exception. */
static void *serve(void *globals, const struct helper_request *request) {
    void *argument = py.PyObject_CallFunction(py.PyDict_GetItemString(globals, "HelperRequest"), NULL);
#define SET(field) set_number(argument, #field, (long long)request->field)
    bool is_filled =
        argument && SET(op) && SET(thread) && SET(gpu) && SET(allowed) && SET(stage) && SET(stacks_fd);
    char *message = is_filled && request->op == OP_SAY ? cell_take_message() : NULL;
    void *result = is_filled ? py.PyObject_CallFunction(py.PyDict_GetItemString(globals, "serve"), "Oy",
                                                        argument, message ? message : "")
                             : NULL;
    free(message);
    py.Py_DecRef(argument);
    return result;
}

uint64_t python_number(void *object, const char *name) {
    void *value = python_attribute(object, name);
    uint64_t number = value ? py.PyLong_AsUnsignedLong(value) : 0;
    py.Py_DecRef(value);
    return number;
}

/* Copies a HelperReply into `reply`, and returns whether the object was one. */
static bool read_reply(void *object, struct helper_reply *reply) {
    void *where = python_attribute(object, "where"), *pools = python_attribute(object, "pools");
    const char *text = where && pools ? py.PyBytes_AsString(where) : NULL;
    if (text) {
#define NUMBER(field) .field = python_number(object, #field)
        *reply = (struct helper_reply){
            NUMBER(torch_unlocks), NUMBER(has_next_stage), NUMBER(in_private_pool), NUMBER(has_faulthandler),
            NUMBER(is_measured),   NUMBER(is_kernel),      NUMBER(cached_bytes)};
        memcpy(reply->where, text, strnlen(text, WHERE_SIZE - 1));
        const char *sizes = py.PyBytes_AsString(pools);
        if (sizes && strlen(sizes) < POOLS_SIZE) strcpy(reply->pools, sizes);
    }
    py.Py_DecRef(where);
    py.Py_DecRef(pools);
    return text != NULL;
}

/* It only looks in a dictionary, since no bytecode may run. */
unsigned python_cell_number(const char *path) {
    void *numbers = helper_globals ? py.PyDict_GetItemString(helper_globals, "cell_numbers") : NULL;
    void *number = numbers ? py.PyDict_GetItemString(numbers, path) : NULL;
    return number ? (unsigned)py.PyLong_AsUnsignedLong(number) : 0;
}

/* Serves a call in helper.py, from the helper thread. `allowed` is asked once we have the GIL, since its
 * answer may change while we wait. If it is NULL, nothing is allowed. */
void python_serve(struct helper_call *call, int (*allowed)(void)) {
    if (!python_is_running()) return;
    int gil = py.PyGILState_Ensure();
    if (!helper_globals) helper_globals = load();
    call->request.allowed = allowed ? allowed() : 0;
    void *result = helper_globals ? serve(helper_globals, &call->request) : NULL;
    if (read_reply(result, &call->reply)) {
        if (call->request.op == OP_CHECK_PRIVATE_POOL) torch_in_private_pool = call->reply.in_private_pool;
        torch_unlocks = call->reply.torch_unlocks;
        shared_page->is_kernel = call->reply.is_kernel;
        if (call->reply.is_kernel && call->request.op == OP_MEASURE) samples_name_cells(python_cell_number);
    }
    py.Py_DecRef(result);
    py.PyErr_Clear();
    py.PyGILState_Release(gil);
}
