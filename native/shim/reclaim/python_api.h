/* The functions of CPython's C API that the shim uses. They are valid only while python_is_running(). */
#pragma once
#include <stdint.h>
#include <sys/types.h>

#define PYTHON_FUNCTIONS(X)                                                 \
    X(int, Py_IsInitialized, void)                                          \
    X(int, PyGILState_Ensure, void)                                         \
    X(void, PyGILState_Release, int)                                        \
    X(void *, PyGILState_GetThisThreadState, void)                          \
    X(void *, PyEval_SaveThread, void)                                      \
    X(void, PyEval_RestoreThread, void *)                                   \
    X(void, Py_IncRef, void *)                                              \
    X(void, Py_DecRef, void *)                                              \
    X(void *, Py_BuildValue, const char *, ...)                             \
    X(void, PyErr_Clear, void)                                              \
    X(void, PyErr_Fetch, void **, void **, void **)                         \
    X(void, PyErr_Restore, void *, void *, void *)                          \
    X(void *, PyDict_New, void)                                             \
    X(void *, PyDict_GetItemString, void *, const char *)                   \
    X(int, PyDict_Next, void *, ssize_t *, void **, void **)                \
    X(void *, PyRun_StringFlags, const char *, int, void *, void *, void *) \
    X(void *, PyObject_CallFunction, void *, const char *, ...)             \
    X(void *, PyObject_GetAttrString, void *, const char *)                 \
    X(int, PyObject_SetAttrString, void *, const char *, void *)            \
    X(void *, PyCFunction_NewEx, void *, void *, void *)                    \
    X(void *, PySys_GetObject, const char *)                                \
    X(char *, PyBytes_AsString, void *)                                     \
    X(const char *, PyUnicode_AsUTF8, void *)                               \
    X(const char *, Py_GetVersion, void)                                    \
    X(void *, PyEval_GetFrame, void)                                        \
    X(void *, PyEval_GetBuiltins, void)                                     \
    X(ssize_t, PyUnicode_GetLength, void *)                                 \
    X(uint32_t, PyUnicode_ReadChar, void *, ssize_t)                        \
    X(int, PyCFunction_GetFlags, void *)                                    \
    X(void *, PyObject_CallMethod, void *, const char *, const char *, ...) \
    X(int, PyArg_UnpackTuple, void *, const char *, ssize_t, ssize_t, ...)  \
    X(void *, PyCFunction_GetFunction, void *)                              \
    X(void *, PyCapsule_New, void *, const char *, void (*)(void *))        \
    X(void *, PyCapsule_GetPointer, void *, const char *)                   \
    X(unsigned long, PyLong_AsUnsignedLong, void *)

extern struct python_api {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    PYTHON_FUNCTIONS(DECLARE)
#undef DECLARE
} py;

/* Returns a new reference, or NULL with no error set. `object` may be NULL. */
void *python_attribute(void *object, const char *name);
uint64_t python_number(void *object, const char *name); /* 0 if it has no such attribute */

enum { PY_METH_VARARGS = 1, PY_METH_KEYWORDS = 2, PY_METH_NOARGS = 4, PY_METH_FASTCALL = 0x80 };
struct python_method { /* PyMethodDef, of the stable ABI */
    const char *name;
    void *function;
    int flags;
    const char *doc;
};
