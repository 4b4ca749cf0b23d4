/* A consumer's side of the flag-in-data path. The leader runs the stage on the chip and rings the
 * result onward. A message that cannot stay on that path is put in its ordinary place on the device
 * instead, where the next cut finds it. */
#ifndef MILLRACE_KERNELS_CONSUMER_EXPRESS_H
#define MILLRACE_KERNELS_CONSUMER_EXPRESS_H

#include "invoke.h"

MR_FN void mr_hop_glimpse(const struct mr_block *block, uint32_t lane, uint32_t index,
                          uint64_t word)
{
    (void)block, (void)lane, (void)index, (void)word;
}

/* Fills in all of an item but its place. */
MR_FN void mr_express_describe(const struct mr_block *block, const struct mr_express *express,
                               struct mr_item *item)
{
    struct mr_span span = express->result.span;
    mr_item_init(item, express->tag, express->time_ns, express->size, 1);
    item->result = express->result;
    item->hop = (uint8_t)(block->launch.hop - 1);
    if (span.at & MR_IN_ROOM) {
        item->live_from = span.at & ~MR_IN_ROOM;
        item->live_to = item->live_from + span.size;
    }
}

/* Rings the incoming header onward, with a new result. */
MR_FN void mr_express_ring(const struct mr_block *block, struct mr_group team, uint32_t lane,
                           struct mr_result result)
{
    struct mr_block_memory *memory = block->memory;
    const struct mr_track *track = &memory->ledger.tracks[lane];
    uint32_t lap = mr_express_next_lap(track->lap_out);
    const uint8_t *payload =
        mr_span_data((uint8_t *)memory->input, (uint8_t *)memory->room, result.span);
    for (uint32_t i = team.lane; i < MR_BELL_WORDS; i += team.width) {
        uint64_t field = mr_seen_bell(block, lane)[i] >> 8;
        field = i == MR_EXPRESS_RESULT ? mr_express_pack_result(result) : field;
        field = i == MR_EXPRESS_WORD ? field >> 32 << 32 | result.word : field;
        uint64_t word = i == 0 ? mr_head_make(lap, 0, track->cut + 1, 0) : field << 8 | lap;
        if (i >= MR_EXPRESS_FIRST_PAYLOAD)
            word = mr_express_payload_word(payload, result.span.size, lap, i);
        mr_ring_express(&memory->bells_out[lane]->words[i], word);
    }
}

/* Returns the item. `room_bytes` of the room are in use. */
MR_FN struct mr_item *mr_express_spill(const struct mr_block *block, struct mr_group team,
                                       uint32_t index, uint32_t room_bytes)
{
    const struct mr_block_memory *memory = block->memory;
    const struct mr_lane *lane = &memory->plan.lanes[index];
    struct mr_express express = mr_express_read_header(mr_seen_bell(block, index));
    struct mr_item *item = mr_lane_item(lane, memory->ledger.tracks[index].cut);
    if (team.lane == 0) {
        mr_express_describe(block, &express, item);
        mr_item_place(item, lane, express.at, express.room_at);
    }
    mr_group_sync(team);
    mr_copy_words(team, item->input, memory->input, mr_padded(express.size));
    mr_copy_words(team, item->room, memory->room, room_bytes);
    return item;
}

/* Runs the stage, and gives the whole team its result: packed, with its word in the upper half.
 * Returns 0 if it yielded or the result does not fit. */
MR_FN uint64_t mr_express_run(const struct mr_block *block, struct mr_group team,
                              struct mr_call *call, bool *finished)
{
    uint64_t outcome = 0;
    if (team.lane < call->group.width) {
        *finished = mr_call_run_plain(call);
        struct mr_result result = mr_call_result(call, block->launch.hop);
        if (*finished && mr_express_fits(result))
            outcome = (uint64_t)result.word << 32 | mr_express_pack_result(result);
    }
    mr_group_sync(team);
    return MR_STAGE_GROUP == MR_THREAD ? mr_group_share(team, outcome) : outcome;
}

/* Returns whether the message went onward. */
MR_FN bool mr_express_serve(const struct mr_block *block, struct mr_group team, uint32_t lane)
{
    struct mr_block_memory *memory = block->memory;
    const uint64_t *words = mr_seen_bell(block, lane);
    struct mr_express express = mr_express_read_header(words);
    struct mr_item item;
    mr_express_describe(block, &express, &item);
    item.input = (uint8_t *)memory->input;
    item.room = (uint8_t *)memory->room;
    mr_express_read_payload(team, words, mr_span_data(item.input, item.room, item.result.span));
    mr_group_sync(team);

    struct mr_call call =
        mr_call_open(block, &item, lane, memory->ledger.tracks[lane].cut, memory->options);
    call.tally = &memory->job_number; /* any word will do, as there are no slices */
    call.until_ns = 1;                /* long work belongs with the workers */
    if (item.result.parts == 0) {
        mr_express_ring(block, team, lane, item.result);
        return true;
    }
    if (!mr_call_is_plain(&call) || call.share.end > MR_EXPRESS_ROOM_BYTES) {
        mr_express_spill(block, team, lane, (uint32_t)mr_padded(item.live_to));
        return false;
    }
    bool finished = false;
    uint64_t outcome = mr_express_run(block, team, &call, &finished);
    if (outcome) {
        mr_express_ring(block, team, lane,
                        mr_express_unpack_result((uint32_t)outcome, (uint32_t)(outcome >> 32)));
        return true;
    }
    struct mr_item *spilled = mr_express_spill(block, team, lane, call.share.end);
    if (team.lane == 0)
        mr_call_save(block, &call, spilled, finished);
    return false;
}

MR_FN void mr_hop_express(const struct mr_block *block, uint32_t lane)
{
    struct mr_group team =
        mr_group_within(block->group, MR_STAGE_GROUP == MR_BLOCK ? MR_BLOCK : MR_WARP);
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    const uint64_t *words = mr_seen_bell(block, lane);
    bool is_whole = block->group.lane < team.width && mr_express_is_whole(team, words);
    bool went_on = is_whole && mr_express_serve(block, team, lane);
    mr_group_sync(block->group);
    if (is_whole && block->group.lane == 0)
        track->lap_in = mr_head_lap(words[0]);
    if (went_on && block->group.lane == 0) {
        track->lap_out = mr_express_next_lap(track->lap_out);
        track->published = track->done = ++track->cut;
    }
    mr_group_sync(block->group);
}

#endif
