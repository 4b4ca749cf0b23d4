#include "writer.h"

#include "keeper.h"
#include "reader.h"

#include <kernels/express.h>
#include <kernels/room.h>

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

#define COMMIT_BYTES (256U << 10) /* a long burst starts across the link before it ends */
#define PREFETCH_BYTES 2048
#define SHORT_BYTES 128
#define QUIET_NS 1000 /* no answer comes sooner, so a busier lane cannot be quiet */

/* What a message asks of a lane. Its span holds its parts, padded, and their table. */
struct request {
    uint64_t payload_bytes, span_bytes, parts;
    uint64_t tag, time_ns;
};

int mr_writer_open(mr_pipeline *pipeline, mr_writer **out)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a source");
    if (rc < 0)
        return rc;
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
    mr_writer_shut(writer);
}

int mr_writer_fd(mr_writer *writer)
{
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

/* ---- Finding space ---- */

static int check_open(const mr_writer *writer)
{
    if (atomic_load(&writer->lane.accepted) & MR_LANE_CLOSED)
        return mr_fail_quickly(MR_ECLOSED, "the writer is closed, or the pipeline is stopping");
    if (atomic_load(&writer->pipeline->phase) == MR_CONFIGURING)
        return mr_fail_quickly(MR_ESTATE, "start the pipeline before writing to it");
    return 0;
}

static struct mr_descriptor *descriptor(const mr_writer *writer, uint64_t sequence)
{
    return &writer->lane.shared.descriptors[sequence & writer->lane.shared.entry_mask];
}

/* Space freed after a close is not used, since the final count may still be reading it. */
static int learn_what_is_freed(mr_writer *writer)
{
    uint64_t released = mr_writer_released(writer);
    int rc = check_open(writer);
    if (rc < 0 || released == writer->freed.sequence)
        return rc;
    const struct mr_descriptor *last = descriptor(writer, released - 1);
    writer->freed.sequence = released;
    writer->freed.at = last->at + (last->large ? 0 : (uint32_t)mr_padded(last->size));
    if (released == writer->next.sequence)
        writer->freed.room_at = writer->next.room_at;
    else if (!last->large)
        writer->freed.room_at = last->room_at;
    return 0;
}

static uint64_t room_bytes(mr_writer *writer, const struct request *request)
{
    const mr_pipeline *pipeline = writer->pipeline;
    if (request->span_bytes != writer->last_size || request->parts != writer->last_parts) {
        writer->last_size = request->span_bytes;
        writer->last_parts = request->parts;
        writer->last_room_bytes =
            mr_shape_after(pipeline->bounds, pipeline->step_count, (uint32_t)request->span_bytes,
                           (uint32_t)request->parts)
                .room_bytes;
    }
    return writer->last_room_bytes;
}

/* A message never wraps: it skips to the start of the ring instead. */
static uint32_t unwrapped(uint32_t at, uint32_t bytes, uint32_t ring_bytes)
{
    uint32_t left = ring_bytes - (at & (ring_bytes - 1));
    return bytes <= left ? at : at + left;
}

static bool fits(const mr_writer *writer, struct mr_position end)
{
    const struct mr_lane *lane = &writer->lane.shared;
    return end.sequence - writer->freed.sequence <= (uint64_t)lane->entry_mask + 1 &&
           end.at - writer->freed.at <= lane->ring_bytes &&
           end.room_at - writer->freed.room_at <= lane->ring_bytes;
}

static void describe(mr_writer *writer, const struct request *request, uint32_t at,
                     uint32_t room_at, bool large)
{
    *descriptor(writer, writer->next.sequence) = (struct mr_descriptor){
        .tag = request->tag,
        .time_ns = request->time_ns,
        .at = at,
        .size = (uint32_t)request->span_bytes,
        .room_at = room_at,
        .parts = request->parts & 0x7fffffff,
        .large = large,
    };
}

/* These lines were last read from another core, or across the link. */
static inline void prefetch(const struct mr_lane *lane, struct mr_position next)
{
    __builtin_prefetch(&lane->descriptors[(next.sequence + PREFETCH_BYTES / 64) & lane->entry_mask],
                       1);
    __builtin_prefetch(lane->host_bytes + ((next.at + PREFETCH_BYTES) & (lane->ring_bytes - 1)), 1);
}

static int claim_large(mr_writer *writer, const struct request *request, uint64_t room,
                       uint8_t **data)
{
    mr_pipeline *pipeline = writer->pipeline;
    uint64_t bytes = mr_padded(request->span_bytes) + room;
    if (room > MR_MAX_ROOM_BYTES)
        return mr_fail(MR_ETOOBIG,
                       "the stages could make over 2 GiB of a message of %" PRIu64 " bytes",
                       request->payload_bytes);
    if (bytes > pipeline->pool.limit_bytes)
        return mr_fail(MR_ETOOBIG,
                       "a message of %" PRIu64 " bytes needs %" PRIu64
                       " of the pool, which has %" PRIu64 "; raise the memory option",
                       request->payload_bytes, bytes, pipeline->pool.limit_bytes);
    uint32_t slot = writer->larges % MR_LARGE_SLOTS;
    struct mr_large *large = &writer->lane.shared.larges[slot];
    struct mr_large taken = {.sequence = writer->next.sequence, .size = request->span_bytes};
    struct mr_position end = {taken.sequence + 1, writer->next.at, writer->next.room_at};
    int rc = learn_what_is_freed(writer);
    if (rc == 0 &&
        (!fits(writer, end) || (large->host && large->sequence >= writer->freed.sequence)))
        return MR_EAGAIN;
    rc = rc < 0 ? rc : mr_pool_take(pipeline, writer, bytes, &taken);
    rc = rc < 0 ? rc : check_open(writer);
    if (rc < 0)
        return rc;
    *large = taken;
    describe(writer, request, end.at, slot, true);
    writer->next = end;
    writer->larges++;
    *data = taken.host;
    return 0;
}

/* Takes space for a message and for all that the stages may make of it. */
static inline int claim(mr_writer *writer, const struct request *request, uint8_t **data)
{
    const struct mr_lane *lane = &writer->lane.shared;
    uint64_t bytes = mr_padded(request->span_bytes), room = room_bytes(writer, request);
    if (mr_max(bytes, room) > lane->ring_bytes / 4)
        return claim_large(writer, request, room, data);
    uint32_t at = unwrapped(writer->next.at, (uint32_t)bytes, lane->ring_bytes);
    uint32_t room_at = unwrapped(writer->next.room_at, (uint32_t)room, lane->ring_bytes);
    struct mr_position end = {writer->next.sequence + 1, at + (uint32_t)bytes,
                              room_at + (uint32_t)room};
    if (!fits(writer, end)) {
        int rc = learn_what_is_freed(writer);
        if (rc < 0 || !fits(writer, end))
            return rc < 0 ? rc : MR_EAGAIN;
    }
    describe(writer, request, at, room_at, false);
    writer->next = end;
    *data = lane->host_bytes + (at & (lane->ring_bytes - 1));
    prefetch(lane, end);
    return 0;
}

static int claim_by(mr_writer *writer, const struct request *request, uint64_t deadline_ns,
                    uint8_t **data)
{
    struct mr_spin spin = {.shares_cores = writer->pipeline->device.shares_cores};
    int rc = MR_EAGAIN;
    while (rc == MR_EAGAIN && deadline_ns && mr_spin(&spin))
        rc = claim(writer, request, data);
    while (rc == MR_EAGAIN && (deadline_ns || writer->has_fd)) {
        mr_waker_arm(&writer->waker);
        rc = claim(writer, request, data);
        if (rc != MR_EAGAIN || mr_clock_ns() >= deadline_ns)
            break;
        mr_waker_sleep(&writer->waker, deadline_ns);
    }
    if (rc < 0)
        mr_pool_stop_waiting(writer->pipeline, writer);
    return rc == MR_EAGAIN ? mr_fail_quickly(rc, "the pipeline is full") : rc;
}

static int check_limits(const mr_writer *writer, const struct request *request)
{
    uint64_t limit = writer->pipeline->settings.max_message_bytes;
    if (request->parts > MR_MAX_PARTS)
        return mr_fail(MR_ETOOBIG, "a message of %" PRIu64 " parts is over the limit of %d",
                       request->parts, MR_MAX_PARTS);
    if (request->payload_bytes > limit)
        return mr_fail(MR_ETOOBIG,
                       "a message of %" PRIu64 " bytes is over the limit of %" PRIu64
                       "; raise the max-message option",
                       request->payload_bytes, limit);
    return 0;
}

/* ---- Committing ---- */

static bool may_go_express(const mr_writer *writer)
{
    const struct mr_descriptor *message = descriptor(writer, writer->committed);
    return writer->next.sequence == writer->committed + 1 &&
           writer->time_ns - writer->last_commit_ns >= QUIET_NS && message->parts == 1 &&
           !message->large && message->size <= MR_EXPRESS_MAX_BYTES &&
           mr_writer_released(writer) == writer->committed;
}

static void write_express(mr_writer *writer)
{
    const struct mr_lane *lane = &writer->lane.shared;
    const struct mr_descriptor *message = descriptor(writer, writer->committed);
    const struct mr_express express = {
        message->tag,  message->time_ns,
        message->at,   message->room_at,
        message->size, {.span = {0, message->size}, .parts = 1, .status = MR_PASS},
    };
    mr_word_t payload[MR_EXPRESS_BUFFER_WORDS] = {0};
    memcpy(payload, lane->host_bytes + (message->at & (lane->ring_bytes - 1)), message->size);
    uint32_t count = (uint32_t)mr_max(mr_express_words(message->size), writer->express_words);
    writer->express_words = mr_express_words(message->size);
    writer->lap = mr_express_next_lap(writer->lap);
    /* Stores in one tight run: each poll that lands between two takes the line away again. */
    uint64_t words[MR_BELL_WORDS];
    mr_express_write_header(&express, writer->lap, words);
    for (uint32_t i = MR_EXPRESS_FIRST_PAYLOAD; i < count; i++)
        words[i] = mr_express_payload_word(payload, message->size, writer->lap, i);
    for (uint32_t i = count - 1; i > 0; i--)
        mr_store_relaxed(&lane->host_bells[0].words[i], words[i]);
}

static int commit(mr_writer *writer)
{
    const struct mr_lane *lane = &writer->lane.shared;
    uint64_t before = writer->committed;
    if (writer->next.sequence == before)
        return 0;
    if (!atomic_compare_exchange_strong(&writer->lane.accepted, &before, writer->next.sequence)) {
        writer->next.sequence = writer->committed;
        return check_open(writer);
    }
    if (may_go_express(writer))
        write_express(writer);
    /* [submit] Publishes the filled slots to the producer. */
    mr_store_release(
        &lane->host_bells[0].words[0],
        mr_head_make(writer->lap, writer->larges, writer->next.sequence, writer->next.at));
    writer->committed = writer->next.sequence;
    writer->last_commit_ns = writer->time_ns;
    mr_keeper_rouse(writer->pipeline);
    mr_readers_expect_news(writer->pipeline);
    return (int)(writer->committed - before);
}

int mr_writer_commit(mr_writer *writer)
{
    return commit(writer);
}

static uint64_t epoch_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * MR_SECOND + (uint64_t)now.tv_nsec;
}

