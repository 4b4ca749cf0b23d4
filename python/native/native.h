/* millrace._native: the library's calls, made safe for any Python thread.
 *
 * No call here waits for messages or for space for more than a moment: the Python layer does that,
 * on the descriptors. No mutex is ever waited for with the GIL, unless its holders never need it.
 */
#ifndef MILLRACE_PYTHON_NATIVE_H
#define MILLRACE_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <millrace/millrace.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#define BURST 256 /* messages that one call writes, or copies out */
#define BURST_BYTES (4U << 20)

/* ---- core.c: a pipeline's life, with no Python in it ---- */

/* A failure of ours, beside the library's MR_E*. */
#define START_HAS_FAILED (-100)

/* The name of apply()'s end. It has no descriptor, since keeping one ready takes system calls. */
#define ROWS_END (-1)

/* A writer or a reader, or for apply() both. */
struct end {
    struct end *next;
    int fd; /* the library's descriptor, which also serves as the end's name */
    pthread_mutex_t mutex;
    mr_writer *writer;
    mr_reader *reader;

    struct mr_message borrowed[BURST]; /* of a host reader: those from `copied` on are still owed */
    int borrowed_count, copied;
    struct loan *oldest, *newest; /* of a reader on the device */
    uint64_t accepted;            /* for apply(): its writer's rows so far */
    unsigned sink_index;          /* and its reader's place among the sinks */
};

enum life { CONFIGURING, STARTED, FAILED };

/* The pipeline lives while its handle is open, a call is in it, or a loan is held. */
struct core {
    mr_pipeline *pipeline;
    atomic_uint users, calls;
    _Atomic enum life life;
    pthread_mutex_t control; /* for setting up, and for updates */
    struct end *ends;        /* added to under the GIL */
    unsigned generation;     /* of the process that made it */
    int notes_fd;
    atomic_uint unsent_notes;
};

/* Tells this process from those that it forks. Returns an errno. */
int core_watch_forks(void);
bool core_is_inherited(const struct core *core);

/* Gives `core`, which is zeroed, its pipeline and one user. Notes go to the socket `notes_fd`. */
int core_open(struct core *core, struct mr_options *options, int notes_fd);

/* Starts the pipeline, unless that is done. */
int core_start(struct core *core);

/* Gives up the handle's use. */
void core_close(struct core *core);

/* Gives up one use. The last destroys the pipeline. */
void core_drop(struct core *core);

/* ---- handle.c ---- */

struct handle {
    PyObject base;
    struct core *core; /* NULL once closed */
};

/* A call into a pipeline, which keeps it alive. */
struct call {
    struct core *core;
    struct end *end;
};

/* Both return false with an exception set. The second also finds the end with that descriptor. */
bool call_enter(struct call *call, PyObject *handle);
bool call_enter_end(struct call *call, PyObject *handle, int fd);

/* Returns `result`, or raises the library's failure if `rc` is one. */
PyObject *call_leave(struct call *call, int rc, PyObject *result);

extern PyType_Spec handle_spec;

/* ---- control.c and counters.c ---- */

/* Leaves the GIL, and keeps other threads from setting up. Returns a failure in *rc. */
PyThreadState *begin_control(struct core *core, int *rc);
void end_control(struct core *core, PyThreadState *thread);

PyObject *handle_add(PyObject *handle, PyObject *arguments);
PyObject *handle_open_writer(PyObject *handle, PyObject *arguments);
PyObject *handle_register(PyObject *handle, PyObject *arguments);
PyObject *handle_writer_element(PyObject *handle, PyObject *arguments);
PyObject *handle_check_shape(PyObject *handle, PyObject *arguments);
PyObject *handle_open_reader(PyObject *handle, PyObject *arguments);
PyObject *handle_open_rows(PyObject *handle, PyObject *arguments);
PyObject *handle_reader_format(PyObject *handle, PyObject *arguments);
PyObject *handle_start(PyObject *handle, PyObject *unused);
PyObject *handle_update(PyObject *handle, PyObject *arguments);
PyObject *handle_order(PyObject *handle, PyObject *arguments);
PyObject *handle_wait(PyObject *handle, PyObject *arguments);
PyObject *handle_counters(PyObject *handle, PyObject *unused);
PyObject *handle_losses(PyObject *handle, PyObject *unused);

/* ---- module.c ---- */

/* Raises the exception for an MR_E*, and returns NULL. */
PyObject *raise_error(int code, const char *message);
PyObject *raise_last_error(int code);
PyObject *raise_inherited(void);

/* The library's text may hold any bytes, since it quotes paths. */
PyObject *decode(const char *text);

PyObject *none(void);

extern PyTypeObject *loan_type;

/* ---- write.c, read.c, rows.c and batch.c ---- */

/* Fills end->borrowed, unless some of it is still owed. Returns how many are, or a failure. */
int end_borrow(struct end *end, size_t capacity, int timeout_ms);

PyObject *flatten(PyObject *module, PyObject *buffer);
PyObject *handle_write(PyObject *handle, PyObject *arguments);
PyObject *handle_close_writer(PyObject *handle, PyObject *arguments);
PyObject *handle_read(PyObject *handle, PyObject *arguments);
PyObject *handle_exchange_rows(PyObject *handle, PyObject *arguments);
PyObject *handle_discard_rows(PyObject *handle, PyObject *unused);
PyObject *handle_borrow(PyObject *handle, PyObject *arguments);
PyObject *handle_count_loans(PyObject *handle, PyObject *arguments);

extern PyType_Spec loan_spec;

#endif
