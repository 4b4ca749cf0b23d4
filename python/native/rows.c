/* Pipeline.apply(): one thread writes an array's rows, and copies their outputs into another array.
 *
 * The reader takes outputs alone, which is the library's quickest way to lend. So a row with no
 * output shows as a gap in the sequence numbers, or as a reader that has passed all rows early. */
#include "native.h"

#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define ROW_TAG 1         /* what a stage flushes has the tag 0 */
#define WAIT_MS 10        /* a row with no output does not end a wait */
#define SLICE_NS 50000000 /* between looks for Ctrl-C */

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define LEAST_PREFAULT_BYTES (4 * HUGE_PAGE_BYTES)
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* a kernel before Linux 5.14 refuses it, which does no harm */
#endif

/* As in _apply.py. Failures are negative. */
enum outcome { UNFINISHED, FINISHED, NEEDS_RESULTS, MISSING, EXTRA, MISFIT };

struct job {
    mr_pipeline *pipeline;
    struct end *end;
    Py_buffer rows, results; /* either may be zeroed */
    uint64_t first;          /* the sequence number of the call's first row */
    uint64_t taken;          /* rows whose outputs are in the results */
    uint64_t next_row;       /* in `rows` */
    bool is_last;            /* no rows follow these */
    size_t odd_bytes;        /* of the output that has stopped the job */
};

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static size_t row_count(const Py_buffer *array)
{
    return array->obj ? (size_t)array->shape[0] : 0;
}

static size_t row_bytes(const Py_buffer *array)
{
    return array->obj ? (size_t)(array->shape[1] * array->itemsize) : 0;
}

/* ---- Writing ---- */

/* Returns how many rows the next burst has, and fills in what they share. */
static size_t prepare_burst(const struct job *job, struct mr_message *burst)
{
    size_t size = row_bytes(&job->rows), count = 0;
    for (; count < BURST && count < row_count(&job->rows) && count * size < BURST_BYTES; count++)
        burst[count] = (struct mr_message){.size = size, .tag = ROW_TAG};
    return count;
}

static int write_rows(struct job *job, struct mr_message *burst, size_t count, int timeout_ms)
{
    const char *start = job->rows.buf;
    const Py_ssize_t stride = job->rows.strides[0], from = (Py_ssize_t)job->next_row;
    if (count > row_count(&job->rows) - job->next_row)
        count = row_count(&job->rows) - job->next_row;
    for (size_t i = 0; i < count; i++)
        burst[i].data = start + (from + (Py_ssize_t)i) * stride;
    int rc = mr_writer_write(job->end->writer, burst, count, timeout_ms);
    if (rc < 0)
        return rc == MR_EAGAIN ? 0 : rc;
    job->next_row += (uint64_t)rc;
    job->end->accepted += (uint64_t)rc;
    return rc;
}

/* ---- Reading ---- */

/* Whether every row has its verdict, and the reader has released them all. */
static bool has_passed_all(const struct job *job)
{
    struct mr_source_counters source = {.struct_size = sizeof source};
    struct mr_sink_counters sink = {.struct_size = sizeof sink};
    return mr_source_counters(job->pipeline, 0, &source) == 0 && source.in_stages == 0 &&
           mr_sink_counters(job->pipeline, job->end->sink_index, &sink) == 0 && sink.backlog == 0;
}

static enum outcome judge(struct job *job, const struct mr_message *output)
{
    job->odd_bytes = output->size;
    if (output->tag != ROW_TAG || output->sequence < job->first + job->taken)
        return EXTRA;
    if (output->sequence > job->first + job->taken)
        return MISSING;
    return job->results.obj ? MISFIT : NEEDS_RESULTS;
}

/* Copies what is borrowed into the results, with one call for outputs that lie side by side. An
 * output that is not the next row's stays borrowed. */
static enum outcome copy_outputs(struct job *job)
{
    struct end *end = job->end;
    const size_t size = row_bytes(&job->results);
    const uint64_t limit = job->first + row_count(&job->results);
    const struct mr_message *output = end->borrowed + end->copied;
    const struct mr_message *last = end->borrowed + end->borrowed_count;
    for (uint64_t sequence = job->first + job->taken; output < last;) {
        const char *start = output->data, *next = start;
        const struct mr_message *run = output;
        for (; output < last && sequence < limit; output++, sequence++, next += size)
            if (output->data != next || output->sequence != sequence || output->size != size ||
                output->tag != ROW_TAG)
                break;
        if (output == run)
            return judge(job, output);
        if (size)
            memcpy((char *)job->results.buf + job->taken * size, start, (size_t)(next - start));
        job->taken += (uint64_t)(output - run);
        end->copied += (int)(output - run);
    }
    mr_reader_release(end->reader);
    return UNFINISHED;
}

/* ---- The loops ---- */

/* It reads whenever there is something to read, so few rows are in flight unless the stages are
 * slow, and those that are stay in the cache. */
