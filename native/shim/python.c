/* Runs helper.py in the job's own interpreter, whatever its version or environment.
 *
 * Every CPython exports these functions for its extension modules, so we look them up rather than link
 * them. Nothing is put on the job's path, and -I, -S or a new PYTHONPATH make no difference. */
#include <dlfcn.h>
#include <string.h>

#include "shim.h"

__asm__(".pushsection .rodata\n"
        "helper_source: .incbin \"" HELPER_SOURCE "\"\n"
        ".byte 0\n"
        ".popsection");
extern const char helper_source[] __attribute__((visibility("hidden")));

#define PY_FILE_INPUT 257
#define PY_METH_NOARGS 4

static struct {
    int (*Py_IsInitialized)(void), (*PyGILState_Ensure)(void);
    void (*PyGILState_Release)(int), (*PyEval_RestoreThread)(void *), (*Py_DecRef)(void *),
        (*PyErr_Clear)(void);
    void *(*PyEval_SaveThread)(void), *(*PyDict_New)(void), *(*PyDict_GetItemString)(void *, const char *);
    void *(*PyGILState_GetThisThreadState)(void), *(*current_thread_state)(void);
    void *(*PyRun_StringFlags)(const char *, int, void *, void *, void *);
    void *(*PyObject_CallFunction)(void *, const char *, ...);
    char *(*PyBytes_AsString)(void *);
    void *(*PyCFunction_NewEx)(void *, void *, void *), *(*Py_BuildValue)(const char *, ...);
} py;
static bool found;
atomic_bool torch_unlocks, torch_in_private_pool;

#define FIND(name) (py.name = dlsym(RTLD_DEFAULT, #name))

/* At the process's first use of the GPU, by when an embedding program has loaded its Python. */
void python_find(void) {
    py.current_thread_state = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");
    if (!py.current_thread_state)
        py.current_thread_state = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
    found = py.current_thread_state && FIND(Py_IsInitialized) && FIND(PyGILState_Ensure) &&
            FIND(PyGILState_Release) && FIND(PyGILState_GetThisThreadState) && FIND(PyEval_SaveThread) &&
            FIND(PyEval_RestoreThread) && FIND(Py_DecRef) && FIND(PyErr_Clear) && FIND(PyDict_New) &&
            FIND(PyDict_GetItemString) && FIND(PyRun_StringFlags) && FIND(PyObject_CallFunction) &&
            FIND(PyBytes_AsString) && FIND(PyCFunction_NewEx) && FIND(Py_BuildValue);
    stacks_find();
    dlerror();
}

bool python_is_running(void) { return found && py.Py_IsInitialized(); }

/* Not PyGILState_Check, which always says yes once there has been a subinterpreter. */
bool python_gil_is_mine(void) {
    void *mine = python_is_running() ? py.PyGILState_GetThisThreadState() : NULL;
    return mine && mine == py.current_thread_state();
}

void *python_release_gil(void) { return py.PyEval_SaveThread(); }

void python_restore_gil(void *state) { py.PyEval_RestoreThread(state); }

static void *note_ending(void *self, void *arguments) {
    (void)self, (void)arguments;
    if (process_is_attached()) { /* a forked child has the same exit handlers */
        shared_page->is_ending = 1;
        process_ring_governor();
    }
    return py.Py_BuildValue("");
}

/* C's own exit handlers would be too late: most of the time goes on taking Python's modules apart. */
static void watch_for_ending(void *globals) {
    static struct { /* PyMethodDef, of the stable ABI */
        const char *name;
        void *(*function)(void *, void *);
        int flags;
        const char *doc;
    } method = {"elbowroom_ending", note_ending, PY_METH_NOARGS, NULL};
    py.Py_DecRef(py.PyObject_CallFunction(py.PyDict_GetItemString(globals, "call_at_exit"), "N",
                                          py.PyCFunction_NewEx(&method, NULL, NULL)));
    py.PyErr_Clear();
}

static void *load(void) {
    void *globals = py.PyDict_New(); /* kept for good */
    void *result =
        globals ? py.PyRun_StringFlags(helper_source, PY_FILE_INPUT, globals, globals, NULL) : NULL;
    if (!result) return NULL;
    py.Py_DecRef(result);
    watch_for_ending(globals);
    return py.PyDict_GetItemString(globals, "serve");
}

/* Helper thread only. What is permitted may change while we wait for the GIL, so it is asked after that. */
void python_serve(struct errand *errand, int (*permits)(void)) {
    static void *serve;
    if (!python_is_running()) return;
    int gil = py.PyGILState_Ensure();
    if (!serve) serve = load();
    void *result =
        !serve ? NULL
               : py.PyObject_CallFunction(serve, "iKiii", errand->task, (unsigned long long)errand->thread,
                                          errand->gpu, errand->rung, permits());
    const char *text = result ? py.PyBytes_AsString(result) : NULL;
    if (text && strlen(text) >= 2) { /* two flags, then the line */
        if (errand->task == TASK_LOOK) torch_in_private_pool = text[0] == '1';
        else errand->has_more = text[0] == '1';
        torch_unlocks = text[1] == '1';
        memset(errand->where, 0, WHERE_SIZE);
        memcpy(errand->where, text + 2, strnlen(text + 2, WHERE_SIZE - 1));
    }
    py.Py_DecRef(result);
    py.PyErr_Clear();
    py.PyGILState_Release(gil);
}
