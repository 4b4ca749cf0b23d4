/* A consumer's side of the flag-in-data path. The leader runs the stage on the chip and rings the
 * result onward. A message that cannot stay on that path is put in its ordinary place on the device
 * instead, where the next cut finds it. */
#ifndef MILLRACE_KERNELS_CONSUMER_EXPRESS_H
#define MILLRACE_KERNELS_CONSUMER_EXPRESS_H

#include "account.h"
#include "invoke.h"

/* What serving a lane's next message will need, which a vigil works out before it comes. */
struct mr_errand {
    uint32_t lane;
    uint64_t sequence;
    struct mr_onward onward;
    uint64_t *signature;
};

MR_FN struct mr_group mr_hop_team(const struct mr_block *block)
{
    return mr_group_within(block->group, MR_STAGE_GROUP == MR_BLOCK ? MR_BLOCK : MR_WARP);
}

MR_FN uint32_t mr_hop_team_count(const struct mr_block *block)
{
    (void)block;
    return 1;
}

/* Fills in all of an item but its place. */
MR_FN void mr_express_describe(const struct mr_block *block, const struct mr_express *express,
                               struct mr_item *item)
{
    struct mr_span span = express->result.span;
    mr_item_init(item, express->size, 1);
    item->tag = express->tag;
    item->time_ns = express->time_ns;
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
MR_FN void mr_express_ring(const struct mr_block *block, const struct mr_errand *errand,
                           struct mr_result result)
{
    struct mr_group team = mr_hop_team(block);
    uint32_t lane = errand->lane, lap = mr_head_lap(errand->onward.head);
    const mr_word_t *payload = mr_express_payload(block, result);
    MR_FOR_EACH (team, i, MR_BELL_WORDS) {
        uint64_t field = (i ? mr_seen_bell(block, lane)[i] : errand->onward.head) >> 8;
        field = i == MR_EXPRESS_RESULT ? mr_express_pack_result(result) : field;
        field = i == MR_EXPRESS_WORD ? field >> 32 << 32 | result.word : field;
        uint64_t bytes = mr_express_payload_word(payload, result.span.size, lap,
                                                 (uint32_t)mr_max(i, MR_EXPRESS_FIRST_PAYLOAD));
        mr_ring_express(&errand->onward.words[i],
                        i < MR_EXPRESS_FIRST_PAYLOAD ? field << 8 | lap : bytes);
    }
    if (team.lane == 0 && mr_keeps_account(block, lane)) {
        mr_ring_express(&block->memory->plan.lanes[lane].account->finished, errand->sequence + 1);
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
MR_FN bool mr_express_run(const struct mr_block *block, const struct mr_errand *errand,
                          struct mr_call *call)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_result result = call->result;
    bool finished = false, fits = false;
    if (team.lane == 0)
        mr_store_relaxed(errand->signature, mr_signature_make(errand->lane, errand->sequence));
    if (team.lane < call->group.width) {
        finished = mr_call_run_plain(call);
        result = mr_call_result(block, call);
        fits = finished && mr_express_fits(result);
    }
    mr_group_sync(team);
    if (MR_STAGE_GROUP == MR_THREAD)
        result = mr_express_share(team, result, &fits);
    if (__builtin_expect(fits, true)) {
        mr_express_ring(block, errand, result);
    } else {
        struct mr_item *item = mr_express_spill(block, team, errand->lane, call->share.end);
        if (team.lane == 0)
            mr_call_save(block, call, item, finished);
    }
    if (team.lane == 0)
        mr_store_relaxed(errand->signature, 0);
    return fits;
}

/* Returns whether the message went onward. `is_fresh` is a constant, and true only where the
 * message is known to be as it was written. */
MR_FN bool mr_express_serve(const struct mr_block *block, const struct mr_errand *errand,
                            bool is_fresh)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_block_memory *memory = block->memory;
    const uint64_t *words = mr_seen_bell(block, errand->lane);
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
        mr_call_open(block, &item, errand->lane, errand->sequence, memory->options);
    call.tally = &memory->job_number; /* any word will do, as there are no slices */
    call.until_ns = 1;                /* long work belongs with the workers */
    if (__builtin_expect(mr_call_is_plain(&call) && call.share.end <= MR_EXPRESS_ROOM_BYTES, true))
        return mr_express_run(block, errand, &call);
    if (call.result.parts == 0)
        mr_express_ring(block, errand, item.result);
    else
        mr_express_spill(block, team, errand->lane, (uint32_t)mr_padded(item.live_to));
    return call.result.parts == 0;
}

/* What a stage leaves unwritten must not show one guest the bytes of another. */
MR_FN void mr_express_scrub(const struct mr_block *block, uint32_t lane)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_block_memory *memory = block->memory;
    if (memory->express_lane == lane || !memory->plan.has_guests)
        return;
    for (uint32_t i = team.lane; i < sizeof memory->input / 8; i += team.width)
        memory->input[i] = 0;
    for (uint32_t i = team.lane; i < sizeof memory->room / 8; i += team.width)
        memory->room[i] = 0;
    mr_group_sync(team);
    if (team.lane == 0)
        memory->express_lane = lane;
}

