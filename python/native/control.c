/* Setting a pipeline up, and steering it. */
#include "native.h"

#include <millrace/format.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

PyThreadState *begin_control(struct core *core, int *rc)
{
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&core->control);
    *rc = core->life == FAILED ? START_HAS_FAILED : 0;
    return thread;
}

void end_control(struct core *core, PyThreadState *thread)
{
    pthread_mutex_unlock(&core->control);
    PyEval_RestoreThread(thread);
}

static int add_tee(mr_pipeline *pipeline, const char *nothing)
{
    (void)nothing;
    return mr_tee_add(pipeline);
}

PyObject *handle_add(PyObject *handle, PyObject *arguments)
{
    static const struct {
        const char *name;
        int (*add)(mr_pipeline *, const char *);
    } roles[] = {{"source", mr_source_open},
                 {"stage", mr_stage_add},
                 {"sink", mr_sink_open},
                 {"server", mr_serve_open},
                 {"branch", mr_branch_add},
                 {"tee", add_tee},
                 {"dead letters", mr_dead_letter_open}};
    const char *role, *spec;
    struct call call;
    int rc;
    if (!PyArg_ParseTuple(arguments, "sy", &role, &spec) || !call_enter(&call, handle))
        return NULL;
    PyThreadState *thread = begin_control(call.core, &rc);
    for (size_t i = 0; rc == 0 && i < COUNT_OF(roles); i++)
        if (strcmp(roles[i].name, role) == 0)
            rc = roles[i].add(call.core->pipeline, spec);
    end_control(call.core, thread);
    return call_leave(&call, rc, none());
}

/* A writer if there is a `format`, and a reader if there is a `what`. */
static int open_end(mr_pipeline *pipeline, const struct mr_format *format, unsigned what,
                    struct end *end)
{
    struct mr_counters counters = {.struct_size = sizeof counters};
    int rc = mr_pipeline_counters(pipeline, &counters);
    end->sink_index = counters.sink_count;
    if (rc == 0 && format)
        rc = mr_writer_open(pipeline, &end->writer);
    if (rc == 0 && format)
        rc = mr_writer_set_format(end->writer, format);
    if (rc == 0 && what)
        rc = mr_reader_open(pipeline, what, &end->reader);
    if (rc < 0)
        return rc;
    if (format && what) {
        end->fd = ROWS_END;
        return 0;
    }
    end->fd = format ? mr_writer_fd(end->writer) : mr_reader_fd(end->reader);
    return end->fd;
}

static PyObject *add_end(PyObject *handle, const struct mr_format *format, unsigned what)
{
    struct call call;
    int rc;
    if (!call_enter(&call, handle))
        return NULL;
    struct end *end = calloc(1, sizeof *end);
    if (!end)
        return call_leave(&call, 0, PyErr_NoMemory());
    PyThreadState *thread = begin_control(call.core, &rc);
    if (rc >= 0)
        rc = open_end(call.core->pipeline, format, what, end);
    end_control(call.core, thread);
    if (rc < 0) {
        free(end);
        return call_leave(&call, rc, NULL);
    }
    pthread_mutex_init(&end->mutex, NULL);
    end->next = call.core->ends;
    call.core->ends = end;
    return call_leave(&call, 0, PyLong_FromLong(end->fd));
}

/* The format is checked first, since a writer cannot be taken back. */
PyObject *handle_open_writer(PyObject *handle, PyObject *arguments)
{
    struct mr_format format = {0};
    const char *element;
    int has_packets;
    if (!PyArg_ParseTuple(arguments, "zdp", &element, &format.sample_rate, &has_packets))
        return NULL;
    format.element = element ? mr_element_parse(element) : MR_UNTYPED;
    format.has_packets = has_packets;
    if (element && format.element == MR_UNTYPED)
        return raise_error(MR_EINVAL, "element: it is not one of " MR_ELEMENT_NAMES);
    if (!isfinite(format.sample_rate) || format.sample_rate < 0)
        return raise_error(MR_EINVAL, "sample_rate: it is samples a second, or 0 for unknown");
    return add_end(handle, &format, 0);
}

/* The Python layer keeps the buffer in place. */
PyObject *handle_register(PyObject *handle, PyObject *arguments)
{
    int fd, rc;
    Py_buffer buffer;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "iw*", &fd, &buffer))
        return NULL;
    const struct mr_part region = {buffer.buf, (size_t)buffer.len};
    PyBuffer_Release(&buffer);
    if (!call_enter_end(&call, handle, fd))
        return NULL;
    PyThreadState *thread = begin_control(call.core, &rc);
    if (rc == 0)
        rc = mr_writer_register(call.end->writer, region.data, region.size);
    end_control(call.core, thread);
    return call_leave(&call, rc, none());
}

