/* The Loan type: Python's hold on a borrowed batch, and the DLPack tensors made from it. */
#include "dlpack.h"
#include "loan.h"

#include <stdlib.h>
#include <string.h>

#define MAX_DIMENSIONS 32
#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"

struct loan_object {
    PyObject base;
    struct loan *loan;
};

static struct loan *loan_of(PyObject *object)
{
    return ((struct loan_object *)object)->loan;
}

PyObject *handle_borrow(PyObject *handle, PyObject *arguments)
{
    int fd, timeout_ms;
    unsigned capacity;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "iIi", &fd, &capacity, &timeout_ms) ||
        !call_enter_end(&call, handle, fd))
        return NULL;
    /* Both come first, so that nothing can fail once messages are borrowed. */
    PyObject *object = PyType_GenericAlloc(loan_type, 0);
    struct loan *loan = object ? malloc(sizeof *loan + capacity * sizeof *loan->messages) : NULL;
    if (!loan) {
        Py_XDECREF(object);
        return call_leave(&call, 0, PyErr_NoMemory());
    }
    memset(loan, 0, sizeof *loan);
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call.core);
    if (rc >= 0)
        rc = loan_take(&call, loan, capacity, timeout_ms);
    PyEval_RestoreThread(thread);
    if (rc > 0) {
        ((struct loan_object *)object)->loan = loan;
        return call_leave(&call, 0, object);
    }
    free(loan);
    Py_DECREF(object);
    return call_leave(&call, rc == MR_EAGAIN ? 0 : rc, none());
}

PyObject *handle_count_loans(PyObject *handle, PyObject *arguments)
{
    int fd;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "i", &fd) || !call_enter_end(&call, handle, fd))
        return NULL;
    return call_leave(&call, 0, PyLong_FromSize_t(loans_count(call.end)));
}

static void loan_free(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    if (loan_of(object)) {
        PyThreadState *thread = PyEval_SaveThread();
        loan_drop(loan_of(object));
        PyEval_RestoreThread(thread);
    }
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *loan_layout(PyObject *object, PyObject *unused)
{
    (void)unused;
    const struct loan *loan = loan_of(object);
    const struct mr_message *first = loan->messages, *last = first + loan->count - 1;
    return Py_BuildValue("nnnNHK", (Py_ssize_t)loan->count, (Py_ssize_t)first->size,
                         (Py_ssize_t)(loan->count > 1 ? loan->stride : first->size),
                         PyLong_FromSize_t((uintptr_t)first->data), first->source, last->sequence);
}

/* Gives the messages' tags (0), times (1), sequence numbers (2) or words (3). */
static PyObject *loan_column(PyObject *object, PyObject *arguments)
{
    const struct loan *loan = loan_of(object);
    unsigned column;
    if (!PyArg_ParseTuple(arguments, "I", &column))
        return NULL;
    PyObject *values = PyTuple_New((Py_ssize_t)loan->count);
    for (size_t i = 0; values && i < loan->count; i++) {
        const struct mr_message *m = &loan->messages[i];
        const uint64_t fields[4] = {m->tag, m->time_ns, m->sequence, m->word};
        PyObject *value = PyLong_FromUnsignedLongLong(fields[column % 4]);
        if (!value || PyTuple_SetItem(values, (Py_ssize_t)i, value) < 0)
            Py_CLEAR(values);
    }
    return values;
}

/* ---- Tensors ---- */

/* Owns either a hold on the loan, or a copy of its bytes. */
struct tensor {
    struct dlpack_legacy legacy;
    struct dlpack_versioned versioned;
    struct loan *loan;
    void *copy;
    int64_t shape[MAX_DIMENSIONS], strides[MAX_DIMENSIONS];
};

static void free_tensor(struct tensor *tensor)
{
    if (tensor->loan)
        loan_drop(tensor->loan);
    free(tensor->copy);
    free(tensor);
}

static void delete_legacy(struct dlpack_legacy *self)
{
    free_tensor(self->context);
}

static void delete_versioned(struct dlpack_versioned *self)
{
    free_tensor(self->context);
}

/* A consumer that takes the tensor renames the capsule, and calls the deleter itself. */
static void delete_capsule(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, LEGACY_NAME))
        delete_legacy(PyCapsule_GetPointer(capsule, LEGACY_NAME));
    else if (PyCapsule_IsValid(capsule, VERSIONED_NAME))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED_NAME));
}

