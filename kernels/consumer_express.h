/* A consumer's side of the flag-in-data path. The leader runs the stage on the chip and rings the
 * result onward. A message that cannot stay on that path is put in its ordinary place on the device
 * instead, where the next cut finds it. */
#ifndef MILLRACE_KERNELS_CONSUMER_EXPRESS_H
#define MILLRACE_KERNELS_CONSUMER_EXPRESS_H

#include "account.h"
#include "invoke.h"

MR_FN void mr_hop_glimpse(const struct mr_block *block, uint32_t lane, uint32_t index,
                          uint64_t word)
{
    (void)block, (void)lane, (void)index, (void)word;
}

MR_FN void mr_hop_expect(const struct mr_block *block)
{
    (void)block;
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

MR_FN mr_word_t *mr_express_payload(const struct mr_block *block, struct mr_result result)
{
    uint32_t at = result.parts ? result.span.at : 0;
    return (at & MR_IN_ROOM ? block->memory->room : block->memory->input) + (at & ~MR_IN_ROOM) / 8;
}

/* Rings the incoming header onward, with a new result. */
MR_FN void mr_express_ring(const struct mr_block *block, struct mr_group team, uint32_t lane,
                           struct mr_result result)
{
    struct mr_block_memory *memory = block->memory;
    const struct mr_track *track = &memory->ledger.tracks[lane];
    uint32_t lap = mr_express_next_lap(track->lap_out);
    const mr_word_t *payload = mr_express_payload(block, result);
    MR_FOR_EACH (team, i, MR_BELL_WORDS) {
        uint64_t field = mr_seen_bell(block, lane)[i] >> 8;
        field = i == 0 ? mr_head_make(0, 0, track->cut + 1, 0) >> 8 : field;
        field = i == MR_EXPRESS_RESULT ? mr_express_pack_result(result) : field;
        field = i == MR_EXPRESS_WORD ? field >> 32 << 32 | result.word : field;
        uint64_t bytes = mr_express_payload_word(payload, result.span.size, lap,
                                                 (uint32_t)mr_max(i, MR_EXPRESS_FIRST_PAYLOAD));
        mr_ring_express(&memory->bells_out[lane]->words[i],
                        i < MR_EXPRESS_FIRST_PAYLOAD ? field << 8 | lap : bytes);
    }
    if (team.lane == 0 && mr_keeps_account(block, lane)) {
        mr_ring_express(&memory->plan.lanes[lane].account->finished, track->cut + 1);
        mr_account_add(block, lane, result.status, 1);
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

/* Gives the whole team the result of a call that only its first thread has made. */
MR_FN struct mr_result mr_express_share(struct mr_group team, struct mr_result result, bool *fits)
{
    uint64_t packed = (uint64_t)result.word << 32 | mr_express_pack_result(result);
    packed = mr_group_share(team, *fits ? packed : 0);
    *fits = packed != 0;
    return mr_express_unpack_result((uint32_t)packed, (uint32_t)(packed >> 32));
}

/* Runs the stage, and rings its result onward if that fits. */
MR_FN bool mr_express_run(const struct mr_block *block, struct mr_group team, struct mr_call *call)
{
    struct mr_result result = call->result;
    bool finished = false, fits = false;
    if (team.lane < call->group.width) {
        mr_sign(block, mr_signature_make(call->source, call->sequence));
        finished = mr_call_run_plain(call);
        result = mr_call_result(block, call);
        fits = finished && mr_express_fits(result);
    }
    mr_group_sync(team);
    if (team.lane == 0)
        mr_sign(block, 0);
    if (MR_STAGE_GROUP == MR_THREAD)
        result = mr_express_share(team, result, &fits);
    if (fits) {
        mr_express_ring(block, team, call->source, result);
        return true;
    }
    struct mr_item *item = mr_express_spill(block, team, call->source, call->share.end);
    if (team.lane == 0)
        mr_call_save(block, call, item, finished);
    return false;
}

/* What a stage leaves unwritten must not show one guest the bytes of another. */
MR_FN void mr_express_scrub(const struct mr_block *block, struct mr_group team, uint32_t lane)
{
    struct mr_block_memory *memory = block->memory;
    for (uint32_t i = team.lane; i < sizeof memory->input / 8; i += team.width)
        memory->input[i] = 0;
    for (uint32_t i = team.lane; i < sizeof memory->room / 8; i += team.width)
        memory->room[i] = 0;
    mr_group_sync(team);
    if (team.lane == 0)
        memory->express_lane = lane;
}

/* Returns whether the message went onward. */
MR_FN bool mr_express_serve(const struct mr_block *block, struct mr_group team, uint32_t lane,
                            bool is_fresh)
{
    struct mr_block_memory *memory = block->memory;
    const uint64_t *words = mr_seen_bell(block, lane);
    struct mr_express express = mr_express_read_header(words);
    if (is_fresh) { /* constants, with which most of what follows folds away */
        struct mr_result as_written = {{0, express.result.span.size}, 0, 1, MR_PASS, 0};
        express.result = as_written;
        express.size = as_written.span.size;
    }
    struct mr_item item;
    mr_express_describe(block, &express, &item);
    item.input = (uint8_t *)memory->input;
    item.room = (uint8_t *)memory->room;
    mr_express_read_payload(team, words, mr_express_payload(block, item.result));
    mr_group_sync(team);

    struct mr_call call =
        mr_call_open(block, &item, lane, memory->ledger.tracks[lane].cut, memory->options);
    call.tally = &memory->job_number; /* any word will do, as there are no slices */
    call.until_ns = 1;                /* long work belongs with the workers */
    if (mr_call_is_plain(&call) && call.share.end <= MR_EXPRESS_ROOM_BYTES)
        return mr_express_run(block, team, &call);
    if (call.result.parts == 0)
        mr_express_ring(block, team, lane, item.result);
    else
        mr_express_spill(block, team, lane, (uint32_t)mr_padded(item.live_to));
    return call.result.parts == 0;
}

MR_FN struct mr_group mr_hop_team(const struct mr_block *block)
{
    return mr_group_within(block->group, MR_STAGE_GROUP == MR_BLOCK ? MR_BLOCK : MR_WARP);
}

MR_FN void mr_hop_express(const struct mr_block *block, uint32_t lane, bool is_fresh)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    uint32_t lap = mr_head_lap(mr_seen_bell(block, lane)[0]);
    if (!mr_express_is_whole(team, mr_seen_bell(block, lane), lap))
        return;
    if (block->memory->express_lane != lane && block->memory->plan.has_guests)
        mr_express_scrub(block, team, lane);
    struct mr_block known = *block;
    if (is_fresh) {
        known.launch.hop = 1;
        known.launch.branch = known.launch.routing = 0;
    }
    bool went_on = mr_express_serve(&known, team, lane, is_fresh);
    mr_group_sync(team);
    if (team.lane == 0) {
        track->lap_in = lap;
        track->options = block->launch.options;
    }
    if (team.lane == 0 && went_on) {
        track->lap_out = mr_express_next_lap(track->lap_out);
        track->published = track->done = ++track->cut;
    }
    mr_group_sync(team);
}

#endif
