/* Turns Python's buffers into bursts of messages. */
#include "native.h"

#include <string.h>

/* Whether a format of the struct module has one of `codes`. Field names are between colons. */
static bool holds(const char *format, const char *codes)
{
    for (bool is_name = false; format && *format; format++) {
        is_name ^= *format == ':';
        if (!is_name && strchr(codes, *format))
            return true;
    }
    return false;
}

static PyObject *refuse(PyObject *object)
{
    PyObject *name = PyType_GetName(Py_TYPE(object));
    if (name)
        PyErr_Format(PyExc_TypeError, "a message is a buffer or a list of buffers, not %U%s", name,
                     PyUnicode_Check(object) ? "; encode it" : "");
    Py_XDECREF(name);
    return NULL;
}

/* Who judges the type of one part of a message. */
struct inspection {
    PyObject *check; /* as in _elements.py, or None */
    Py_ssize_t part, part_count;
};

static const struct inspection unchecked = {.check = Py_None};

static bool passes(const struct inspection *inspection, PyObject *view, const Py_buffer *buffer)
{
    bool is_bytes = !buffer->format || strcmp(buffer->format, "B") == 0;
    if (inspection->check == Py_None || (is_bytes && buffer->ndim < 2))
        return true;
    PyObject *result = PyObject_CallFunction(inspection->check, "Oinn", view, 0, inspection->part,
                                             inspection->part_count);
    bool has_passed = result != NULL;
    Py_XDECREF(result);
    return has_passed;
}

/* Finds the bytes of `object` in C order, copying them if need be. Returns what keeps them in
 * place: an exporter can neither move nor free its memory under a view. */
static PyObject *pin(PyObject *object, const struct inspection *inspection, struct mr_part *out)
{
    if (PyBytes_CheckExact(object)) {
        *out = (struct mr_part){PyBytes_AsString(object), (size_t)PyBytes_Size(object)};
        return Py_NewRef(object);
    }
    /* numpy's str is a buffer too, of UTF-32. */
    bool is_buffer = PyObject_CheckBuffer(object) && !PyUnicode_Check(object);
    PyObject *view = is_buffer ? PyMemoryView_FromObject(object) : refuse(object);
    Py_buffer buffer;
    if (!view || PyObject_GetBuffer(view, &buffer, PyBUF_FULL_RO) < 0) {
        Py_XDECREF(view);
        return NULL;
    }
    PyObject *owner = NULL;
    *out = (struct mr_part){buffer.buf, (size_t)buffer.len};
    if (holds(buffer.format, "O"))
        PyErr_SetString(PyExc_TypeError, "an array of objects has no bytes to send; use tolist()");
    else if (holds(buffer.format, "uw"))
        PyErr_SetString(PyExc_TypeError, "the array holds text as UTF-32; encode each string, or "
                                         "send tobytes() if the bytes are right as they are");
    else if (!passes(inspection, view, &buffer))
        owner = NULL;
    else if (PyBuffer_IsContiguous(&buffer, 'C'))
        owner = Py_NewRef(view);
    else if ((owner = PyBytes_FromObject(view)))
        out->data = PyBytes_AsString(owner);
    PyBuffer_Release(&buffer);
    Py_DECREF(view);
    return owner;
}

PyObject *flatten(PyObject *module, PyObject *buffer)
{
    (void)module;
    struct mr_part part;
    return pin(buffer, &unchecked, &part);
}

struct burst {
    struct mr_message messages[BURST];
    size_t count, bytes;
    PyObject *owners; /* a list of what the messages point into */
    PyObject *check;
};

static bool hold(struct burst *burst, PyObject *object, const struct inspection *inspection,
                 struct mr_part *out)
{
    PyObject *owner = pin(object, inspection, out);
    bool is_held = owner && PyList_Append(burst->owners, owner) == 0;
    Py_XDECREF(owner);
    burst->bytes += is_held ? out->size : 0;
    return is_held;
}

static bool hold_parts(struct burst *burst, PyObject *parts, struct mr_message *out)
{
    Py_ssize_t count = PyTuple_Size(parts);
    if (count == 0) {
        raise_error(MR_EINVAL, "a message needs at least one part");
        return false;
    }
    PyObject *storage = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof *out->parts);
    bool is_held = storage && PyList_Append(burst->owners, storage) == 0;
    struct mr_part *list = is_held ? (struct mr_part *)PyByteArray_AsString(storage) : NULL;
    Py_XDECREF(storage);
    for (Py_ssize_t i = 0; is_held && i < count; i++)
        is_held = hold(burst, PyTuple_GetItem(parts, i),
                       &(struct inspection){burst->check, i, count}, &list[i]);
    *out = (struct mr_message){.parts = list, .part_count = (uint32_t)count};
    return is_held;
}