static int exchange(struct job *job)
{
    struct mr_message burst[BURST];
    const size_t burst_count = prepare_burst(job, burst);
    const uint64_t deadline_ns = now_ns() + SLICE_NS;
    do {
        int written = 0;
        if (job->next_row < row_count(&job->rows)) {
            /* With no output to wait for, only another sink can be in the way. */
            bool is_idle = job->first + job->taken == job->end->accepted;
            written = write_rows(job, burst, burst_count, is_idle ? WAIT_MS : 0);
            if (written < 0)
                return written;
        } else if (!job->is_last) {
            return UNFINISHED;
        }
        int borrowed = end_borrow(job->end, BURST, written ? 0 : WAIT_MS);
        for (; borrowed > 0; borrowed = end_borrow(job->end, BURST, 0)) {
            enum outcome outcome = copy_outputs(job);
            if (outcome != UNFINISHED)
                return (int)outcome;
            if (borrowed < BURST)
                break;
        }
        if (borrowed < 0)
            return borrowed;
        bool is_owed = job->first + job->taken < job->end->accepted;
        if (is_owed && !written && !borrowed && has_passed_all(job))
            return MISSING;
        /* The last row may have a second output. */
        if (!is_owed && job->is_last && job->next_row == row_count(&job->rows) &&
            has_passed_all(job))
            return FINISHED;
    } while (now_ns() < deadline_ns);
    return UNFINISHED;
}

/* The kernel zeroes each new page of the results, which can take as long as all the rest. */
struct prefault {
    char *next;
    size_t pages;
    atomic_bool is_ending;
};

static void *prefault(void *argument)
{
    struct prefault *range = argument;
    for (; range->pages && !range->is_ending; range->pages--, range->next += HUGE_PAGE_BYTES)
        if (madvise(range->next, HUGE_PAGE_BYTES, MADV_POPULATE_WRITE) < 0)
            break;
    return NULL;
}

static int exchange_with_prefault(struct job *job)
{
    size_t size = row_bytes(&job->results), done = job->taken * size;
    size_t left = (size_t)job->results.len - done;
    if (left < LEAST_PREFAULT_BYTES || row_count(&job->rows) * size < LEAST_PREFAULT_BYTES)
        return exchange(job);
    char *start = (char *)job->results.buf + done;
    size_t gap = HUGE_PAGE_BYTES - (uintptr_t)start % HUGE_PAGE_BYTES;
    struct prefault range = {.next = start + gap, .pages = (left - gap) / HUGE_PAGE_BYTES};
    pthread_t thread;
    if (pthread_create(&thread, NULL, prefault, &range) != 0)
        return exchange(job);
    int rc = exchange(job);
    range.is_ending = true;
    pthread_join(thread, NULL);
    return rc;
}

static int discard(struct job *job)
{
    for (const uint64_t deadline_ns = now_ns() + SLICE_NS; now_ns() < deadline_ns;) {
        job->end->copied = job->end->borrowed_count;
        mr_reader_release(job->end->reader);
        if (has_passed_all(job))
            return FINISHED;
        int rc = end_borrow(job->end, BURST, WAIT_MS);
        if (rc < 0)
            return rc;
    }
    return UNFINISHED;
}

/* ---- The calls ---- */

static PyObject *run(PyObject *handle, struct job *job, int (*loop)(struct job *))
{
    struct call call;
    if (!call_enter_end(&call, handle, ROWS_END))
        return NULL;
    job->pipeline = call.core->pipeline;
    job->end = call.end;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = core_start(call.core);
    pthread_mutex_lock(&call.end->mutex);
    if (rc == 0)
        rc = loop(job);
    uint64_t accepted = call.end->accepted;
    pthread_mutex_unlock(&call.end->mutex);
    PyEval_RestoreThread(thread);
    return call_leave(&call, rc,
                      Py_BuildValue("iKKn", rc, accepted, job->taken, (Py_ssize_t)job->odd_bytes));
}

/* None leaves the buffer zeroed. */
static bool view_rows(PyObject *array, int flags, Py_buffer *out)
{
    if (array == Py_None)
        return true;
    if (PyObject_GetBuffer(array, out, flags) < 0)
        return false;
    if (out->ndim == 2 && (out->len == 0 || out->shape[1] == 1 || out->strides[1] == out->itemsize))
        return true;
    raise_error(MR_EINVAL, "the array needs two dimensions, and contiguous rows");
    return false;
}

PyObject *handle_exchange_rows(PyObject *handle, PyObject *arguments)
{
    struct job job = {0};
    PyObject *rows, *results, *result = NULL;
    int is_last;
    if (!PyArg_ParseTuple(arguments, "OpOKK", &rows, &is_last, &results, &job.first, &job.taken))
        return NULL;
    job.is_last = is_last;
    if (view_rows(rows, PyBUF_STRIDES, &job.rows) &&
        view_rows(results, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE, &job.results))
        result = run(handle, &job, exchange_with_prefault);
    PyBuffer_Release(&job.rows);
    PyBuffer_Release(&job.results);
    return result;
}

PyObject *handle_discard_rows(PyObject *handle, PyObject *unused)
{
    (void)unused;
    struct job job = {0};
    return run(handle, &job, discard);
}