void mr_writer_mark_end(mr_writer *writer, uint32_t source)
{
    const struct request marker = {.tag = source, .time_ns = epoch_ns()};
    uint8_t *data;
    if (claim(writer, &marker, &data) == 0)
        commit(writer);
}

/* ---- Writing ---- */

/* Ends a call that has claimed space, or tried to. */
static int conclude(mr_writer *writer, int rc)
{
    if (rc != MR_EAGAIN)
        mr_waker_wake(&writer->waker);
    if (rc == MR_ETOOBIG)
        writer->pipeline->refused++;
    return rc;
}

int mr_writer_reserve(mr_writer *writer, size_t size, uint64_t tag, void **data, int timeout_ms)
{
    bool is_first = writer->next.sequence == writer->committed;
    if (is_first)
        writer->time_ns = epoch_ns();
    struct request request = {size, size, 1, tag, writer->time_ns};
    uint8_t *place = NULL;
    int rc = check_open(writer);
    rc = rc < 0 ? rc : check_limits(writer, &request);
    rc = rc < 0 ? rc : claim(writer, &request, &place);
    if (rc == MR_EAGAIN)
        rc = claim_by(writer, &request, is_first && timeout_ms ? mr_deadline_ns(timeout_ms) : 0,
                      &place);
    *data = place;
    return conclude(writer, rc);
}

