/* The leader: the block that watches the doorbells, cuts what arrives into jobs, and announces
 * finished jobs downstream in order. With no workers on the device it runs the jobs itself. */
#ifndef MILLRACE_KERNELS_LEADER_H
#define MILLRACE_KERNELS_LEADER_H

#include "account.h"
#include "jobs.h"

#define MR_CUTS_PER_ROUND 16
#define MR_OWN_JOB_NS 100000U /* a job may keep the leader from the doorbells this long */
#define MR_ALONE_NS 5000000U  /* a busy kernel gives way to an absent peer after this */
#define MR_BEAT_NS 1000000U
#define MR_BATON_NS 20000000U

#ifdef __CUDACC__
#define MR_VIGIL_NS 250000U
#else
#define MR_VIGIL_NS 2000U /* it spins, on a core that others may need */
#endif

struct mr_leader {
    uint64_t arrived_ns, accompanied_ns, beat_ns; /* lane 0 only */
    uint64_t first_retired;
    uint32_t quiet_rounds;
    bool eager;    /* there may be work that no change of a watched word will announce */
    bool is_brief; /* a vigil may have seen a change already */
    bool has_looked, is_leaving;
};

/* ---- The baton ---- */

/* Lane 0 only. */
MR_FN bool mr_baton_await(const struct mr_block *block, uint64_t arrived_ns)
{
    uint64_t number = block->launch.number, lease_ns = block->launch.lease_ns;
    uint64_t deadline_ns = arrived_ns + (lease_ns ? mr_min(lease_ns, MR_BATON_NS) : MR_BATON_NS);
    mr_atomic_max(&block->hop->newest, number);
    /* [baton] The ledger is as the last leader left it. */
    for (uint32_t spins = 0; !mr_atomic_swap_if(&block->hop->baton, 0, number); spins++) {
        if (mr_clock_ns() > deadline_ns || mr_load_relaxed(&block->hop->newest) > number)
            return false;
        mr_pause(spins);
    }
    return true;
}

MR_FN uint64_t mr_ledger_bytes(const struct mr_block *block)
{
    uint64_t unused = MR_MAX_QUEUES - block->memory->plan.lane_count;
    return sizeof(struct mr_ledger) - unused * sizeof(struct mr_track);
}

MR_FN const uint64_t *mr_signal_address(const struct mr_block *block, uint32_t index)
{
    const struct mr_plan *plan = &block->memory->plan;
    if (index == MR_WATCH_RETIRE)
        return block->launch.hop == 0 ? &plan->control->retire : &plan->hops[0].retire;
    if (index == MR_WATCH_NEWEST)
        return &block->hop->newest;
    if (index == MR_WATCH_ARRIVALS)
        return &mr_turnstile(block)->arrivals;
    if (index == MR_WATCH_QUICK)
        return &block->hop->is_quick;
    uint32_t hop = index - MR_WATCH_BATONS;
    return hop < plan->hop_count ? &plan->hops[hop].baton : NULL;
}

MR_FN void mr_leader_settle_in(const struct mr_block *block)
{
    struct mr_block_memory *memory = block->memory;
    struct mr_group group = block->group;
    uint32_t hop = block->launch.hop, lanes = memory->plan.lane_count;
    for (uint32_t i = group.lane; i < MR_WATCH_JOBS; i += group.width)
        memory->signals[i] = mr_signal_address(block, i);
    for (uint32_t i = group.lane; i < lanes; i += group.width) {
        const struct mr_lane *lane = &memory->plan.lanes[i];
        memory->bells_in[i] = hop == 0 ? &lane->host_bells[0] : &lane->device_bells[hop - 1];
        memory->bells_out[i] = mr_is_last_hop(block) ? &lane->host_bells[1 + memory->plan.seat]
                                                     : &lane->device_bells[hop];
    }
    for (uint32_t i = group.lane; i < MR_WATCH_BELLS + lanes * MR_BELL_WORDS; i += group.width)
        memory->seen[i] = i < MR_WATCH_BELLS ? 0 : MR_EXPRESS_NO_WORD;
    if (group.lane == 0) {
        memory->waypoint_lane = memory->waypoint_count = memory->waypoints_used = 0;
        memory->express_lane = MR_MAX_QUEUES;
    }
    if (block->launch.options)
        mr_copy_words(group, memory->options, block->launch.options, sizeof memory->options);
    mr_copy_words(group, &memory->ledger, &block->hop->ledger, mr_ledger_bytes(block));
}

