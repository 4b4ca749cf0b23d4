/* How a producer's block runs a job: it copies the bytes, and makes an item of each message. */
#ifndef MILLRACE_KERNELS_PRODUCER_FETCH_H
#define MILLRACE_KERNELS_PRODUCER_FETCH_H

#include "admit.h"

MR_FN bool is_sound(const struct mr_plan *plan, const struct mr_lane *lane,
                    const struct mr_descriptor *message)
{
    uint32_t mask = lane->ring_bytes - 1, parts = message->parts;
    if ((parts == 0 && MR_MARKER_SOURCE(message->tag) >= plan->lane_count) ||
        parts > MR_MAX_PARTS || (parts > 1 && message->size < parts * sizeof(struct mr_span)))
        return false;
    if (message->large)
        return true;
    return (message->at | message->room_at) % 16 == 0 &&
           message->size <= lane->ring_bytes - (message->at & mask) &&
           mr_room_bytes(&plan->chain, message->size, parts) <=
               lane->ring_bytes - (message->room_at & mask);
}

MR_FN void fail_as_unsound(struct mr_item *item)
{
    struct mr_result unsound = {{32 * MR_UNSOUND, 0}, 0, 0, MR_FAIL, 0};
    item->result = unsound;
}

MR_FN void check_tables(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    for (uint32_t i = block->group.lane; i < job->count; i += block->group.width) {
        struct mr_item *item = mr_lane_item(&block->memory->plan.lanes[job->lane], job->first + i);
        if (item->parts > 1 && !mr_table_is_sound(item))
            fail_as_unsound(item);
    }
}

/* Consumers pass such an item untouched, and ship nothing for it. */
MR_FN void leave_to_another(struct mr_item *item)
{
    struct mr_result none = {{0, 0}, 0, 0, 0, 0};
    item->result = none;
    item->size = 0;
    item->hop = MR_ELSEWHERE;
}

/* `half` lacks its tag and time. */
MR_FN void accept_message(const struct mr_plan *plan, const struct mr_lane *lane, uint64_t sequence,
                          const struct mr_descriptor *half)
{
    struct mr_descriptor message = *half;
    struct mr_item *item = mr_lane_item(lane, sequence);
    if (message.parts == 0) /* its tag is a marker */
        mr_fetch_pair(&message, &lane->descriptors[sequence & lane->entry_mask]);
    mr_item_accept(item, lane, &message);
    if (!is_sound(plan, lane, &message))
        fail_as_unsound(item);
    if (message.seat != plan->seat && plan->seat_count > 1) {
        leave_to_another(item);
    } else if (message.large) {
        struct mr_large large;
        mr_fetch_pair(&large, &lane->larges[message.room_at % MR_LARGE_SLOTS]);
        item->input = large.device;
        item->room = large.device + mr_padded(message.size);
        item->host_room = large.host + mr_padded(message.size);
        item->large = true;
    }
}

/* Returns a bit for each of the job's pages that holds bytes for this device. */
MR_FN uint64_t find_own_pages(const struct mr_block *block, uint32_t count)
{
    const uint64_t *pages = (const uint64_t *)block->memory->job.options;
    uint64_t own = 0;
    for (uint32_t i = block->group.lane; i < count; i += block->group.width)
        own |= (mr_load_relaxed_sys(&pages[i]) >> block->memory->plan.seat & 1) << i;
    return mr_group_reduce(block->group, MR_SUM, own);
}

MR_FN void fetch_own_pages(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    const struct mr_lane *lane = &block->memory->plan.lanes[job->lane];
    uint32_t skipped = (uint32_t)(job->from - lane->host_bytes) % MR_PAGE_BYTES;
    uint64_t own = find_own_pages(block, (skipped + job->bytes - 1) / MR_PAGE_BYTES + 1);
    for (uint32_t page = 0; own; page++, own >>= 1) {
        if (!(own & 1))
            continue;
        uint32_t at = page ? page * MR_PAGE_BYTES - skipped : 0;
        for (; own & 2; own >>= 1)
            page++;
        uint32_t end = (uint32_t)mr_min((page + 1) * MR_PAGE_BYTES - skipped, job->bytes);
        mr_copy(block->group.lane, block->group.width, job->to + at, job->from + at, end - at,
                true);
    }
}

