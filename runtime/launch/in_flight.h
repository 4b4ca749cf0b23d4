/* Which messages the stages hold. Each group writes its message into a table in device memory
 * before it calls its stage. A stage that never returns cannot report, so the launcher copies the
 * table. */
#ifndef MILLRACE_RUNTIME_LAUNCH_IN_FLIGHT_H
#define MILLRACE_RUNTIME_LAUNCH_IN_FLIGHT_H

#include <runtime/backend/arena.h>

struct mr_device_context;
struct mr_path;
struct mr_residency;

/* One device's. */
struct mr_in_flight_table {
    uint64_t *on_device, *copy;
    size_t ends[MR_MAX_HOPS]; /* of each hop's words */
    struct mr_mark *mark;     /* the end of the latest copy */
};

/* For copies of all a pipeline's tables. One is out at a time. */
struct mr_in_flight_requests {
    _Atomic uint64_t asked, answered;
    uint64_t taken; /* the asker's */
    uint64_t begun; /* the launcher's */
};

/* The messages of one queue that one stage holds. */
struct mr_held {
    uint32_t queue, count;
    uint64_t first, last;
};

/* Once the launches have their blocks. Needs the kernels quiesced. */
int mr_in_flight_prepare(struct mr_residency *residency, struct mr_device_context *context,
                         struct mr_arena *arena);

/* The launcher's part. Returns when it next needs a look, or MR_NEVER. */
uint64_t mr_in_flight_serve(struct mr_residency *residency);

/* These two are for one thread, and neither waits. No answer comes while the launcher is held up,
 * or after a fault of a device. If one has come, the second fills held[hop] for every stage, with
 * the lowest queue that it works on. */
void mr_in_flight_ask(struct mr_residency *residency);
bool mr_in_flight_take(struct mr_residency *residency, struct mr_held held[MR_MAX_HOPS]);

/* Writes such as "message number 7 of source 0". */
void mr_held_describe(const struct mr_path *path, struct mr_held held, char *text, size_t size);

#endif