MR_FN bool mr_leader_begin(const struct mr_block *block, struct mr_leader *leader)
{
    leader->arrived_ns = mr_clock_ns();
    bool is_first = block->group.lane == 0;
    if (!mr_group_any(block->group, is_first && mr_baton_await(block, leader->arrived_ns)))
        return false;
    mr_leader_settle_in(block);
    leader->accompanied_ns = mr_clock_ns();
    leader->first_retired = block->memory->ledger.retired;
    leader->eager = true;
    return true;
}

MR_FN void mr_leader_end(const struct mr_block *block)
{
    mr_group_sync(block->group); /* a recall can come straight after a change to the ledger */
    mr_copy_words(block->group, &block->hop->ledger, &block->memory->ledger,
                  mr_ledger_bytes(block));
    /* [baton] Publishes the ledger to the next leader. */
    if (block->group.lane == 0)
        mr_store_release(&block->hop->baton, 0);
}

/* ---- One round ---- */

MR_FN const uint64_t *mr_watched_address(const struct mr_block *block, uint32_t index)
{
    const struct mr_block_memory *memory = block->memory;
    if (index >= MR_WATCH_BELLS)
        return &memory->bells_in[(index - MR_WATCH_BELLS) / MR_BELL_WORDS]
                    ->words[index % MR_BELL_WORDS];
    if (index < MR_WATCH_JOBS)
        return memory->signals[index];
    uint64_t oldest = memory->ledger.retired;
    uint64_t number = oldest + (index - oldest) % MR_JOB_WINDOW;
    return number < memory->ledger.posted ? mr_job_state(block, number) : NULL;
}

MR_FN bool mr_watch(const struct mr_block *block, uint32_t index, const uint64_t *address)
{
    if (!address)
        return false;
    /* [submit] [announce] Messages below a head are complete. [finish] So is a done job's work. */
    uint64_t before = block->memory->seen[index], value = mr_load_acquire_sys(address);
    block->memory->seen[index] = value;
    return value != before;
}

/* Reads all watched words at once, a thread for each, so that a poll costs one crossing of the
 * link however many there are. Returns when one has changed, or it is time to read the clock. */
MR_FN void mr_leader_look(const struct mr_block *block, struct mr_leader *leader)
{
    struct mr_group group = block->group;
    uint32_t count = MR_WATCH_BELLS + block->memory->plan.lane_count * MR_BELL_WORDS;
    const uint64_t *mine = group.lane < count ? mr_watched_address(block, group.lane) : NULL;
    mr_group_sync(group);
    uint32_t polls = leader->eager || leader->is_brief ? 1 : MR_POLLS_PER_ROUND;
    for (leader->is_brief = false; polls; polls--) {
        bool changed = mr_watch(block, group.lane, mine);
        for (uint32_t i = group.lane + group.width; i < count; i += group.width)
            changed |= mr_watch(block, i, mr_watched_address(block, i));
        if (mr_group_any(group, changed)) {
            leader->quiet_rounds = 0;
            return;
        }
    }
    if (!leader->eager)
        mr_pause(leader->quiet_rounds++);
}

MR_FN void mr_leader_take_express(const struct mr_block *block)
{
    struct mr_group team = mr_hop_team(block);
    uint32_t mine = block->group.lane / team.width, teams = mr_hop_team_count(block);
    bool has_met_one = false;
    for (uint32_t lane = mine; mine < teams && lane < block->memory->plan.lane_count; lane += teams)
        if (mr_has_express(block, lane)) {
            mr_hop_express(block, lane);
            has_met_one = true;
        }
    if (mr_group_any(block->group, has_met_one) && block->group.lane == 0)
        block->memory->ledger.express_posted = block->memory->ledger.posted;
}

/* While a lone source sends one small message at a time, its bell and nothing else is watched for a
 * while. With no fence and a known lane, that saves over a microsecond. */