/* ---- Sheaves ---- */

/* The block's copy of the record that would stand for a message of its job. */
MR_FN struct mr_sheaf *staged_sheaf(const struct mr_block *block, uint64_t sequence)
{
    return &block->memory->sheaves[sequence / MR_SHEAF_MESSAGES -
                                   block->memory->job.first / MR_SHEAF_MESSAGES];
}

/* Two reads of one 128-byte line wait for each other on the link. So each record is read once, and
 * both of a line by the same warp. The last threads do it, a piece each. */
MR_FN void stage_sheaves(const struct mr_block *block)
{
    const uint32_t pieces = sizeof(struct mr_sheaf) / sizeof(struct mr_vector);
    const struct mr_job *job = &block->memory->job;
    uint32_t skipped = job->first % (2 * MR_SHEAF_MESSAGES); /* to the front of a line */
    uint32_t records = (skipped + job->count - 1) / MR_SHEAF_MESSAGES + 1;
    for (uint32_t i = block->group.width - 1 - block->group.lane; i < records * pieces;
         i += block->group.width) {
        uint64_t sequence = job->first - skipped + (uint64_t)(i / pieces) * MR_SHEAF_MESSAGES;
        const struct mr_vector *from =
            (const struct mr_vector *)mr_lane_sheaf(mr_job_lane(block), sequence);
        if (mr_sheaf_end(sequence) > job->first)
            ((struct mr_vector *)staged_sheaf(block, sequence))[i % pieces] =
                mr_load_fresh(&from[i % pieces]);
    }
}

/* ---- The job ---- */

/* Two threads take each message. They are the last ones, and a warp reads whole lines. */
MR_FN void make_items(const struct mr_block *block, bool has_sheaves)
{
    const struct mr_job *job = &block->memory->job;
    const struct mr_lane *lane = mr_job_lane(block);
    uint32_t skipped = job->first % MR_SHEAF_MESSAGES;
    for (uint32_t i = block->group.width - 1 - block->group.lane; i < 2 * (skipped + job->count);
         i += block->group.width) {
        if (i / 2 < skipped)
            continue;
        uint64_t sequence = job->first - skipped + i / 2;
        const struct mr_sheaf *sheaf = staged_sheaf(block, sequence);
        struct mr_descriptor message;
        if (has_sheaves && sheaf->band.end == mr_sheaf_end(sequence)) {
            message = sheaf->first;
            mr_sheaf_step(&message, sheaf->band, sequence);
        } else {
            mr_fetch_half(&lane->descriptors[sequence & lane->entry_mask], i % 2, &message);
        }
        if (i % 2)
            accept_message(&block->memory->plan, lane, sequence, &message);
        else
            mr_item_label(mr_lane_item(lane, sequence), &message);
    }
}

/* Where the first half of the threads can take the bytes in one crossing, the rest are left free.
 */
MR_FN void fetch_bytes(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    uint32_t width = block->group.width;
    if (job->options) {
        fetch_own_pages(block);
        return;
    }
    if (job->bytes <= width / 2 * MR_COPY_DEPTH * sizeof(struct mr_vector) && width > 1)
        width /= 2;
    if (block->group.lane < width)
        mr_copy(block->group.lane, width, job->to, job->from, job->bytes, true);
}

/* The bytes cross the link together with the sheaves, or with the descriptors if there can be no
 * sheaves. No job begins or ends within one, so a job of few messages has none. */
MR_FN bool mr_hop_run(const struct mr_block *block)
{
    const struct mr_job *job = &block->memory->job;
    if (job->phase) {
        check_tables(block);
        return true;
    }
    bool has_sheaves = mr_job_lane(block)->sheaves && job->count >= MR_SHEAF_MESSAGES;
    if (has_sheaves)
        stage_sheaves(block);
    else
        make_items(block, false);
    fetch_bytes(block);
    if (has_sheaves) {
        mr_group_sync(block->group);
        make_items(block, true);
    }
    return true;
}

#endif
