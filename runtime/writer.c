#include "claim.h"
#include "process.h"
#include "reader.h"

#include <limits.h>
#include <stdlib.h>

#define COMMIT_BYTES (256U << 10) /* a long burst starts across the link before it ends */
#define SHORT_BYTES 16384

int mr_writer_open(mr_pipeline *pipeline, mr_writer **out)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a source");
    if (rc < 0)
        return rc;
    if (pipeline->tether && pipeline->writer_count)
        return mr_fail(MR_EINVAL,
                       "an attached pipeline takes one source; attach again for another");
    if (pipeline->writer_count == MR_MAX_LANES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d sources", MR_MAX_LANES);
    mr_writer *writer = mr_allocate_lines(sizeof *writer);
    if (!writer)
        return mr_fail(MR_ENOMEM, "no memory for a writer");
    rc = mr_waker_open(&writer->waker);
    if (rc < 0) {
        free(writer);
        return rc;
    }
    writer->pipeline = pipeline;
    writer->lane.shared.ring_bytes = pipeline->settings.ring_bytes;
    writer->lane.accepted = &writer->lane.own_accepted;
    writer->last_parts = UINT64_MAX;
    writer->index = pipeline->writer_count;
    pipeline->writers[pipeline->writer_count++] = writer;
    pipeline->open_lanes++;
    *out = writer;
    return 0;
}

void mr_writer_free(mr_writer *writer)
{
    mr_waker_close(&writer->waker);
    free(writer);
}

void mr_writer_shut(mr_writer *writer)
{
    if (mr_lane_close(&writer->lane, writer->pipeline))
        mr_waker_wake(&writer->waker);
}

void mr_writer_close(mr_writer *writer)
{
    if (!mr_is_inherited(writer->pipeline))
        mr_writer_shut(writer);
}

int mr_writer_fd(mr_writer *writer)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    if (!writer->has_fd)
        mr_waker_ring(&writer->waker);
    writer->has_fd = true;
    return writer->waker.fd;
}

uint64_t mr_writer_released(const mr_writer *writer)
{
    const mr_pipeline *pipeline = writer->pipeline;
    uint64_t least = UINT64_MAX;
    /* [release] Readers have finished with the messages below these counts. */
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        least = mr_min(least, atomic_load(&pipeline->readers[i]->posts[writer->index].released));
    return least;
}

static uint64_t epoch_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * MR_SECOND + (uint64_t)now.tv_nsec;
}

int mr_writer_mark(mr_writer *writer, uint64_t marker)
{
    const struct mr_request request = {.tag = marker, .time_ns = epoch_ns()};
    uint8_t *data;
    int rc = mr_claim(writer, &request, &data);
    rc = rc == MR_EAGAIN ? mr_claim_by(writer, &request, MR_NEVER, &data) : rc;
    return rc < 0 ? rc : mr_writer_commit(writer);
}

/* ---- Writing ---- */

/* Ends a call that has claimed space, or tried to. */
static int conclude(mr_writer *writer, int rc)
{
    if (rc != MR_EAGAIN)
        mr_waker_wake(&writer->waker);
    if (rc == MR_ETOOBIG)
        writer->refused++;
    return rc;
}

int mr_writer_reserve(mr_writer *writer, size_t size, uint64_t tag, void **data, int timeout_ms)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    bool is_first = writer->next.sequence == writer->committed;
    if (is_first)
        writer->time_ns = epoch_ns();
    struct mr_request request = {size, size, 1, tag, writer->time_ns};
    uint8_t *place = NULL;
    int rc = mr_claim_check_open(writer);
    rc = rc < 0 ? rc : mr_claim_check_limits(writer, &request);
    rc = rc < 0 ? rc : mr_claim(writer, &request, &place);
    if (rc == MR_EAGAIN)
        rc = mr_claim_by(writer, &request, is_first && timeout_ms ? mr_deadline_ns(timeout_ms) : 0,
                         &place);
    *data = place;
    return conclude(writer, rc);
}