MR_FN void mr_leader_keep_vigil(const struct mr_block *block, struct mr_leader *leader)
{
    const struct mr_ledger *ledger = &block->memory->ledger;
    uint64_t lease_ns = block->launch.lease_ns;
    if (block->memory->plan.lane_count > 1 || block->launch.hop > 1 || block->launch.branch ||
        !leader->has_looked || ledger->posted != ledger->retired ||
        ledger->express_posted != ledger->posted || mr_has_express(block, 0))
        return;
    if (block->group.lane == 0)
        block->memory->vigil.expected_places = MR_NO_PLACES;
    mr_group_sync(block->group);
    mr_hop_keep_vigil(block,
                      mr_clock_ns() + (lease_ns ? mr_min(lease_ns / 8, MR_VIGIL_NS) : MR_VIGIL_NS));
    mr_group_sync(block->group);
    leader->is_brief = true;
}

MR_FN bool mr_seen_job_is(const struct mr_block *block, uint64_t number, enum mr_job_state state)
{
    return block->memory->seen[MR_WATCH_JOBS + number % MR_JOB_WINDOW] ==
           mr_job_word(number, state);
}

MR_FN void mr_leader_announce(const struct mr_block *block, uint32_t lane)
{
    struct mr_track *track = &block->memory->ledger.tracks[lane];
    if (track->published == track->done)
        return;
    track->published = track->done;
    uint64_t *head = &block->memory->bells_out[lane]->words[0];
    uint64_t value = mr_head_make(track->lap_out, 0, track->done, 0);
    /* [announce] Publishes finished messages to the next hop. [deliver] Or to the readers. */
    if (mr_is_last_hop(block)) { /* NOLINT(bugprone-branch-clone): the cpu has one scope */
        mr_store_release_sys(head, value);
    } else {
        mr_store_release(head, value);
    }
}

MR_FN void mr_leader_retire(const struct mr_block *block)
{
    struct mr_group group = block->group;
    struct mr_ledger *ledger = &block->memory->ledger;
    if (!mr_seen_job_is(block, ledger->retired, MR_DONE))
        return;
    mr_group_sync(group);
    if (group.lane == 0) {
        for (; mr_seen_job_is(block, ledger->retired, MR_DONE); ledger->retired++) {
            uint32_t slot = ledger->retired % MR_JOB_SLOTS;
            struct mr_track *track = &ledger->tracks[ledger->job_lane[slot]];
            track->done = mr_max(track->done, ledger->job_done[slot]);
        }
        mr_store_relaxed(&block->hop->retired, ledger->retired);
    }
    mr_group_sync(group);
    mr_accounts_settle(block);
    for (uint32_t lane = group.lane; lane < block->memory->plan.lane_count; lane += group.width)
        mr_leader_announce(block, lane);
    mr_group_sync(group);
}

/* Takes a job from each lane in turn. Returns whether it stopped short of all there is. */
MR_FN bool mr_leader_cut(const struct mr_block *block)
{
    struct mr_ledger *ledger = &block->memory->ledger;
    uint32_t lanes = block->memory->plan.lane_count, lane = (uint32_t)ledger->next_lane;
    lane = lane < lanes ? lane : 0; /* its guest has left */
    uint32_t free_slots = mr_hop_job_limit(block) - (uint32_t)(ledger->posted - ledger->retired);
    uint32_t cuts = 0, limit = (uint32_t)mr_min(free_slots, MR_CUTS_PER_ROUND);
    for (uint32_t misses = 0; misses < lanes && cuts < limit;) {
        bool was_cut = mr_hop_cut(block, lane);
        misses = was_cut ? 0 : misses + 1;
        cuts += was_cut;
        lane = lane + 1 == lanes ? 0 : lane + 1;
    }
    if (cuts && block->group.lane == 0)
        ledger->next_lane = lane;
    return cuts == MR_CUTS_PER_ROUND;
}

