/* A server's sessions: the queues that it lends to other processes.
 *
 * A session can write all of its queue's host memory, so the server believes only what the kernels
 * put in the queue's receipt. */
#ifndef MILLRACE_RUNTIME_SHM_SESSION_H
#define MILLRACE_RUNTIME_SHM_SESSION_H

#include "wire.h"
#include <runtime/base/region.h>

#include <runtime/queue/cursor.h>

#define MR_SESSION_BYTES (UINT64_C(4) << 20) /* the default limit of a message */

struct mr_session {
    uint32_t index; /* of its queue */
    struct mr_lane lane;
    struct mr_region shared, exported;
    bool is_pinned;
    size_t device_size;
    struct mr_account account; /* as it starts */
};

/* The lobby's thread changes `present` only with both the kernels quiesced and the mutex. */
struct mr_sessions {
    uint64_t max_bytes; /* 0 unless the pipeline serves sessions */
    uint32_t first_lane, capacity;
    bool may_share_state;
    pthread_mutex_t mutex;
    struct mr_session *present[MR_MAX_QUEUES];
    struct mr_session *stranded; /* never got in, and could not be freed for want of the hold */
    struct mr_tally departed;    /* its sequence counts what was admitted */
    _Atomic uint64_t pinned_bytes;
    atomic_bool are_drained;
};

/* Refuses stages that cannot serve sessions, and sets aside the queues after all others. */
int mr_sessions_prepare(mr_pipeline *pipeline);

/* Makes a queue, and puts it in the plan. It fills in the reply's sizes, and its descriptors,
 * which the caller closes even after a failure. */
int mr_session_admit(mr_pipeline *pipeline, const struct mr_hello *hello, struct mr_reply *reply,
                     int fds[MR_WIRE_FDS], struct mr_session **out);

/* Takes the queue out of the plan and frees it. Returns false if it still has work in flight. */
bool mr_session_remove(mr_pipeline *pipeline, struct mr_session *session);

/* Closes the account of the queue's last session, and opens one for `session`, which may be NULL.
 * Needs the kernels quiesced. */
void mr_sessions_set_lane(mr_pipeline *pipeline, uint32_t lane, struct mr_session *session);

/* Abandons its messages below `count`. */
void mr_session_cancel(mr_pipeline *pipeline, const struct mr_session *session, uint64_t count);

/* Admits no more of its messages. */
void mr_session_shut_out(mr_pipeline *pipeline, const struct mr_session *session);

/* The counts of a queue's receipt; its sequence is what was admitted. Any thread; safe in a signal
 * handler. */
struct mr_tally mr_session_tally(const mr_pipeline *pipeline, uint32_t lane);
uint64_t mr_session_finished(const mr_pipeline *pipeline, uint32_t lane);
bool mr_session_is_barred(const mr_pipeline *pipeline, const struct mr_session *session);

static inline struct mr_porch *mr_session_porch(const struct mr_session *session)
{
    return session->shared.memory;
}

/* Of all sessions, past and present. Any thread. */
struct mr_tally mr_sessions_tally(const mr_pipeline *pipeline, uint32_t *present);

/* The launcher's. The first adds what the sessions say that they have written to *accepted, and
 * returns whether any is owed a verdict. */
bool mr_sessions_are_owed(const mr_pipeline *pipeline, uint64_t *accepted);
void mr_sessions_tell_parking(const mr_pipeline *pipeline, bool is_parked);

/* Needs the kernels quiesced. */
void mr_sessions_free(mr_pipeline *pipeline);

#endif