static inline uint64_t time_of(const struct mr_message *message, uint64_t now_ns)
{
    return message->time_ns == MR_TIME_ZERO ? 0 : message->time_ns ? message->time_ns : now_ns;
}

static struct mr_request request_for(const mr_writer *writer, const struct mr_message *message)
{
    struct mr_request request = {message->size, message->size, 1, message->tag,
                                 time_of(message, writer->time_ns)};
    if (!message->parts || message->part_count == 0)
        return request;
    request.parts = message->part_count;
    request.payload_bytes = 0;
    request.span_bytes = request.parts > 1 ? request.parts * sizeof(struct mr_span) : 0;
    for (uint32_t i = 0; i < message->part_count; i++) {
        uint64_t size = mr_min(message->parts[i].size, UINT32_MAX); /* past any limit */
        request.payload_bytes += size;
        request.span_bytes = mr_padded(request.span_bytes) + size;
    }
    return request;
}

/* memcpy() spends longer choosing a method than a short copy takes, and waits for each line that
 * it writes. Over long copies the processor does better by itself. */
static inline void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, size_t size)
{
    if (size < 16 || size > SHORT_BYTES) {
        if (size)
            memcpy(to, from, size);
        return;
    }
    size_t at = 0;
    for (; at + MR_LINE_BYTES <= size; at += MR_LINE_BYTES) {
        mr_prefetch_line(to + at);
        memcpy(to + at, from + at, MR_LINE_BYTES);
    }
    if (at == size)
        return;
    mr_prefetch_line(to + at);
    for (; at + 16 < size; at += 16)
        memcpy(to + at, from + at, 16);
    memcpy(to + size - 16, from + size - 16, 16);
}

static void fill(uint8_t *data, const struct mr_message *message, uint64_t parts)
{
    if (parts == 1) {
        bool has_list = message->parts && message->part_count;
        copy_bytes(data, has_list ? message->parts->data : message->data,
                   has_list ? message->parts->size : message->size);
        return;
    }
    struct mr_span *table = (struct mr_span *)data;
    uint64_t at = parts * sizeof *table;
    for (uint64_t i = 0; i < parts; i++) {
        struct mr_part part = message->parts[i];
        at = mr_padded(at);
        table[i] = (struct mr_span){(uint32_t)at, (uint32_t)part.size};
        copy_bytes(data + at, part.data, part.size);
        at += part.size;
    }
    table[parts - 1].size |= MR_LAST_PART;
}

/* How many of `count` pieces of `bytes` fit from `at`, before the ring's end and what is in use. */
static size_t fitting(size_t count, uint32_t bytes, uint32_t at, uint32_t freed, uint32_t ring)
{
    uint32_t space = ring - (uint32_t)mr_max(at - freed, at & (ring - 1));
    return count * bytes <= space ? count : space / bytes;
}

/* Each of these two loops keeps its addresses in registers. Where a processor does not speculate
 * past stores, as under some hypervisors, an address that is loaded holds up every later load. */
__attribute__((noinline)) static size_t
describe_alike(const mr_writer *writer, const struct mr_message *messages, size_t count)
{
    struct mr_descriptor *restrict to = mr_writer_descriptor(writer, writer->next.sequence);
    uint32_t size = (uint32_t)writer->last_size, room = (uint32_t)writer->last_room_bytes;
    uint32_t at = writer->next.at, room_at = writer->next.room_at;
    uint64_t now_ns = writer->time_ns;
    size_t i = 0;
    for (; i < count && messages[i].size == size && !messages[i].parts; i++) {
        to[i] = (struct mr_descriptor){
            messages[i].tag, time_of(&messages[i], now_ns), at, size, room_at, 1, 0, false};
        mr_prefetch_descriptor(&to[i]);
        at += (uint32_t)mr_padded(size);
        room_at += room;
    }
    return i;
}

__attribute__((noinline)) static void copy_alike(uint8_t *restrict to, size_t size,
                                                 const struct mr_message *restrict messages,
                                                 size_t count)
{
    for (size_t i = 0; i < count; i++, to += mr_padded(size))
        copy_bytes(to, messages[i].data, size);
}

