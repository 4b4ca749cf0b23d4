/* How the producer admits the messages of a guest: another process, which may write anything into
 * its lane at any time. All is checked in a copy on the device, and a message gets in only where
 * neither it nor its room overlaps one that is unfinished. So the consumers can trust every lane.
 */
#ifndef MILLRACE_KERNELS_ADMIT_H
#define MILLRACE_KERNELS_ADMIT_H

#include "account.h"
#include "room.h"

#define MR_ADMIT_MESSAGES 512U
#define MR_ADMIT_BYTES (512U << 10) /* so that the consumer can start on a long backlog */

/* They cover two laps, so that the one before the oldest unfinished message is still there. */
MR_FN struct mr_extents *mr_extents(const struct mr_lane *lane, uint64_t sequence)
{
    return (struct mr_extents *)(lane->account + 1) + (sequence & (2 * lane->entry_mask + 1));
}

/* An extent that cannot be in the ring ends before it begins. */
MR_FN struct mr_extent mr_extent_make(const struct mr_lane *lane, uint32_t at, uint64_t bytes)
{
    bool fits = at % 16 == 0 && (at & (lane->ring_bytes - 1)) + bytes <= lane->ring_bytes;
    struct mr_extent extent = {at, fits ? at + (uint32_t)bytes : at - 1};
    return extent;
}

MR_FN struct mr_extents mr_extents_make(const struct mr_plan *plan, const struct mr_lane *lane,
                                        const struct mr_descriptor *message)
{
    bool is_sound =
        message->parts && message->parts <= MR_MAX_PARTS && !message->large &&
        (message->parts == 1 || message->size / sizeof(struct mr_span) >= message->parts);
    uint64_t room = mr_room_bytes(&plan->chain, message->size, message->parts);
    struct mr_extents extents = {
        mr_extent_make(lane, message->at, is_sound ? mr_padded(message->size) : UINT32_MAX),
        mr_extent_make(lane, message->room_at, room)};
    return extents;
}

MR_FN bool mr_extent_follows(struct mr_extent next, struct mr_extent last, struct mr_extent freed,
                             uint32_t ring_bytes)
{
    uint32_t at = next.at - freed.end, end = next.end - freed.end;
    return last.end - freed.end <= at && at <= end && end <= ring_bytes;
}

MR_FN bool mr_extents_follow(const struct mr_lane *lane, struct mr_extents next,
                             struct mr_extents last, struct mr_extents freed)
{
    return mr_extent_follows(next.input, last.input, freed.input, lane->ring_bytes) &&
           mr_extent_follows(next.room, last.room, freed.room, lane->ring_bytes);
}

MR_FN bool mr_session_is_shut_out(const struct mr_block *block, uint32_t lane)
{
    return block->memory->ledger.tracks[lane].is_barred || block->memory->shut_lanes >> lane & 1;
}

/* Lane 0 only. */
MR_FN void mr_session_bar(const struct mr_block *block, uint32_t lane)
{
    block->memory->ledger.tracks[lane].is_barred = true;
    mr_store_relaxed_sys(&mr_receipt(block, lane)->is_barred, true);
}

/* Lane 0 only. */
MR_FN void mr_session_admit_up_to(const struct mr_block *block, uint32_t lane, uint64_t count)
{
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    track->goal = track->cut = count;
    mr_store_relaxed_sys(&mr_receipt(block, lane)->admitted, count);
}

/* ---- Express messages ---- */

/* Whether the header is one that a writer makes. */
MR_FN bool mr_express_is_fresh(const uint64_t *words)
{
    uint32_t size = (words[MR_EXPRESS_RESULT] >> 8) & 0xff;
    struct mr_result as_written = {{0, size}, 0, 1, MR_PASS, 0};
    return (int)(mr_head_lap(words[0]) != 0) & (size <= MR_EXPRESS_MAX_BYTES) &
           (words[MR_EXPRESS_RESULT] >> 8 == mr_express_pack_result(as_written)) &
           (words[MR_EXPRESS_WORD] << 16 >> 24 == (uint64_t)size << 32);
}

MR_FN struct mr_extents mr_express_extents(const struct mr_block *block, uint32_t index,
                                           uint32_t at, uint32_t room_at, uint32_t size)
{
    struct mr_descriptor message = {0, 0, at, size, room_at, 1, 0, false};
    return mr_extents_make(&block->memory->plan, &block->memory->plan.lanes[index], &message);
}

MR_FN bool mr_session_is_quiet(const struct mr_block *block, uint32_t index)
{
    const struct mr_account *account = block->memory->plan.lanes[index].account;
    return mr_hear_express(&account->finished) == block->memory->ledger.tracks[index].cut &&
           !mr_session_is_shut_out(block, index);
}

/* Makes nearly all the checks of a vigil's next message before it comes. The guest cannot send
 * before it has its answer, so this costs it nothing. Lane 0 only. */
MR_FN void mr_admit_foresee(const struct mr_block *block)
{
    const struct mr_lane *lane = block->memory->plan.lanes;
    uint64_t *places = &block->memory->vigil.expected_places;
    if (*places != MR_NO_PLACES || !mr_session_is_quiet(block, 0))
        return;
    struct mr_extents last = *mr_extents(lane, block->memory->ledger.tracks[0].cut - 1);
    struct mr_extents longest =
        mr_express_extents(block, 0, last.input.end, last.room.end, MR_EXPRESS_MAX_BYTES);
    if (mr_extents_follow(lane, longest, last, last))
        *places = mr_express_pack_places(last.input.end, last.room.end);
}