PyObject *handle_writer_element(PyObject *handle, PyObject *arguments)
{
    int fd, rc, part = -1;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "i", &fd) || !call_enter_end(&call, handle, fd))
        return NULL;
    PyThreadState *thread = begin_control(call.core, &rc);
    if (rc == 0)
        rc = mr_writer_element(call.end->writer, &part);
    bool is_guess = rc > 0 && mr_writer_element_is_guess(call.end->writer) > 0;
    end_control(call.core, thread);
    return call_leave(
        &call, rc,
        Py_BuildValue("siN", mr_element_name((uint32_t)rc), part, PyBool_FromLong(is_guess)));
}

PyObject *handle_check_shape(PyObject *handle, PyObject *arguments)
{
    int fd, rc;
    const char *bytes;
    Py_ssize_t size;
    struct call call;
    uint64_t shape[PyBUF_MAX_NDIM];
    if (!PyArg_ParseTuple(arguments, "iy#", &fd, &bytes, &size))
        return NULL;
    if ((size_t)size > sizeof shape)
        return raise_error(MR_EINVAL, "the shape has more axes than any buffer");
    memcpy(shape, bytes, (size_t)size);
    if (!call_enter_end(&call, handle, fd))
        return NULL;
    PyThreadState *thread = begin_control(call.core, &rc);
    if (rc == 0)
        rc = mr_writer_check_shape(call.end->writer, shape, (size_t)size / sizeof *shape);
    end_control(call.core, thread);
    return call_leave(&call, rc, none());
}

PyObject *handle_open_reader(PyObject *handle, PyObject *arguments)
{
    unsigned what;
    return PyArg_ParseTuple(arguments, "I", &what) ? add_end(handle, NULL, what) : NULL;
}

PyObject *handle_open_rows(PyObject *handle, PyObject *arguments)
{
    struct mr_format format = {0};
    const char *element;
    if (!PyArg_ParseTuple(arguments, "sI", &element, &format.row_elements))
        return NULL;
    format.element = mr_element_parse(element);
    return add_end(handle, &format, MR_READ_OUTPUTS);
}

PyObject *handle_reader_format(PyObject *handle, PyObject *arguments)
{
    int fd;
    struct call call;
    struct mr_format format = {0};
    if (!PyArg_ParseTuple(arguments, "i", &fd) || !call_enter_end(&call, handle, fd))
        return NULL;
    int rc = mr_reader_format(call.end->reader, &format);
    return call_leave(&call, rc,
                      Py_BuildValue("sII", mr_element_name(format.element), format.row_elements,
                                    format.row_samples));
}

PyObject *handle_start(PyObject *handle, PyObject *unused)
{
    (void)unused;
    struct call call;
    if (!call_enter(&call, handle))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call.core);
    PyEval_RestoreThread(thread);
    return call_leave(&call, rc, none());
}

PyObject *handle_update(PyObject *handle, PyObject *arguments)
{
    unsigned index;
    const char *spec = NULL;
    struct call call;
    int rc;
    if (!PyArg_ParseTuple(arguments, "I|y", &index, &spec) || !call_enter(&call, handle))
        return NULL;
    PyThreadState *thread = begin_control(call.core, &rc);
    if (rc >= 0)
        rc = mr_stage_update(call.core->pipeline, index, spec);
    end_control(call.core, thread);
    return call_leave(&call, rc, none());
}

static int give_order(mr_pipeline *pipeline, const char *order)
{
    if (strcmp(order, "pause") == 0)
        return mr_pipeline_pause(pipeline);
    if (strcmp(order, "resume") == 0)
        mr_pipeline_resume(pipeline);
    else if (strcmp(order, "cancel") == 0)
        mr_pipeline_cancel(pipeline);
    else if (strcmp(order, "reopen") == 0)
        mr_pipeline_reopen(pipeline);
    else
        mr_pipeline_stop(pipeline, strcmp(order, "drain") == 0 ? MR_DRAIN : MR_ABORT);
    return 0;
}

PyObject *handle_order(PyObject *handle, PyObject *arguments)
{
    const char *order;
    struct call call;
    int rc = 0;
    if (!PyArg_ParseTuple(arguments, "s", &order) || !call_enter(&call, handle))
        return NULL;
    /* Once the pipeline has started, an order need not wait behind an update. */
    bool is_started = call.core->life == STARTED;
    PyThreadState *thread = is_started ? PyEval_SaveThread() : begin_control(call.core, &rc);
    if (rc >= 0)
        rc = give_order(call.core->pipeline, order);
    if (is_started)
        PyEval_RestoreThread(thread);
    else
        end_control(call.core, thread);
    return call_leave(&call, rc, none());
}

PyObject *handle_wait(PyObject *handle, PyObject *arguments)
{
    int timeout_ms;
    struct call call;
    if (!PyArg_ParseTuple(arguments, "i", &timeout_ms) || !call_enter(&call, handle))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call.core);
    if (rc >= 0)
        rc = mr_pipeline_wait(call.core->pipeline, timeout_ms);
    PyEval_RestoreThread(thread);
    return call_leave(&call, rc == MR_EAGAIN ? 0 : rc, PyBool_FromLong(rc == 0));
}