/* Cuts and posts jobs. Returns true if it kept one, in memory->job, for the leader to run. */
MR_FN bool mr_leader_dispatch(const struct mr_block *block, struct mr_leader *leader)
{
    struct mr_group group = block->group;
    struct mr_ledger *ledger = &block->memory->ledger;
    uint64_t first = ledger->posted;
    leader->eager = mr_leader_cut(block);
    if (ledger->posted == first)
        return false;
    bool keep = ledger->posted == ledger->retired + 1 && mr_hop_job_is_small(block);
    if (keep && group.lane == 0)
        block->memory->job_number = first;
    /* [post] Publishes the jobs to the workers. */
    for (uint64_t n = first + group.lane; !keep && n < ledger->posted; n += group.width)
        mr_store_release(mr_job_state(block, n), mr_job_word(n, MR_POSTED));
    mr_group_sync(group);
    leader->eager |= keep;
    return keep;
}

/* Lane 0 only. */
MR_FN bool mr_leader_must_leave(const struct mr_block *block, struct mr_leader *leader)
{
    const struct mr_block_memory *memory = block->memory;
    const struct mr_launch *launch = &block->launch;
    uint64_t now = mr_clock_ns();
    if (now - leader->beat_ns > MR_BEAT_NS)
        mr_store_relaxed_sys(&mr_presence(block)->heartbeat, leader->beat_ns = now);
    if (memory->seen[MR_WATCH_NEWEST] > launch->number ||
        (launch->lease_ns && now - leader->arrived_ns > launch->lease_ns))
        return true;

    /* A peer that is not running may be waiting for this kernel's place on the device. */
    bool is_alone = false;
    MR_ROLLED
    for (uint32_t hop = 0; hop < memory->plan.hop_count; hop++)
        is_alone |= memory->seen[MR_WATCH_BATONS + hop] == 0;
    if (!is_alone)
        leader->accompanied_ns = now;
    bool is_idle = memory->ledger.posted == memory->ledger.retired;
    return now - leader->accompanied_ns > (is_idle ? launch->patience_ns : MR_ALONE_NS);
}

MR_FN bool mr_leader_is_recalled(const struct mr_block *block)
{
    uint64_t retire = block->memory->seen[MR_WATCH_RETIRE];
    if (retire < block->launch.number)
        return false;
    if (block->launch.hop == 0 && block->group.lane == 0)
        mr_store_relaxed(&block->hop->retire, retire);
    return true;
}

/* Takes the oldest job if no worker will. A leader that leaves with nothing to show does so too,
 * so that the stream moves however short the lease. */
MR_FN bool mr_leader_help(const struct mr_block *block, const struct mr_leader *leader)
{
    uint64_t oldest = block->memory->ledger.retired;
    bool is_needed = block->memory->seen[MR_WATCH_ARRIVALS] <= 1 ||
                     (leader->is_leaving && oldest == leader->first_retired);
    if (!is_needed || oldest == block->memory->ledger.posted)
        return false;
    return mr_group_any(block->group, block->group.lane == 0 && mr_job_take(block, oldest));
}

/* Leads until there is a job to run in memory->job (true), or it is time to leave (false). */
MR_FN bool mr_leader_next(const struct mr_block *block, struct mr_leader *leader)
{
    struct mr_group group = block->group;
    mr_leader_retire(block);
    if (leader->has_looked && !leader->is_leaving)
        leader->is_leaving =
            mr_group_any(group, group.lane == 0 && mr_leader_must_leave(block, leader));
    while (!leader->is_leaving) {
        mr_leader_keep_vigil(block, leader);
        mr_leader_look(block, leader);
        leader->has_looked = true;
        mr_leader_take_express(block);
        mr_leader_retire(block);
        if (mr_leader_is_recalled(block))
            return false;
        if (mr_leader_dispatch(block, leader))
            return true;
        leader->is_leaving =
            mr_group_any(group, group.lane == 0 && mr_leader_must_leave(block, leader));
        if (mr_leader_help(block, leader)) {
            leader->eager = true;
            return true;
        }
    }
    return false;
}

/* Ends a job that the leader ran. Lane 0 only. */
MR_FN void mr_leader_put_down(const struct mr_block *block, bool finished)
{
    uint64_t number = block->memory->job_number, done = mr_job_word(number, MR_DONE);
    if (!finished) {
        mr_job_put_down(block, false);
        return;
    }
    /* Nobody else reads its work before it is announced, so this needs no release. */
    mr_store_relaxed(mr_job_state(block, number), done);
    block->memory->seen[MR_WATCH_JOBS + number % MR_JOB_WINDOW] = done;
}

#endif
