/* Which messages the stages hold. Each group signs a roster in device memory before it calls its
 * stage. A stage that never returns cannot report, so the launcher copies the roster on request. */
#ifndef MILLRACE_RUNTIME_LAUNCH_IN_FLIGHT_H
#define MILLRACE_RUNTIME_LAUNCH_IN_FLIGHT_H

#include <runtime/backend/backend.h>

struct mr_seat;

/* One device's. */
struct mr_roster {
    uint64_t *on_device, *copy;
    size_t ends[MR_MAX_HOPS]; /* of each hop's words */
    struct mr_mark *mark;     /* the end of the latest copy */
};

/* The requests for a copy of all a pipeline's rosters. */
struct mr_roll_call {
    pthread_mutex_t mutex; /* of the one who asks */
    _Atomic uint64_t asked, answered;
    uint64_t begun; /* the launcher's alone: the request that copies are being made for */
};

/* The messages of one queue that one stage holds. */
struct mr_held {
    uint32_t lane, count;
    uint64_t first, last;
};

/* Once the launches have their blocks. Needs the kernels quiesced. */
int mr_roster_prepare(mr_pipeline *pipeline, struct mr_seat *seat);

/* The launcher's part. Returns when it next needs a look, or MR_NEVER. */
uint64_t mr_roster_serve(mr_pipeline *pipeline);

/* Fills held[hop] for every stage, with the lowest queue that it works on, on any device. It waits
 * 200 ms at most, and returns false if the launcher is held up or a device has faulted. Any thread.
 */
bool mr_roster_call(mr_pipeline *pipeline, struct mr_held held[MR_MAX_HOPS]);

/* Writes such as "message number 7 of source 0". */
void mr_held_describe(const mr_pipeline *pipeline, struct mr_held held, char *text, size_t size);

#endif