static struct request request_for(const mr_writer *writer, const struct mr_message *message)
{
    struct request request = {message->size, message->size, 1, message->tag,
                              message->time_ns ? message->time_ns : writer->time_ns};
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

static void copy_bytes(uint8_t *to, const void *from, size_t size)
{
    if (size)
        memcpy(to, from, size);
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

/* memcpy() spends longer choosing a method than a short copy takes. */
static inline void copy_short(uint8_t *to, const uint8_t *from, size_t size)
{
    if (size < 16 || size > SHORT_BYTES) {
        copy_bytes(to, from, size);
        return;
    }
    for (size_t at = 0; at + 16 < size; at += 16)
        memcpy(to + at, from + at, 16);
    memcpy(to + size - 16, from + size - 16, 16);
}

/* Follows the latest message with those like it, as long as they need no wrap and no fresh look at
 * the readers. With everything in registers, they take a third of the time. Returns how many. */
static size_t put_alike(mr_writer *writer, const struct mr_message *restrict messages, size_t count)
{
    const struct mr_lane lane = writer->lane.shared;
    const struct mr_position freed = writer->freed;
    struct mr_position next = writer->next;
    uint64_t size = writer->last_size, bytes = mr_padded(size), room = writer->last_room_bytes;
    uint64_t time_ns = writer->time_ns, mask = lane.ring_bytes - 1;
    if (writer->last_parts != 1 ||
        mr_max(bytes, room) > mr_min(lane.ring_bytes / 4, PREFETCH_BYTES))
        return 0;
    uint64_t space = lane.ring_bytes - mr_max(next.at - freed.at, next.at & mask);
    uint64_t room_space =
        lane.ring_bytes - mr_max(next.room_at - freed.room_at, next.room_at & mask);
    count = mr_min(count, lane.entry_mask + 1 - (next.sequence - freed.sequence));
    size_t i = 0;
    for (; i < count && bytes <= space && room <= room_space; i++) {
        const struct mr_message *message = &messages[i];
        if (message->size != size || message->parts)
            break;
        lane.descriptors[next.sequence++ & lane.entry_mask] =
            (struct mr_descriptor){message->tag, message->time_ns ? message->time_ns : time_ns,
                                   next.at,      (uint32_t)size,
                                   next.room_at, 1,
                                   false};
        copy_short(lane.host_bytes + (next.at & mask), message->data, size);
        next.at += (uint32_t)bytes;
        next.room_at += (uint32_t)room;
        space -= bytes;
        room_space -= room;
        prefetch(&lane, next);
    }
    writer->next = next;
    return i;
}

/* `deadline_ns` is 0 until a message has had to wait. */
static inline int put(mr_writer *writer, const struct mr_message *message, int timeout_ms,
                      uint64_t *deadline_ns)
{
    struct request request = request_for(writer, message);
    uint8_t *data;
    int rc = check_limits(writer, &request);
    rc = rc < 0 ? rc : claim(writer, &request, &data);
    if (rc == MR_EAGAIN) {
        if (timeout_ms && !*deadline_ns)
            *deadline_ns = mr_deadline_ns(timeout_ms);
        rc = commit(writer);
        rc = rc < 0 ? rc : claim_by(writer, &request, *deadline_ns, &data);
    }
    if (rc == 0)
        fill(data, message, request.parts);
    return rc;
}

int mr_writer_write(mr_writer *writer, const struct mr_message *messages, size_t count,
                    int timeout_ms)
{
    uint64_t first = writer->committed, deadline_ns = 0;
    if (writer->next.sequence != first)
        return mr_fail(MR_ESTATE, "commit what is reserved before writing more");
    int rc = check_open(writer);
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
            rc = commit(writer);
        }
    }
    int last = commit(writer);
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
