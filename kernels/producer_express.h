/* The producer's side of the flag-in-data path: it rings a whole message onward. */
#ifndef MILLRACE_KERNELS_PRODUCER_EXPRESS_H
#define MILLRACE_KERNELS_PRODUCER_EXPRESS_H

#include "admit.h"

#define MR_POLL_GAP_CYCLES 640U /* a little under a read of the link, shared among the copies */

MR_FN struct mr_group mr_hop_team(const struct mr_block *block)
{
    return mr_group_within(block->group, MR_WARP);
}

MR_FN uint32_t mr_hop_team_count(const struct mr_block *block)
{
    return block->group.width / mr_hop_team(block).width;
}

/* Takes the whole message that `words` hold. */
MR_FN void mr_express_take(const struct mr_block *block, uint32_t lane, const uint64_t *words,
                           struct mr_onward onward)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    mr_express_forward(team, words, onward);
    mr_group_sync(team);
    if (team.lane == 0)
        mr_express_count(track, words);
}

MR_FN void mr_hop_express(const struct mr_block *block, uint32_t lane)
{
    struct mr_group team = mr_hop_team(block);
    const uint64_t *words = mr_seen_bell(block, lane);
    struct mr_onward onward = mr_onward_make(block, lane);
    if (!mr_express_is_whole(team, words, mr_head_lap(words[0])))
        return;
    if (block->memory->plan.lanes[lane].account)
        mr_admit_express(block, team, lane, words, onward, mr_express_is_fresh(words),
                         MR_NO_PLACES);
    else
        mr_express_take(block, lane, words, onward);
    mr_group_sync(team);
}

/* ---- The vigil ---- */

#define MR_NO_TEAM UINT32_MAX

/* Teams hand a turn round through a barrier each. The cpu has one team, and no link to pace. */
#ifdef __CUDACC__
MR_FN void mr_turn_await(uint32_t team)
{
    asm volatile("barrier.sync %0, 64;" : : "r"(team + 1) : "memory");
}

MR_FN void mr_turn_give(uint32_t team)
{
    asm volatile("barrier.arrive %0, 64;" : : "r"(team + 1) : "memory");
}

/* Reads that drift together would leave a long gap behind them. */
MR_FN void mr_vigil_pace(struct mr_vigil *vigil)
{
    uint32_t last = vigil->asked_cycles, now;
    while ((now = (uint32_t)clock()) - last < MR_POLL_GAP_CYCLES)
        continue;
    __syncwarp();
    if (threadIdx.x % MR_WARP_WIDTH == 0)
        vigil->asked_cycles = now;
}
#else
#define mr_turn_await(team) (void)0
#define mr_turn_give(team) (void)0
#define mr_vigil_pace(vigil) (void)0
#endif

/* Reads one copy of the bell into this team's words. A second line costs the link more, so it
 * expects a message like the last. */
MR_FN void mr_vigil_read(const struct mr_block *block, uint32_t copy, uint64_t *words)
{
    struct mr_group team = mr_hop_team(block);
    const struct mr_lane *lane = block->memory->plan.lanes;
    const struct mr_bell *bell = copy ? &lane->echoes[copy - 1] : lane->host_bells;
    uint32_t count = mr_express_fills(words, MR_BELL_WORDS / 2) ? MR_BELL_WORDS : MR_BELL_WORDS / 2;
    mr_group_sync(team);
    MR_FOR_EACH (team, i, MR_BELL_WORDS)
        words[i] = i < count ? mr_hear_express(&bell->words[i]) : 0;
    mr_group_sync(team);
}

/* Takes the next express message if these words have it. Returns whether something else waits. */
MR_FN bool mr_vigil_examine(const struct mr_block *block, const uint64_t *words, bool is_guest)
{
    struct mr_group team = mr_hop_team(block);
    const struct mr_track *track = block->memory->ledger.tracks;
    struct mr_onward onward = mr_onward_make(block, 0);
    uint64_t places = block->memory->vigil.expected_places;
    uint32_t lap = mr_express_next_lap(track->lap_in);
    bool is_fresh = mr_express_is_fresh(words);
    if (!mr_express_is_whole(team, words, lap))
        return mr_head_lap(words[0]) != lap && mr_head_is_past(words[0], track->cut);
    if (is_guest)
        return !mr_admit_express(block, team, 0, words, onward, is_fresh, places);
    mr_express_take(block, 0, words, onward);
    return false;
}

/* A read of the link takes over a microsecond, and two of one line wait for each other. So a team
 * for each copy of the bell keeps a read in flight, and they examine theirs in turn. A read that
 * starts after another has come back is no older, so the next look cannot go back in time. */
MR_FN void mr_hop_keep_vigil(const struct mr_block *block, uint64_t until_ns)
{
    struct mr_group team = mr_hop_team(block);
    struct mr_vigil *vigil = &block->memory->vigil;
    bool is_guest = block->memory->plan.lanes[0].account;
    uint32_t copies = block->memory->plan.lanes[0].echoes ? 1 + MR_ECHOES : 1;
    uint32_t teams = (uint32_t)mr_min(mr_hop_team_count(block), copies);
    uint32_t mine = block->group.lane / team.width, next = (mine + 1) % teams;
    if (mine >= teams)
        return;
    uint64_t *words = block->memory->heard[mine];
    if (next == 0 && teams > 1) {
        if (team.lane == 0)
            vigil->ender = MR_NO_TEAM;
        mr_turn_give(0);
    }
    for (uint32_t copy = mine, ender = MR_NO_TEAM; ender == MR_NO_TEAM;) {
        mr_vigil_read(block, copy, words);
        if (teams > 1)
            mr_turn_await(mine);
        bool is_over = mr_vigil_examine(block, words, is_guest);
        ender = teams > 1 ? vigil->ender : MR_NO_TEAM;
        if (mr_group_any(team, is_over || mr_clock_ns() > until_ns) && ender == MR_NO_TEAM)
            ender = mine;
        if (team.lane == 0)
            vigil->ender = ender;
        if (team.lane == 0 && is_guest)
            mr_admit_foresee(block);
        if (teams > 1 && ender != next) {
            mr_vigil_pace(vigil);
            mr_turn_give(next);
        }
        copy = copy + teams < copies ? copy + teams : mine;
    }
}

#endif
