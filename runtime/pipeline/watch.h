/* What the monitor remembers from look to look, and what it concludes from that. */
#ifndef MILLRACE_RUNTIME_PIPELINE_WATCH_H
#define MILLRACE_RUNTIME_PIPELINE_WATCH_H

#include "pipeline.h"

#include <runtime/queue/occupancy.h>

#define MR_TIGHT_FILL 0.5 /* a ring that is fuller may have no space for the next message */

/* How long something with work to do has stood still. */
struct mr_standstill {
    uint64_t position, still_ns;
};

/* What the in-flight table last showed, while `queue` stood at `position`. */
struct mr_holder {
    uint32_t hop; /* or 0 */
    struct mr_held held;
    uint32_t queue;
    uint64_t position;
};

struct mr_watch {
    uint64_t looked_ns, caught_up_ns;
    uint64_t step_ns; /* since the look before */
    struct mr_occupancy queues[MR_MAX_QUEUES], queues_before[MR_MAX_QUEUES];
    bool is_quiet; /* no message is in a queue, or has been since the look before */

    /* The in-flight table is asked for at one look, and is there by the next if at all. */
    bool wants_held, has_held;
    struct mr_held held[MR_MAX_HOPS];

    /* For stalls: */
    uint64_t asked_ns; /* for the in-flight table */
    struct mr_standstill in_stages[MR_MAX_QUEUES], in_sinks[MR_MAX_READERS], on_device;
    uint64_t next_note_ns[MR_AT_DEVICE + 1];
    struct mr_holder holder;
    bool has_noted;
    char note[600]; /* for the log, once the finding is out */

    /* For the bottleneck, votes that fade: */
    uint64_t voted_ns; /* when it last asked for the in-flight table */
    uint32_t for_sources, for_stages, for_sink[MR_MAX_READERS], for_stage[MR_MAX_STAGES];
};

/* Both revise `health`, which holds the finding of the look before. The first returns whether there
 * is a stall, and leaves a note of one's beginning and end. */
bool mr_find_stall(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health);
void mr_find_bottleneck(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health);

void mr_blame(struct mr_health *health, enum mr_bottleneck bottleneck, uint32_t index,
              const char *format, ...) MR_PRINTF(4);

#endif
