#include "claim.h"

#include "dealer.h"

#include <kernels/room.h>

#include <inttypes.h>

#define WARM_BYTES (256U << 10)    /* at the front of a ring */
#define LOOK_GAP_BYTES (64U << 10) /* between looks at the readers, which cost a cache miss */
#define SPINS_PER_LOOK 64          /* and cost the reader one at its next release */
#define TIGHT_SHARE 64             /* a ring is tight with under this part of its entries spare */
#define VAIN_PAUSE_SHARE 32        /* pauses that free nothing take this part of the time at most */

static int explain_closing(const mr_writer *writer)
{
    mr_pipeline *pipeline = writer->pipeline;
    if (!writer->lane.is_closed) /* so the server has closed it, and its notice is on the way */
        mr_pipeline_fail(pipeline, mr_fail(MR_EIO, "the server is stopping"), MR_CLOSING);
    if (mr_pipeline_failure(pipeline) < 0)
        return mr_fail_in(MR_ECLOSED, "the pipeline has failed");
    return mr_fail_quickly(MR_ECLOSED, "the writer is closed, or the pipeline is stopping");
}

int mr_claim_check_open(const mr_writer *writer)
{
    if (atomic_load(writer->lane.accepted) & MR_LANE_CLOSED)
        return explain_closing(writer);
    if (atomic_load(&writer->pipeline->phase) == MR_CONFIGURING)
        return mr_fail_quickly(MR_ESTATE, "start the pipeline before writing to it");
    return 0;
}

/* Space freed after a close is not used, since the final count may still be reading it. */
static int learn_what_is_freed(mr_writer *writer)
{
    uint64_t released = mr_writer_released(writer);
    int rc = mr_claim_check_open(writer);
    if (rc < 0 || released == writer->freed.sequence)
        return rc;
    struct mr_descriptor last = mr_descriptor_of(&writer->lane.shared, released - 1);
    writer->freed.sequence = released;
    writer->freed.at = last.at + (last.large ? 0 : (uint32_t)mr_padded(last.size));
    if (released == writer->next.sequence)
        writer->freed.room_at = writer->next.room_at;
    else if (!last.large)
        writer->freed.room_at = last.room_at;
    return 0;
}

/* Neither a session's admission nor a dealer's pages allow for a gap. */
void mr_claim_rewind(mr_writer *writer)
{
    struct mr_position *next = &writer->next;
    uint32_t mask = writer->lane.shared.ring_bytes - 1, offset = next->at & mask;
    if (offset < WARM_BYTES || next->at - writer->looked_at < LOOK_GAP_BYTES ||
        mask - offset < MR_LEAST_GAP_BYTES || writer->lane.dealer || writer->pipeline->shm_client)
        return;
    writer->looked_at = next->at;
    if (mr_writer_released(writer) != next->sequence || mr_claim_check_open(writer) < 0)
        return;
    next->at += -next->at & mask;
    next->room_at += -next->room_at & mask;
    writer->freed = *next;
}

void mr_claim_hang_back(mr_writer *writer)
{
    uint64_t entries = (uint64_t)writer->lane.shared.entry_mask + 1;
    if (learn_what_is_freed(writer) < 0 || mr_writer_spare_entries(writer) >= entries / TIGHT_SHARE)
        return;
    uint64_t pause_ns = entries; /* in which a quick reader frees a tenth of them */
    uint64_t now_ns = mr_clock_ns(), freed = writer->freed.sequence;
    if (now_ns < writer->next_pause_ns)
        return;
    struct mr_spin spin = {.shares_cores = writer->pipeline->device.shares_cores};
    while (mr_clock_ns() - now_ns < pause_ns && mr_spin(&spin))
        continue;
    learn_what_is_freed(writer);
    if (writer->freed.sequence == freed) /* the reader is slow, or is this very thread */
        writer->next_pause_ns = now_ns + VAIN_PAUSE_SHARE * pause_ns;
}

