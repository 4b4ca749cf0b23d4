/* A pipeline's counters, as tuples. */
#include "native.h"

#define MAX_ENDPOINTS 64
#define MAX_STAGES 16
#define MAX_METRICS 32

struct counts {
    struct mr_counters whole;
    struct mr_source_counters sources[MAX_ENDPOINTS];
    struct mr_sink_counters sinks[MAX_ENDPOINTS];
    struct mr_stage_counters stages[MAX_STAGES];
    struct mr_stage_metric metrics[MAX_STAGES][MAX_METRICS + 1]; /* ended by one with no name */
    struct mr_latency latency;
    unsigned source_count, sink_count, stage_count;
};

static void take_metrics(const mr_pipeline *pipeline, unsigned stage, struct mr_stage_metric *out)
{
    for (unsigned i = 0; i < MAX_METRICS; i++) {
        out[i].struct_size = sizeof *out;
        if (mr_stage_metric(pipeline, stage, i, &out[i]) < 0)
            return;
    }
}

static int take_counts(const mr_pipeline *pipeline, struct counts *out)
{
    for (unsigned i = 0; i < MAX_ENDPOINTS && out->source_count == i; i++) {
        out->sources[i].struct_size = sizeof *out->sources;
        out->source_count += mr_source_counters(pipeline, i, &out->sources[i]) == 0;
    }
    for (unsigned i = 0; i < MAX_ENDPOINTS && out->sink_count == i; i++) {
        out->sinks[i].struct_size = sizeof *out->sinks;
        out->sink_count += mr_sink_counters(pipeline, i, &out->sinks[i]) == 0;
    }
    for (unsigned i = 0; i < MAX_STAGES && out->stage_count == i; i++) {
        out->stages[i].struct_size = sizeof *out->stages;
        out->stage_count += mr_stage_counters(pipeline, i, &out->stages[i]) == 0;
        take_metrics(pipeline, i, out->metrics[i]);
    }
    out->whole.struct_size = sizeof out->whole;
    out->latency.struct_size = sizeof out->latency;
    int rc = mr_pipeline_latency(pipeline, &out->latency);
    if (rc < 0)
        return rc;
    return mr_pipeline_counters(pipeline, &out->whole);
}

static PyObject *list_sources(const struct counts *counts)
{
    PyObject *rows = PyTuple_New(counts->source_count);
    for (unsigned i = 0; rows && i < counts->source_count; i++) {
        const struct mr_source_counters *c = &counts->sources[i];
        PyObject *row = Py_BuildValue(
            "NKKKKKKKKKdKKNN", decode(c->name), c->accepted, c->refused, c->dropped, c->lost,
            c->read_bytes, c->total_bytes, c->overflowed, c->in_stages, c->in_sinks, c->fill,
            c->losses, c->peers, PyBool_FromLong(c->is_finite), PyBool_FromLong(c->has_ended));
        if (!row || PyTuple_SetItem(rows, i, row) < 0)
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *list_sinks(const struct counts *counts)
{
    PyObject *rows = PyTuple_New(counts->sink_count);
    for (unsigned i = 0; rows && i < counts->sink_count; i++) {
        const struct mr_sink_counters *c = &counts->sinks[i];
        PyObject *row =
            Py_BuildValue("NKKKKNKK", decode(c->name), c->sent, c->dropped, c->lost, c->backlog,
                          PyBool_FromLong(c->takes_dead_letters != 0), c->losses, c->peers);
        if (!row || PyTuple_SetItem(rows, i, row) < 0)
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *map_metrics(const struct mr_stage_metric *metric)
{
    PyObject *metrics = PyDict_New();
    for (; metrics && metric->name; metric++) {
        PyObject *value = metric->is_gauge ? PyFloat_FromDouble(metric->value)
                                           : PyLong_FromUnsignedLongLong(metric->count);
        if (!value || PyDict_SetItemString(metrics, metric->name, value) < 0)
            Py_CLEAR(metrics);
        Py_XDECREF(value);
    }
    return metrics;
}

static PyObject *list_stages(const struct counts *counts)
{
    PyObject *rows = PyTuple_New(counts->stage_count);
    for (unsigned i = 0; rows && i < counts->stage_count; i++) {
        const struct mr_stage_counters *c = &counts->stages[i];
        PyObject *row =
            Py_BuildValue("NKKKNKKKKN", decode(c->name), c->passed, c->filtered, c->failed,
                          PyBool_FromLong(c->resident), c->heartbeat_age_ns, c->updates,
                          c->refused_updates, c->left_over, map_metrics(counts->metrics[i]));
        if (!row || PyTuple_SetItem(rows, i, row) < 0)
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *list_buckets(const struct mr_latency *latency)
{
    PyObject *buckets = PyTuple_New(MR_LATENCY_BUCKETS);
    for (unsigned i = 0; buckets && i < MR_LATENCY_BUCKETS; i++) {
        PyObject *count = PyLong_FromUnsignedLongLong(latency->buckets[i]);
        if (!count || PyTuple_SetItem(buckets, i, count) < 0)
            Py_CLEAR(buckets);
    }
    return buckets;
}

PyObject *handle_counters(PyObject *handle, PyObject *unused)
{
    (void)unused;
    struct call call;
    struct counts counts = {0};
    int rc;
    if (!call_enter(&call, handle))
        return NULL;
    if (call.core->life == STARTED) {
        rc = take_counts(call.core->pipeline, &counts);
    } else {
        PyThreadState *thread = begin_control(call.core, &rc);
        if (rc >= 0)
            rc = take_counts(call.core->pipeline, &counts);
        end_control(call.core, thread);
    }
    if (rc < 0)
        return call_leave(&call, rc, NULL);
    const struct mr_counters *c = &counts.whole;
    return call_leave(&call, 0,
                      Py_BuildValue("(KKKKKKKKN)NNNNK", c->accepted, c->passed, c->filtered,
                                    c->dropped, c->failed, c->refused, c->launches, c->pinned_bytes,
                                    PyBool_FromLong(c->resident != 0), list_sources(&counts),
                                    list_sinks(&counts), list_stages(&counts),
                                    list_buckets(&counts.latency), c->attached));
}

PyObject *handle_losses(PyObject *handle, PyObject *unused)
{
    (void)unused;
    struct call call;
    if (!call_enter(&call, handle))
        return NULL;
    PyObject *rows = PyList_New(0);
    struct mr_loss loss = {.struct_size = sizeof loss};
    bool is_started = call.core->life == STARTED;
    for (unsigned i = 0; rows && is_started && mr_pipeline_loss(call.core->pipeline, i, &loss) == 0;
         i++) {
        PyObject *row =
            Py_BuildValue("NKKN", decode(loss.name), loss.count, loss.times, decode(loss.text));
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return call_leave(&call, 0, rows);
}