static bool read_dimensions(PyObject *tuple, int32_t count, int64_t *out)
{
    for (int32_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        if (!item || ((out[i] = PyLong_AsLongLong(item)) == -1 && PyErr_Occurred()))
            return false;
    }
    return true;
}

static void *copy_rows(const struct loan *loan)
{
    size_t size = loan->messages->size;
    char *copy = malloc(loan->count * size + 1);
    for (size_t i = 0; copy && size && i < loan->count; i++)
        memcpy(copy + i * size, loan->messages[i].data, size);
    return copy;
}

static bool take_bytes(struct tensor *tensor, struct loan *loan, void *stream, bool is_copy)
{
    PyThreadState *thread = PyEval_SaveThread();
    if (is_copy)
        tensor->copy = copy_rows(loan);
    else if (loan_hold(loan, stream))
        tensor->loan = loan;
    PyEval_RestoreThread(thread);
    if (tensor->copy || tensor->loan)
        return true;
    PyErr_NoMemory();
    return false;
}

static PyObject *wrap(struct tensor *tensor, struct dlpack_tensor view, bool is_versioned)
{
    view.data = tensor->copy ? tensor->copy : (void *)tensor->loan->messages->data;
    view.shape = tensor->shape;
    view.strides = tensor->strides;
    tensor->legacy = (struct dlpack_legacy){view, tensor, delete_legacy};
    /* Other sinks and readers may be lent the same bytes. */
    uint64_t flags = tensor->copy ? DLPACK_IS_COPIED : DLPACK_READ_ONLY;
    tensor->versioned = (struct dlpack_versioned){1, 0, tensor, delete_versioned, flags, view};
    return is_versioned ? PyCapsule_New(&tensor->versioned, VERSIONED_NAME, delete_capsule)
                        : PyCapsule_New(&tensor->legacy, LEGACY_NAME, delete_capsule);
}

/* The Python layer has checked that the shape and the strides stay within the batch. */
static PyObject *loan_export(PyObject *object, PyObject *arguments)
{
    struct dlpack_tensor view = {.type_lanes = 1};
    PyObject *shape, *strides, *capsule = NULL;
    unsigned long long stream;
    int is_versioned, is_copy;
    if (!PyArg_ParseTuple(arguments, "(ii)(bb)O!O!Kpp", &view.device_type, &view.device_id,
                          &view.type_code, &view.type_bits, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides, &stream, &is_versioned, &is_copy))
        return NULL;
    if (core_is_inherited(loan_of(object)->core))
        return raise_inherited();
    if (PyTuple_Size(shape) > MAX_DIMENSIONS)
        return raise_error(MR_EINVAL, "a batch has at most 32 dimensions");
    view.ndim = (int32_t)PyTuple_Size(shape);
    struct tensor *tensor = calloc(1, sizeof *tensor);
    if (!tensor)
        return PyErr_NoMemory();
    if (read_dimensions(shape, view.ndim, tensor->shape) &&
        read_dimensions(strides, view.ndim, tensor->strides) &&
        take_bytes(tensor, loan_of(object), (void *)(uintptr_t)stream, is_copy))
        capsule = wrap(tensor, view, is_versioned);
    if (!capsule)
        free_tensor(tensor);
    return capsule;
}

static PyMethodDef methods[] = {
    {"column", loan_column, METH_VARARGS, NULL},
    {"export", loan_export, METH_VARARGS, NULL},
    {"layout", loan_layout, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, (void *)loan_free},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec loan_spec = {"millrace._native.Loan", sizeof(struct loan_object), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
