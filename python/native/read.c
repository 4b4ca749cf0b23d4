/* Copies results out of the ring, so that nothing in Python points into it. */
#include "native.h"

#include <string.h>

#define LONG_COPY_BYTES (1U << 20)

static PyObject *copy_part(struct mr_part part)
{
    if (part.size < LONG_COPY_BYTES)
        return PyBytes_FromStringAndSize(part.data, (Py_ssize_t)part.size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)part.size);
    if (!bytes)
        return NULL;
    char *data = PyBytes_AsString(bytes);
    PyThreadState *thread = PyEval_SaveThread();
    memcpy(data, part.data, part.size);
    PyEval_RestoreThread(thread);
    return bytes;
}

/* Gives the fields of a millrace.Message. */
static PyObject *copy_message(const struct mr_message *message)
{
    uint32_t count = message->part_count;
    PyObject *parts = PyTuple_New(count);
    for (uint32_t i = 0; parts && i < count; i++) {
        PyObject *part = copy_part(message->parts[i]);
        if (!part || PyTuple_SetItem(parts, i, part) < 0)
            Py_CLEAR(parts);
    }
    return Py_BuildValue("NKKKHIH", parts, message->tag, message->time_ns, message->sequence,
                         message->source, message->word, message->status);
}

/* Runs no Python code, so Ctrl-C cannot come between a borrow and the queue. If memory runs out,
 * the rest stay borrowed for the next call. */
static bool copy_out(struct end *end, PyObject *append)
{
    for (; end->copied < end->borrowed_count; end->copied++) {
        PyObject *row = copy_message(&end->borrowed[end->copied]);
        PyObject *result = row ? PyObject_CallFunctionObjArgs(append, row, NULL) : NULL;
        Py_XDECREF(row);
        if (!result)
            return false;
        Py_DECREF(result);
    }
    mr_reader_release(end->reader);
    return true;
}

int end_borrow(struct end *end, size_t capacity, int timeout_ms)
{
    if (end->copied < end->borrowed_count)
        return end->borrowed_count - end->copied;
    int rc = mr_reader_borrow(end->reader, end->borrowed, capacity, timeout_ms);
    end->borrowed_count = rc < 0 ? 0 : rc;
    end->copied = 0;
    return rc == MR_EAGAIN ? 0 : rc;
}

PyObject *handle_read(PyObject *handle, PyObject *arguments)
{
    int fd, is_one, timeout_ms;
    PyObject *append;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "iOpi", &fd, &append, &is_one, &timeout_ms) ||
        !call_enter_end(&call, handle, fd))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call.core);
    pthread_mutex_lock(&call.end->mutex);
    if (rc >= 0)
        rc = end_borrow(call.end, is_one ? 1 : BURST, timeout_ms);
    PyEval_RestoreThread(thread);
    bool is_copied = rc <= 0 || copy_out(call.end, append);
    pthread_mutex_unlock(&call.end->mutex);
    return call_leave(&call, rc, is_copied ? PyLong_FromLong(rc) : NULL);
}