/* Follows the latest message with those like it, as long as they need no wrap and no fresh look at
 * the readers. That takes a third of the time. Returns how many. */
static size_t put_alike(mr_writer *writer, const struct mr_message *messages, size_t count)
{
    const struct mr_lane *lane = &writer->lane.shared;
    struct mr_position *next = &writer->next, freed = writer->freed;
    uint32_t size = (uint32_t)writer->last_size, bytes = (uint32_t)mr_padded(size);
    uint32_t room = (uint32_t)writer->last_room_bytes, ring = lane->ring_bytes;
    if (writer->last_parts != 1 || messages->size != size ||
        mr_max(bytes, writer->last_room_bytes) > mr_min(ring / 4, MR_PREFETCH_BYTES))
        return 0;
    count =
        fitting(count, 1, (uint32_t)next->sequence, (uint32_t)freed.sequence, lane->entry_mask + 1);
    count = fitting(count, bytes, next->at, freed.at, ring);
    count = fitting(count, room, next->room_at, freed.room_at, ring);
    count = describe_alike(writer, messages, count);
    copy_alike(lane->host_bytes + (next->at & (ring - 1)), size, messages, count);
    next->sequence += count;
    next->at += (uint32_t)count * bytes;
    next->room_at += (uint32_t)count * room;
    return count;
}

/* The GPU's polls take these lines away. Asking now hides that miss behind the rest of the call. */
static void prefetch_bell(const mr_writer *writer)
{
    const struct mr_bell *bell = writer->lane.shared.host_bells;
    __builtin_prefetch(&bell->words[0], 1);
    __builtin_prefetch(&bell->words[8], 1);
}

/* `deadline_ns` is 0 until a message has had to wait. */
static inline int put(mr_writer *writer, const struct mr_message *message, int timeout_ms,
                      uint64_t *deadline_ns)
{
    struct mr_request request = request_for(writer, message);
    uint8_t *data;
    int rc = mr_claim_check_limits(writer, &request);
    rc = rc < 0 ? rc : mr_claim(writer, &request, &data);
    if (rc == MR_EAGAIN) {
        if (timeout_ms && !*deadline_ns)
            *deadline_ns = mr_deadline_ns(timeout_ms);
        rc = mr_writer_commit(writer);
        rc = rc < 0 ? rc : mr_claim_by(writer, &request, *deadline_ns, &data);
    }
    if (rc == 0)
        fill(data, message, request.parts);
    return rc;
}

int mr_writer_write(mr_writer *writer, const struct mr_message *messages, size_t count,
                    int timeout_ms)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    uint64_t first = writer->committed, deadline_ns = 0;
    if (writer->next.sequence != first)
        return mr_fail(MR_ESTATE, "commit what is reserved before writing more");
    int rc = mr_claim_check_open(writer);
    if (rc == 0) {
        prefetch_bell(writer);
        mr_claim_rewind(writer);
    }
    writer->time_ns = epoch_ns();
    uint32_t commit_at = writer->next.at, larges = writer->larges;
    count = mr_min(count, INT_MAX);
    for (size_t i = 0; i < count && rc >= 0; i++) {
        rc = put(writer, &messages[i], timeout_ms, &deadline_ns);
        if (rc == 0 && i + 1 < count)
            i += put_alike(writer, &messages[i + 1], mr_min(count - i - 1, 256));
        if (rc == 0 && (writer->next.at - commit_at >= COMMIT_BYTES || writer->larges != larges)) {
            commit_at = writer->next.at;
            larges = writer->larges;
            rc = mr_writer_commit(writer);
        }
    }
    int last = mr_writer_commit(writer);
    if (writer->committed > first)
        return rc == MR_EAGAIN ? (int)(writer->committed - first)
                               : conclude(writer, (int)(writer->committed - first));
    return last < 0 ? last : conclude(writer, rc);
}

int mr_writer_send(mr_writer *writer, const void *data, size_t size, int timeout_ms)
{
    const struct mr_message message = {.data = data, .size = size};
    int rc = mr_writer_write(writer, &message, 1, timeout_ms);
    return rc < 0 ? rc : 0;
}