uint64_t mr_claim_learn_room(mr_writer *writer, uint64_t size, uint64_t parts)
{
    uint64_t room = mr_room_bytes(&writer->pipeline->chain, (uint32_t)size, (uint32_t)parts);
    if (parts == 1 && size < MR_KNOWN_SIZES && room <= MR_MAX_ROOM_BYTES)
        writer->known_rooms[size] = (uint32_t)room + 1;
    return room;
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

static void describe(mr_writer *writer, const struct mr_request *request, uint32_t at,
                     uint32_t room_at, bool large)
{
    *mr_writer_descriptor(writer, writer->next.sequence) = (struct mr_descriptor){
        .tag = request->tag,
        .time_ns = request->time_ns,
        .at = at,
        .size = (uint32_t)request->span_bytes,
        .room_at = room_at,
        .parts = request->parts & 0x7ffffff,
        .large = large,
    };
}

static int check_large(const mr_pipeline *pipeline, const struct mr_request *request, uint64_t room,
                       uint64_t bytes)
{
    if (pipeline->shm_client)
        return mr_fail(MR_ETOOBIG,
                       "a message of %" PRIu64 " bytes in %" PRIu64
                       " parts takes more than this client's limit of %" PRIu64 " allows",
                       request->payload_bytes, request->parts,
                       pipeline->settings.max_message_bytes);
    if (room > MR_MAX_ROOM_BYTES)
        return mr_fail(MR_ETOOBIG,
                       "the stages could make over 2 GiB of a message of %" PRIu64 " bytes",
                       request->payload_bytes);
    if (bytes > pipeline->pool.limit_bytes)
        return mr_fail(MR_ETOOBIG,
                       "a message of %" PRIu64 " bytes needs %" PRIu64
                       " of the pool, which has %" PRIu64 "; raise the memory option",
                       request->payload_bytes, bytes, pipeline->pool.limit_bytes);
    return 0;
}

static int claim_large(mr_writer *writer, const struct mr_request *request, uint64_t room,
                       uint8_t **data)
{
    mr_pipeline *pipeline = writer->pipeline;
    uint64_t bytes = mr_padded(request->span_bytes) + room;
    if (check_large(pipeline, request, room, bytes) < 0)
        return MR_ETOOBIG;
    uint32_t slot = writer->larges % MR_LARGE_SLOTS;
    struct mr_large *large = &writer->lane.shared.larges[slot];
    struct mr_large taken = {.sequence = writer->next.sequence,
                             .size = (uint32_t)request->span_bytes};
    struct mr_position end = {taken.sequence + 1, writer->next.at, writer->next.room_at};
    int rc = learn_what_is_freed(writer);
    if (rc == 0 &&
        (!fits(writer, end) || (large->host && large->sequence >= writer->freed.sequence)))
        return MR_EAGAIN;
    taken.seat = writer->lane.dealer ? mr_dealer_propose(writer) : 0;
    rc = rc < 0 ? rc : mr_pool_take(pipeline, writer, bytes, &taken);
    rc = rc < 0 ? rc : mr_claim_check_open(writer);
    if (rc < 0)
        return rc;
    if (writer->lane.dealer)
        mr_dealer_confirm(writer, &taken);
    *large = taken;
    describe(writer, request, end.at, slot, true);
    writer->next = end;
    writer->larges++;
    *data = taken.host;
    return 0;
}

/* Takes space for a message and for all that the stages may make of it. */
int mr_claim(mr_writer *writer, const struct mr_request *request, uint8_t **data)
{
    const struct mr_lane *lane = &writer->lane.shared;
    uint64_t bytes = mr_padded(request->span_bytes),
             room = mr_claim_room(writer, request->span_bytes, request->parts);
    if (mr_max(bytes, room) > writer->lane.most_bytes)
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
    mr_prefetch_descriptor(mr_writer_descriptor(writer, end.sequence));
    mr_prefetch_line(*data + bytes);
    return 0;
}

int mr_claim_by(mr_writer *writer, const struct mr_request *request, uint64_t deadline_ns,
                uint8_t **data)
{
    struct mr_spin spin = {.shares_cores = writer->pipeline->device.shares_cores};
    int rc = MR_EAGAIN;
    while (rc == MR_EAGAIN && deadline_ns && mr_spin(&spin))
        if (spin.rounds % SPINS_PER_LOOK == 0)
            rc = mr_claim(writer, request, data);
    while (rc == MR_EAGAIN && (deadline_ns || writer->has_fd)) {
        mr_waker_arm(&writer->waker);
        rc = mr_claim(writer, request, data);
        if (rc != MR_EAGAIN || mr_clock_ns() >= deadline_ns)
            break;
        mr_waker_sleep(&writer->waker, deadline_ns);
    }
    if (rc < 0)
        mr_pool_stop_waiting(writer->pipeline, writer);
    return rc == MR_EAGAIN ? mr_fail_quickly(rc, "the pipeline is full") : rc;
}

int mr_claim_check_limits(const mr_writer *writer, const struct mr_request *request)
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
