/* A server's guests: the lanes that it lends to other processes.
 *
 * A guest can write all of its lane's host memory, so the server believes only what the kernels
 * put in the lane's receipt. */
#ifndef MILLRACE_RUNTIME_SHM_GUEST_H
#define MILLRACE_RUNTIME_SHM_GUEST_H

#include "region.h"
#include "wire.h"

#include <runtime/cursor.h>

#define MR_GUEST_BYTES (UINT64_C(4) << 20) /* the default limit of a message */

struct mr_guest {
    uint32_t index; /* of its lane */
    struct mr_lane lane;
    struct mr_region shared, exported;
    bool is_pinned;
    size_t device_size;
    struct mr_account account; /* as it starts */
};

/* The lobby's thread changes `present` only with both the keeper's hold and the mutex. */
struct mr_guests {
    uint64_t max_bytes; /* 0 unless the pipeline serves guests */
    uint32_t first_lane, capacity;
    bool may_share_state;
    pthread_mutex_t mutex;
    struct mr_guest *present[MR_MAX_LANES];
    struct mr_guest *stranded; /* never got in, and could not be freed for want of the hold */
    struct mr_tally departed;  /* its sequence counts what was admitted */
    _Atomic uint64_t pinned_bytes;
    atomic_bool are_drained;
};

/* Refuses stages that cannot serve guests, and sets aside the lanes after all others. */
int mr_guests_prepare(mr_pipeline *pipeline);

/* Makes a lane, and puts it in the plan. It fills in the welcome's sizes, and its descriptors,
 * which the caller closes even after a failure. */
int mr_guest_admit(mr_pipeline *pipeline, const struct mr_hello *hello, struct mr_welcome *welcome,
                   int fds[MR_WIRE_FDS], struct mr_guest **out);

/* Takes the lane out of the plan and frees it. Returns false if it still has work in flight. */
bool mr_guest_remove(mr_pipeline *pipeline, struct mr_guest *guest);

/* Closes the account of the lane's last guest, and opens one for `guest`, which may be NULL. Needs
 * the keeper's hold. */
void mr_guests_set_lane(mr_pipeline *pipeline, uint32_t lane, struct mr_guest *guest);

/* Abandons its messages below `count`. */
void mr_guest_cancel(mr_pipeline *pipeline, const struct mr_guest *guest, uint64_t count);

/* Admits no more of its messages. */
void mr_guest_shut_out(mr_pipeline *pipeline, const struct mr_guest *guest);

/* The counts of a lane's receipt; its sequence is what was admitted. Any thread; safe in a signal
 * handler. */
struct mr_tally mr_guest_tally(const mr_pipeline *pipeline, uint32_t lane);
uint64_t mr_guest_finished(const mr_pipeline *pipeline, uint32_t lane);
bool mr_guest_is_barred(const mr_pipeline *pipeline, const struct mr_guest *guest);

static inline struct mr_porch *mr_guest_porch(const struct mr_guest *guest)
{
    return guest->shared.memory;
}

/* Of all guests, past and present. Any thread. */
struct mr_tally mr_guests_tally(const mr_pipeline *pipeline, uint32_t *present);

/* The keeper's. The first adds what the guests say that they have written to *accepted, and
 * returns whether any is owed a verdict. */
bool mr_guests_are_owed(const mr_pipeline *pipeline, uint64_t *accepted);
void mr_guests_tell_parking(const mr_pipeline *pipeline, bool is_parked);

/* Needs the keeper's hold. */
void mr_guests_free(mr_pipeline *pipeline);

#endif
