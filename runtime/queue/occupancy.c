#include "occupancy.h"

#include "reader.h"
#include "writer.h"

#define TRIES 8

static double larger(double one, double other)
{
    return one > other ? one : other;
}

/* The writer reuses a descriptor once it is released, so the caller checks that neither was. That
 * spares the stream from posting its positions. */
__attribute__((no_sanitize("thread"), noinline)) static double
fill_by_bytes(const struct mr_lane *lane, uint64_t from, uint64_t end)
{
    struct mr_descriptor first = mr_descriptor_of(lane, from),
                         last = mr_descriptor_of(lane, end - 1);
    if (first.large && last.large)
        return (double)(end - from) / MR_LARGE_SLOTS;
    uint32_t bytes = last.at + (last.large ? 0 : last.size) - first.at;
    uint32_t rooms = first.large || last.large ? 0 : last.room_at - first.room_at;
    return (double)mr_max(bytes, rooms) / lane->ring_bytes;
}

struct mr_occupancy mr_lane_level(const mr_writer *writer)
{
    const mr_pipeline *pipeline = writer->pipeline;
    const struct mr_lane *lane = &writer->lane.shared;
    struct mr_occupancy level = {0};
    for (unsigned try = 0; try < TRIES && pipeline->phase != MR_CONFIGURING; try++) {
        level.released = mr_writer_released(writer);
        level.delivered = mr_max(mr_lane_delivered(&writer->lane), level.released);
        level.accepted = mr_lane_accepted(&writer->lane);
        if (pipeline->phase >= MR_SEALED)
            level.delivered = level.accepted; /* the rest are dropped */
        if (level.released == level.accepted)
            return (struct mr_occupancy){level.released, level.released, level.released, 0};
        double by_bytes = fill_by_bytes(lane, level.released, level.accepted);
        level.fill = (double)(level.accepted - level.released) / (lane->entry_mask + 1);
        if (mr_writer_released(writer) == level.released) {
            level.fill = larger(level.fill, by_bytes);
            break;
        }
    }
    if (level.fill > 1 || pipeline->pool.first_waiter == writer)
        level.fill = 1;
    return level;
}

uint64_t mr_reader_released(const mr_reader *reader)
{
    uint64_t released = 0;
    for (uint32_t i = 0; i < reader->pipeline->writer_count; i++)
        released += reader->posts[i].released;
    return released;
}

uint64_t mr_reader_backlog(const mr_reader *reader)
{
    if (reader->pipeline->phase == MR_CONFIGURING)
        return 0;
    uint64_t delivered = mr_pipeline_progress(reader->pipeline).delivered;
    return delivered - mr_min(delivered, mr_reader_released(reader));
}
