#include "occupancy.h"

#include <math.h>

#define TRIES 8

/* The writer reuses a descriptor once it is released, so the caller checks that neither was. That
 * spares the stream from posting its positions. */
__attribute__((no_sanitize("thread"), noinline)) static double
fill_by_bytes(const mr_writer *writer, uint64_t from, uint64_t end)
{
    struct mr_place oldest = mr_writer_find(writer, from), newest = mr_writer_find(writer, --end);
    while (newest.queue != oldest.queue && end > from)
        newest = mr_writer_find(writer, --end);
    const struct mr_descriptor *first = mr_place_descriptor(oldest);
    const struct mr_descriptor *last = mr_place_descriptor(newest);
    uint32_t bytes = last->at + (last->is_pooled ? 0 : last->size) - first->at;
    if (!first->is_pooled && !last->is_pooled)
        bytes = (uint32_t)mr_max(bytes, last->output_at - first->output_at);
    return (double)bytes / writer->ring_bytes;
}

struct mr_occupancy mr_writer_occupancy(mr_writer *writer)
{
    const struct mr_path *path = writer->path;
    struct mr_occupancy now = {0};
    for (unsigned try = 0; try < TRIES && path->run->phase != MR_CONFIGURING; try++) {
        now.released = mr_writer_released(writer);
        now.delivered = mr_max(mr_writer_delivered(writer), now.released);
        now.accepted = mr_writer_accepted(writer);
        if (path->run->phase >= MR_SEALED)
            now.delivered = now.accepted; /* the rest are dropped */
        if (now.released == now.accepted)
            return (struct mr_occupancy){now.released, now.released, now.released, 0};
        double by_bytes = fill_by_bytes(writer, now.released, now.accepted);
        now.fill = (double)(now.accepted - now.released) / (writer->entry_mask + 1);
        if (mr_writer_released(writer) == now.released) {
            now.fill = fmax(now.fill, by_bytes);
            break;
        }
    }
    if (now.fill > 1 || path->pool.first_waiter == writer)
        now.fill = 1;
    return now;
}

uint64_t mr_unborrowed(const mr_writer *writer)
{
    const struct mr_path *path = writer->path;
    uint64_t accepted = mr_writer_accepted(writer), least = accepted;
    for (uint32_t i = 0; i < path->reader_count; i++)
        if (!mr_takes_dead_letters(path->readers[i]))
            least = mr_min(least, mr_reader_counts(path->readers[i], writer->index).sequence);
    return accepted - least;
}

uint64_t mr_reader_released(const mr_reader *reader)
{
    uint64_t released = 0;
    for (uint32_t i = 0; i < reader->path->writer_count; i++)
        released += reader->posts[i].released;
    return released;
}

uint64_t mr_reader_backlog(const mr_reader *reader)
{
    if (reader->path->run->phase == MR_CONFIGURING)
        return 0;
    uint64_t delivered = mr_path_progress(reader->path).delivered;
    return delivered - mr_min(delivered, mr_reader_released(reader));
}

struct mr_counts mr_furthest_counts(const struct mr_path *path, uint32_t source,
                                    struct mr_stage_counts *by_stage)
{
    const mr_reader *furthest = path->readers[0];
    for (uint32_t i = 1; i < path->reader_count; i++)
        if (mr_reader_counts(path->readers[i], source).sequence >
            mr_reader_counts(furthest, source).sequence)
            furthest = path->readers[i];
    return mr_post_read(&furthest->posts[source], by_stage);
}