MR_FN struct mr_errand mr_errand_make(const struct mr_block *block, uint32_t lane)
{
    struct mr_errand errand = {lane, block->memory->ledger.tracks[lane].cut,
                               mr_onward_make(block, lane), mr_signature_place(block)};
    return errand;
}

/* Returns whether the message, which is whole, went onward. */
MR_FN bool mr_errand_run(const struct mr_block *block, const struct mr_errand *errand,
                         bool is_fresh)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_track *track = &block->memory->ledger.tracks[errand->lane];
    bool went_on = mr_express_serve(block, errand, is_fresh);
    mr_group_sync(team);
    if (team.lane == 0) {
        track->lap_in = mr_head_lap(mr_seen_bell(block, errand->lane)[0]);
        track->options = block->launch.options;
    }
    if (team.lane == 0 && went_on)
        mr_express_pass(track);
    mr_group_sync(team);
    return went_on;
}

MR_FN void mr_hop_express(const struct mr_block *block, uint32_t lane)
{
    const uint64_t *words = mr_seen_bell(block, lane);
    struct mr_errand errand = mr_errand_make(block, lane);
    if (!mr_express_is_whole(mr_hop_team(block), words, mr_head_lap(words[0])))
        return;
    mr_express_scrub(block, lane);
    mr_errand_run(block, &errand, false);
}

/* ---- The vigil ---- */

/* Returns whether the next express message is whole, in the lane's copy of its bell. The producer
 * writes every word, so that takes one vote. */
MR_FN bool mr_vigil_listen(const struct mr_block *block, uint64_t sequence, uint64_t until_ns)
{
    struct mr_group team = mr_hop_team(block);
    const uint64_t *bell = block->memory->bells_in[0]->words;
    uint32_t lap = mr_express_next_lap(block->memory->ledger.tracks[0].lap_in);
    for (bool is_over = mr_clock_ns() > until_ns;; is_over = mr_clock_ns() > until_ns) {
        bool is_torn = false;
        MR_FOR_EACH (team, i, MR_BELL_WORDS) {
            uint64_t word = block->memory->seen[MR_WATCH_BELLS + i] = mr_hear_express(&bell[i]);
            is_torn |= mr_head_lap(word) != lap;
            is_over |= (int)(i == 0) & is_torn & mr_head_is_past(word, sequence);
        }
        if (!mr_group_any(team, is_torn))
            return true;
        if (mr_group_any(team, is_over))
            return false;
    }
}

MR_FN void mr_hop_keep_vigil(const struct mr_block *block, uint64_t until_ns)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_block known = *block;
    if (block->group.lane >= team.width || (uint32_t)block->launch.part + 1 > 1)
        return;
    known.launch.hop = 1;
    known.launch.branch = known.launch.routing = 0;
    known.launch.part = 0;
    mr_express_scrub(block, 0);
    for (bool goes_on = true; goes_on;) {
        struct mr_errand errand = mr_errand_make(block, 0);
        goes_on = mr_vigil_listen(block, errand.sequence, until_ns) &&
                  mr_errand_run(&known, &errand, true) &&
                  !mr_group_any(team, mr_clock_ns() > until_ns);
    }
}

#endif