/* Rings a whole message onward once it is checked, and returns whether it has. Called by a team. */
MR_FN bool mr_admit_express(const struct mr_block *block, struct mr_group team, uint32_t index,
                            const uint64_t *words, struct mr_onward onward, bool is_fresh,
                            uint64_t foreseen)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    struct mr_track *track = &block->memory->ledger.tracks[index];
    bool is_expected = (int)is_fresh & (words[MR_EXPRESS_PLACES] >> 8 == foreseen);
    if (is_expected)
        mr_express_forward(team, words, onward);
    struct mr_express express = mr_express_read_header(words);
    struct mr_extents next =
        mr_express_extents(block, index, express.at, express.room_at, express.size);
    bool is_sound = is_expected;
    if (!is_expected) {
        struct mr_extents last = *mr_extents(lane, track->cut - 1);
        is_sound = is_fresh && mr_extents_follow(lane, next, last, last);
        if (mr_group_any(team, !mr_session_is_quiet(block, index)))
            return false;
        if (is_sound)
            mr_express_forward(team, words, onward);
    }
    mr_group_sync(team);
    if (team.lane == 0 && !is_sound) {
        mr_session_bar(block, index);
    } else if (team.lane == 0) {
        *mr_extents(lane, track->cut) = next;
        mr_express_count(track, words);
        mr_session_admit_up_to(block, index, track->cut);
    }
    if (team.lane == 0 && foreseen != MR_NO_PLACES)
        block->memory->vigil.expected_places = MR_NO_PLACES;
    return is_sound;
}

/* ---- Ordinary messages ---- */

/* Makes items of the next `count` descriptors, whatever they hold. */
MR_FN void mr_session_describe(const struct mr_block *block, uint32_t index, uint32_t count)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    uint64_t first = block->memory->ledger.tracks[index].cut;
    for (uint32_t i = block->group.lane; i < 2 * count; i += block->group.width) {
        struct mr_descriptor message;
        uint64_t n = first + i / 2;
        mr_fetch_half(&lane->descriptors[n & lane->entry_mask], i % 2, &message);
        if (i % 2 == 0) {
            mr_item_label(mr_lane_item(lane, n), &message);
            continue;
        }
        mr_item_accept(mr_lane_item(lane, n), lane, &message);
        *mr_extents(lane, n) = mr_extents_make(&block->memory->plan, lane, &message);
    }
    mr_group_sync(block->group);
}

/* Returns how many of those have a place of their own. */
MR_FN uint32_t mr_session_count_placed(const struct mr_block *block, uint32_t index, uint32_t count,
                                       uint64_t finished)
{
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    const struct mr_track *track = &block->memory->ledger.tracks[index];
    for (uint32_t i = block->group.lane; i < count; i += block->group.width) {
        struct mr_extents last = *mr_extents(lane, track->cut + i - 1);
        if (last.input.end - track->bytes_cut >= MR_ADMIT_BYTES ||
            !mr_extents_follow(lane, *mr_extents(lane, track->cut + i), last,
                               *mr_extents(lane, finished - 1)))
            count = i;
    }
    return (uint32_t)mr_group_reduce(block->group, MR_MIN, count);
}

/* Makes what can be admitted the lane's goal, and returns whether there is any. A message that
 * has no place even in an empty lane bars the guest. */
MR_FN bool mr_admit(const struct mr_block *block, uint32_t index)
{
    struct mr_group group = block->group;
    const struct mr_lane *lane = &block->memory->plan.lanes[index];
    struct mr_track *track = &block->memory->ledger.tracks[index];
    uint64_t first = track->cut, entries = (uint64_t)lane->entry_mask + 1;
    uint32_t waiting = mr_head_messages_past(mr_seen_bell(block, index)[0], first);
    if (!waiting || mr_session_is_shut_out(block, index))
        return false;
    /* [vacate] Nothing on the device uses the places of the messages below this. */
    uint64_t finished =
        mr_group_share(group, group.lane == 0 ? mr_load_acquire(&lane->account->finished) : 0);
    uint32_t count = waiting > entries ? 0 : (uint32_t)mr_min(waiting, MR_ADMIT_MESSAGES);
    count = (uint32_t)mr_min(count, entries - (first - finished));
    mr_session_describe(block, index, count);
    count = mr_session_count_placed(block, index, count, finished);
    bool has_table = false;
    for (uint32_t i = group.lane; i < count; i += group.width)
        has_table |= mr_lane_item(lane, first + i)->parts > 1;
    has_table = mr_group_any(group, has_table);
    if (group.lane == 0 && count) {
        track->bytes_left = mr_extents(lane, first + count - 1)->input.end - track->bytes_cut;
        track->unchecked = has_table ? count : 0;
        mr_session_admit_up_to(block, index, first + count);
    } else if (group.lane == 0 && finished == first) {
        mr_session_bar(block, index);
    }
    mr_group_sync(group);
    return count;
}

/* Whether a fetched table of parts is just as a writer lays one out. */
MR_FN bool mr_table_is_sound(const struct mr_item *item)
{
    const struct mr_span *table = (const struct mr_span *)item->input;
    uint64_t end = item->parts * sizeof *table;
    bool is_sound = true;
    for (uint32_t i = 0; i < item->parts; i++) {
        is_sound &= table[i].at == mr_padded(end) &&
                    !(table[i].size & MR_LAST_PART) == (i + 1 < item->parts);
        end = mr_padded(end) + mr_span_size(table[i]);
    }
    return is_sound && end == item->size;
}

#endif
