/* A consumer's side of the flag-in-data path. The leader runs the stage on the chip and rings the
 * result onward. A message that cannot stay on that path is put in its ordinary place on the device
 * instead, where the next cut finds it. */
#ifndef MILLRACE_KERNELS_CONSUMER_EXPRESS_H
#define MILLRACE_KERNELS_CONSUMER_EXPRESS_H

#include "invoke.h"

MR_FN struct mr_item mr_express_item(const struct mr_block *block, const struct mr_express *express)
{
    struct mr_span span = express->result.span;
    struct mr_item item;
    mr_item_init(&item, express->tag, express->time_ns, express->size, 1);
    item.input = (uint8_t *)block->memory->input;
    item.room = (uint8_t *)block->memory->room;
    item.result = express->result;
    item.hop = (uint8_t)(block->launch.hop - 1);
    if (span.at & MR_IN_ROOM) {
        item.live_from = span.at & ~MR_IN_ROOM;
        item.live_to = item.live_from + span.size;
    }
    return item;
}

/* The result is in memory->item. */
MR_FN void mr_express_ring(const struct mr_block *block, struct mr_group team, uint32_t lane,
                           struct mr_express express)
{
    struct mr_block_memory *memory = block->memory;
    const struct mr_track *track = &memory->ledger.tracks[lane];
    uint32_t lap = mr_express_next_lap(track->lap_out);
    express.result = memory->item.result;
    const uint8_t *payload =
        mr_span_data((uint8_t *)memory->input, (uint8_t *)memory->room, express.result.span);
    for (uint32_t i = team.lane; i < MR_BELL_WORDS; i += team.width)
        mr_ring_express(&memory->bells_out[lane]->words[i],
                        i ? mr_express_word(&express, payload, lap, i)
                          : mr_head_make(lap, 0, track->cut + 1, 0));
}

MR_FN void mr_express_spill(const struct mr_block *block, struct mr_group team, uint32_t index,
                            const struct mr_express *express, uint32_t room_bytes)
{
    const struct mr_block_memory *memory = block->memory;
    const struct mr_lane *lane = &memory->plan.lanes[index];
    struct mr_item *item = mr_lane_item(lane, memory->ledger.tracks[index].cut);
    if (team.lane == 0) {
        *item = memory->item;
        mr_item_init(item, express->tag, express->time_ns, express->size, 1);
        mr_item_place(item, lane, express->at, express->room_at);
        item->live_from = memory->item.live_from;
        item->live_to = memory->item.live_to;
        item->hop = memory->item.hop;
        item->paused = memory->item.paused;
    }
    mr_group_sync(team);
    mr_copy_words(team, item->input, memory->input, mr_padded(express->size));
    mr_copy_words(team, item->room, memory->room, room_bytes);
}

/* Returns whether the message went onward. */
MR_FN bool mr_express_serve(const struct mr_block *block, struct mr_group team, uint32_t lane)
{
    struct mr_block_memory *memory = block->memory;
    const uint64_t *words = mr_seen_bell(block, lane);
    struct mr_express express = mr_express_read_header(words);
    struct mr_item item = mr_express_item(block, &express);
    mr_express_read_payload(team, words, mr_span_data(item.input, item.room, item.result.span));
    if (team.lane == 0) {
        memory->item.result = item.result;
        memory->item.live_from = item.live_from;
        memory->item.live_to = item.live_to;
        memory->item.hop = item.hop;
        memory->item.paused = false;
    }
    mr_group_sync(team);

    struct mr_call call =
        mr_call_open(block, &item, lane, memory->ledger.tracks[lane].cut, memory->options);
    call.tally = &memory->item.tally;
    call.until_ns = 1; /* long work belongs with the workers */
    bool can_run =
        call.share.end <= MR_EXPRESS_ROOM_BYTES && !mr_size_needs_step(item.result.span.size);
    if (can_run && mr_group_index(block) == 0)
        mr_call_close(block, &call, &memory->item, mr_call_run(&call));
    mr_group_sync(team);

    if (memory->item.hop == block->launch.hop && mr_express_fits(memory->item.result)) {
        mr_express_ring(block, team, lane, express);
        return true;
    }
    mr_express_spill(block, team, lane, &express, can_run ? call.share.end : call.share.scratch_at);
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
