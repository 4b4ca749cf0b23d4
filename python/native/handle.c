/* The Handle type: Python's hold on a pipeline. */
#include "native.h"

#include <fcntl.h>
#include <stdlib.h>

bool call_enter(struct call *call, PyObject *handle)
{
    struct core *core = ((struct handle *)handle)->core;
    *call = (struct call){.core = core};
    if (!core) {
        raise_error(MR_ECLOSED, "the pipeline is closed");
        return false;
    }
    if (core_is_inherited(core)) {
        raise_inherited();
        return false;
    }
    core->users++;
    core->calls++;
    return true;
}

bool call_enter_end(struct call *call, PyObject *handle, int fd)
{
    if (!call_enter(call, handle))
        return false;
    for (call->end = call->core->ends; call->end; call->end = call->end->next)
        if (call->end->fd == fd)
            return true;
    call_leave(call, 0, raise_error(MR_EINVAL, "the pipeline has no such writer or reader"));
    return false;
}

PyObject *call_leave(struct call *call, int rc, PyObject *result)
{
    if (rc < 0) {
        raise_last_error(rc);
        Py_CLEAR(result);
    }
    /* The last user destroys the pipeline, which takes too long to keep the GIL for. */
    struct core *core = call->core;
    unsigned users = core->users;
    core->calls--;
    while (users > 1)
        if (atomic_compare_exchange_weak(&core->users, &users, users - 1))
            return result;
    PyThreadState *thread = PyEval_SaveThread();
    core_drop(core);
    PyEval_RestoreThread(thread);
    return result;
}

/* The strings stay in `pairs`, a tuple of (name, value). */
static bool read_options(PyObject *pairs, struct mr_options *options)
{
    *options = (struct mr_options){.struct_size = sizeof *options};
    for (Py_ssize_t i = 0; i < PyTuple_Size(pairs); i++) {
        const char *name, *value;
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "ss", &name, &value))
            return false;
        int rc = mr_options_set(options, name, value);
        if (rc < 0)
            return raise_last_error(rc);
    }
    return true;
}

static struct core *make_core(struct mr_options *options, int notes_fd)
{
    struct core *core = calloc(1, sizeof *core);
    int own_fd = core ? fcntl(notes_fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (own_fd < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        free(core);
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_open(core, options, own_fd);
    PyEval_RestoreThread(thread);
    if (rc == 0)
        return core;
    raise_last_error(rc);
    core_drop(core);
    return NULL;
}

static PyObject *handle_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    (void)keywords;
    PyObject *pairs;
    int notes_fd;
    struct mr_options options;
    if (!PyArg_ParseTuple(arguments, "O!i", &PyTuple_Type, &pairs, &notes_fd) ||
        !read_options(pairs, &options))
        return NULL;
    PyObject *handle = PyType_GenericAlloc(type, 0);
    if (handle && !(((struct handle *)handle)->core = make_core(&options, notes_fd)))
        Py_CLEAR(handle);
    return handle;
}

static void close_core(PyObject *handle)
{
    struct core *core = ((struct handle *)handle)->core;
    if (!core || core_is_inherited(core))
        return;
    ((struct handle *)handle)->core = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    core_close(core);
    PyEval_RestoreThread(thread);
}

static PyObject *handle_close(PyObject *handle, PyObject *unused)
{
    (void)unused;
    close_core(handle);
    return none();
}

static void handle_free(PyObject *handle)
{
    PyTypeObject *type = Py_TYPE(handle);
    close_core(handle);
    PyObject_Free(handle);
    Py_DECREF(type);
}

static PyObject *handle_state(PyObject *handle, PyObject *unused)
{
    (void)unused;
    static const char *const names[] = {"configuring", "started", "failed"};
    const struct core *core = ((struct handle *)handle)->core;
    if (!core)
        return decode("closed");
    return decode(core_is_inherited(core) ? "inherited" : names[core->life]);
}

static PyObject *handle_require_own(PyObject *handle, PyObject *unused)
{
    (void)unused;
    const struct core *core = ((struct handle *)handle)->core;
    return core && core_is_inherited(core) ? raise_inherited() : none();
}

static PyObject *handle_backend(PyObject *handle, PyObject *unused)
{
    (void)unused;
    struct call call;
    if (!call_enter(&call, handle))
        return NULL;
    const mr_pipeline *pipeline = call.core->pipeline;
    return call_leave(&call, 0,
                      Py_BuildValue("NNi", decode(mr_pipeline_backend(pipeline)),
                                    decode(mr_pipeline_backend_detail(pipeline)),
                                    mr_pipeline_device(pipeline, 0)));
}

static PyMethodDef methods[] = {
    {"add", handle_add, METH_VARARGS, NULL},
    {"backend", handle_backend, METH_NOARGS, NULL},
    {"borrow", handle_borrow, METH_VARARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {"close_writer", handle_close_writer, METH_VARARGS, NULL},
    {"count_loans", handle_count_loans, METH_VARARGS, NULL},
    {"counters", handle_counters, METH_NOARGS, NULL},
    {"discard_rows", handle_discard_rows, METH_NOARGS, NULL},
    {"exchange_rows", handle_exchange_rows, METH_VARARGS, NULL},
    {"losses", handle_losses, METH_NOARGS, NULL},
    {"open_reader", handle_open_reader, METH_VARARGS, NULL},
    {"open_rows", handle_open_rows, METH_VARARGS, NULL},
    {"open_writer", handle_open_writer, METH_VARARGS, NULL},
    {"register", handle_register, METH_VARARGS, NULL},
    {"order", handle_order, METH_VARARGS, NULL},
    {"read", handle_read, METH_VARARGS, NULL},
    {"reader_format", handle_reader_format, METH_VARARGS, NULL},
    {"require_own", handle_require_own, METH_NOARGS, NULL},
    {"start", handle_start, METH_NOARGS, NULL},
    {"state", handle_state, METH_NOARGS, NULL},
    {"update", handle_update, METH_VARARGS, NULL},
    {"wait", handle_wait, METH_VARARGS, NULL},
    {"write", handle_write, METH_VARARGS, NULL},
    {"check_shape", handle_check_shape, METH_VARARGS, NULL},
    {"writer_element", handle_writer_element, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, (void *)handle_new},
    {Py_tp_dealloc, (void *)handle_free},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec handle_spec = {"millrace._native.Handle", sizeof(struct handle), 0, Py_TPFLAGS_DEFAULT,
                           slots};