static bool hold_message(struct burst *burst, PyObject *object, struct mr_message *out)
{
    if (PyList_Check(object) || PyTuple_Check(object)) {
        PyObject *parts = PySequence_Tuple(object);
        bool is_held = parts && hold_parts(burst, parts, out);
        Py_XDECREF(parts);
        return is_held;
    }
    struct mr_part part;
    if (!hold(burst, object, &(struct inspection){burst->check, 0, 1}, &part))
        return false;
    *out = (struct mr_message){.data = part.data, .size = part.size};
    return true;
}

static bool has_room(const struct burst *burst, Py_ssize_t wanted)
{
    return (Py_ssize_t)burst->count < wanted && burst->count < BURST && burst->bytes < BURST_BYTES;
}

/* A bad message ends the burst, and is reported when it is the first of one. */
static bool gather_tuple(struct burst *burst, PyObject *messages, Py_ssize_t first, Py_ssize_t end)
{
    for (; has_room(burst, end - first); burst->count++) {
        PyObject *object = PyTuple_GetItem(messages, first + (Py_ssize_t)burst->count);
        if (object && hold_message(burst, object, &burst->messages[burst->count]))
            continue;
        if (burst->count == 0 || !PyErr_ExceptionMatches(PyExc_Exception))
            return false;
        PyErr_Clear();
        break;
    }
    return true;
}

/* `rows` is cut into `end` messages of one size. The Python layer has checked its type. */
static bool gather_rows(struct burst *burst, PyObject *rows, Py_ssize_t first, Py_ssize_t end)
{
    struct mr_part whole;
    if (!hold(burst, rows, &unchecked, &whole))
        return false;
    size_t size = whole.size / (size_t)end;
    for (burst->bytes = 0; has_room(burst, end - first); burst->count++, burst->bytes += size)
        burst->messages[burst->count] = (struct mr_message){
            .data = (const char *)whole.data + ((size_t)first + burst->count) * size, .size = size};
    return true;
}

/* `numbers` is a buffer with a uint64_t for each message, or None, which leaves *out alone. */
static bool find_numbers(struct burst *burst, PyObject *numbers, Py_ssize_t first,
                         const uint64_t **out)
{
    struct mr_part all;
    if (numbers == Py_None)
        return true;
    if (!hold(burst, numbers, &unchecked, &all))
        return false;
    if (all.size / sizeof **out < (size_t)first + burst->count) {
        raise_error(MR_EINVAL, "there are fewer tags or times than messages");
        return false;
    }
    *out = (const uint64_t *)all.data + first;
    return true;
}

static bool label(struct burst *burst, PyObject *tags, PyObject *times, Py_ssize_t first)
{
    const uint64_t *tag = NULL, *time_ns = NULL;
    if (!find_numbers(burst, tags, first, &tag) || !find_numbers(burst, times, first, &time_ns))
        return false;
    for (size_t i = 0; tag && i < burst->count; i++)
        burst->messages[i].tag = tag[i];
    for (size_t i = 0; time_ns && i < burst->count; i++)
        burst->messages[i].time_ns = time_ns[i] ? time_ns[i] : MR_TIME_ZERO;
    return true;
}

static int write_burst(const struct call *call, const struct burst *burst, int timeout_ms)
{
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call->core);
    if (rc == 0) {
        pthread_mutex_lock(&call->end->mutex);
        rc = mr_writer_write(call->end->writer, burst->messages, burst->count, timeout_ms);
        pthread_mutex_unlock(&call->end->mutex);
    }
    PyEval_RestoreThread(thread);
    return rc == MR_EAGAIN ? 0 : rc;
}

PyObject *handle_write(PyObject *handle, PyObject *arguments)
{
    int fd, timeout_ms;
    PyObject *messages, *tags, *times, *result = NULL;
    Py_ssize_t first, end;
    struct burst burst;
    if (!PyArg_ParseTuple(arguments, "iOnnOOOi", &fd, &messages, &first, &end, &tags, &times,
                          &burst.check, &timeout_ms))
        return NULL;
    if (first < 0 || first >= end)
        return raise_error(MR_EINVAL, "there is no message left to write");
    struct call call;
    burst.count = burst.bytes = 0;
    burst.owners = PyList_New(0);
    if (burst.owners &&
        (PyTuple_Check(messages) ? gather_tuple : gather_rows)(&burst, messages, first, end) &&
        label(&burst, tags, times, first) && call_enter_end(&call, handle, fd)) {
        int rc = write_burst(&call, &burst, timeout_ms);
        result = call_leave(&call, rc, PyLong_FromLong(rc));
    }
    Py_XDECREF(burst.owners);
    return result;
}

PyObject *handle_close_writer(PyObject *handle, PyObject *arguments)
{
    int fd;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "i", &fd) || !call_enter_end(&call, handle, fd))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_started = call.core->life == STARTED;
    if (!is_started)
        pthread_mutex_lock(&call.core->control);
    pthread_mutex_lock(&call.end->mutex);
    mr_writer_close(call.end->writer);
    pthread_mutex_unlock(&call.end->mutex);
    if (!is_started)
        pthread_mutex_unlock(&call.core->control);
    PyEval_RestoreThread(thread);
    return call_leave(&call, 0, none());
}
