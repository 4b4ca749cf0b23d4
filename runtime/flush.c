/* The end of the stream, for stages that flush. It travels in a lane of its own, as one marker for
 * each source, once every other lane has been closed and delivered. So it needs nothing from a
 * writer's thread, and always has room. */
#include "step.h"
#include "writer.h"

#include <kernels/room.h>

#include <inttypes.h>

#define LEAST_RING_BYTES 16384U
#define MAX_RING_BYTES (1U << 30)

int mr_flush_prepare(mr_pipeline *pipeline)
{
    bool is_needed = false;
    pipeline->source_count = pipeline->writer_count;
    for (uint32_t i = 0; i < pipeline->step_count; i++)
        is_needed |= pipeline->steps[i]->stage->info->has_flush;
    if (!is_needed)
        return 0;
    uint64_t room = mr_shape_after(pipeline->bounds, pipeline->step_count, 0, 0).room_bytes;
    uint64_t ring_bytes = LEAST_RING_BYTES;
    while (ring_bytes < room * mr_max(pipeline->source_count, 4))
        ring_bytes *= 2;
    if (ring_bytes > MAX_RING_BYTES)
        return mr_fail(MR_EINVAL,
                       "the stages' bounds let a flush make %" PRIu64
                       " bytes for each source, which is too much",
                       room);
    if (pipeline->source_count == MR_MAX_LANES)
        return mr_fail(MR_EINVAL, "a stage that flushes allows %d sources", MR_MAX_LANES - 1);
    mr_writer *writer;
    int rc = mr_writer_open(pipeline, &writer);
    if (rc == 0) {
        writer->is_for_source = true;
        writer->lane.shared.ring_bytes = (uint32_t)ring_bytes;
    }
    return rc;
}

bool mr_flush_is_awaited(mr_pipeline *pipeline)
{
    if (pipeline->source_count == pipeline->writer_count || pipeline->open_lanes != 1)
        return false;
    mr_writer *writer = pipeline->writers[pipeline->source_count];
    struct mr_progress progress = mr_pipeline_progress(pipeline);
    if (progress.delivered < progress.accepted)
        return true;
    for (uint32_t source = 0; source < pipeline->source_count; source++)
        mr_writer_mark_end(writer, source);
    mr_writer_close(writer);
    return true;
}
