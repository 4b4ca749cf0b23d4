/* What one block of a resident kernel knows, and what the producer and the consumer each supply.
 *
 * Functions that take a block are called by all its threads together. Only lane 0 changes the
 * block's memory, after a barrier that follows the others' last read and before one that precedes
 * their next. */
#ifndef MILLRACE_KERNELS_BLOCK_H
#define MILLRACE_KERNELS_BLOCK_H

#include "copy.h"
#include "express.h"

#define MR_BATCH_MESSAGES 512U
#define MR_FETCH_MESSAGES 512U /* of a job, counted from where its first sheaf would begin */
#define MR_JOB_WINDOW 32       /* the oldest jobs, which the leader watches */
#define MR_NO_PLACES UINT64_MAX

#ifdef __CUDACC__
#define MR_POLLS_PER_ROUND 64
#else
#define MR_POLLS_PER_ROUND 2
#endif

/* Places in the leader's list of watched words. */
enum mr_watch {
    MR_WATCH_RETIRE,
    MR_WATCH_NEWEST,
    MR_WATCH_ARRIVALS,
    MR_WATCH_QUICK,
    MR_WATCH_BATONS,
    MR_WATCH_JOBS = 32,
    MR_WATCH_BELLS = MR_WATCH_JOBS + MR_JOB_WINDOW,
    MR_WATCH_COUNT = MR_WATCH_BELLS + MR_MAX_QUEUES * MR_BELL_WORDS,
};

#define MR_MAX_WAYPOINTS 32

/* A place in a lane's backlog, at the end of a message. */
struct mr_waypoint {
    uint64_t messages;
    uint32_t at;
};

/* What the producer's teams share in a vigil. */
struct mr_vigil {
    uint64_t expected_places; /* of a guest's next express message */
    uint32_t asked_cycles;    /* when the latest read began */
    uint32_t ender;           /* the team that has ended it */
};

/* What a group has to know of a plain message beside its item: its stage's share of the room. */
struct MR_ALIGNED(8) mr_brief {
    uint32_t scratch_at, bytes;
};

/* On a GPU this is shared memory. */
struct mr_block_memory {
    struct mr_plan plan;
    struct mr_job job; /* the one being cut or run */
    uint64_t job_number;
    uint32_t place;                                /* among the blocks of both sides */
    uint64_t cancelled[MR_MAX_QUEUES], shut_lanes; /* as they were at the launch */

    /* The leader's alone: */
    struct mr_ledger ledger;
    const uint64_t *signals[MR_WATCH_JOBS];
    const struct mr_bell *bells_in[MR_MAX_QUEUES];
    struct mr_bell *bells_out[MR_MAX_QUEUES];
    uint64_t seen[MR_WATCH_COUNT];
    union {
        uint32_t key_cells[MR_BATCH_MESSAGES];          /* a consumer's */
        struct mr_waypoint waypoints[MR_MAX_WAYPOINTS]; /* the producer's */
    };
    uint32_t waypoint_lane, waypoint_count, waypoints_used;
    struct mr_vigil vigil;
    uint32_t express_lane; /* whose bytes the next two hold */
    /* An express message stays on the chip. Its payload may start anywhere in either. */
    mr_word_t input[2 * MR_EXPRESS_BUFFER_WORDS] MR_ALIGNED(16);
    union {
        mr_word_t room[MR_EXPRESS_ROOM_BYTES / 8 + MR_EXPRESS_BUFFER_WORDS] MR_ALIGNED(16);
        uint64_t heard[1 + MR_ECHOES][MR_BELL_WORDS]; /* in the producer's vigil */
        struct mr_brief briefs[MR_BATCH_MESSAGES];    /* of any block's batch */
        struct mr_sheaf sheaves[MR_FETCH_MESSAGES / MR_SHEAF_MESSAGES]; /* or its fetch */
    };
    struct mr_vector options[MR_MAX_OPTIONS + 1];
};

struct mr_block {
    struct mr_group group;
    struct mr_launch launch;
    struct mr_hop *hop;
    struct mr_block_memory *memory;
    uint8_t *workspace;
    uint64_t until_ns; /* when the current job must yield, or 0 */
};

MR_FN const uint64_t *mr_seen_bell(const struct mr_block *block, uint32_t lane)
{
    return &block->memory->seen[MR_WATCH_BELLS + lane * MR_BELL_WORDS];
}

MR_FN const struct mr_lane *mr_job_lane(const struct mr_block *block)
{
    return &block->memory->plan.lanes[block->memory->job.lane];
}

MR_FN bool mr_has_express(const struct mr_block *block, uint32_t lane)
{
    return mr_head_lap(mr_seen_bell(block, lane)[0]) != block->memory->ledger.tracks[lane].lap_in;
}

MR_FN struct mr_presence *mr_presence(const struct mr_block *block)
{
    return &block->memory->plan.control->presence[block->launch.hop][block->launch.number % 2];
}

MR_FN bool mr_is_last_hop(const struct mr_block *block)
{
    return block->launch.hop + 1 == block->memory->plan.hop_count;
}

MR_FN uint32_t mr_worker_count(const struct mr_block *block)
{
    return (uint32_t)mr_max(block->launch.blocks - 1, 1);
}

/* Enters memory->job in the ledger. `done` is what its lane has finished once it retires, or 0.
 * Lane 0 only. */
MR_FN void mr_ledger_add(const struct mr_block *block, uint64_t done)
{
    struct mr_ledger *ledger = &block->memory->ledger;
    uint32_t slot = ledger->posted++ % MR_JOB_SLOTS;
    ledger->job_done[slot] = done;
    ledger->job_lane[slot] = (uint8_t)block->memory->job.lane;
    block->hop->jobs[slot] = block->memory->job;
}

/* ---- Express messages ---- */

/* The words of an express message are ordered by their lap numbers, so a GPU needs no fence. On the
 * cpu, release and acquire are free, and show a sanitizer the order that the host's release gave.
 */
#ifdef __CUDACC__
#define mr_ring_express mr_store_relaxed_sys
#define mr_hear_express mr_load_relaxed_sys
#else
#define mr_ring_express mr_store_release
#define mr_hear_express mr_load_acquire
#endif

/* The bell through which a lane's next express message leaves, and the head that it will have. */
struct mr_onward {
    uint64_t *words;
    uint64_t head;
};

MR_FN struct mr_onward mr_onward_make(const struct mr_block *block, uint32_t lane)
{
    const struct mr_track *track = &block->memory->ledger.tracks[lane];
    struct mr_onward onward = {
        block->memory->bells_out[lane]->words,
        mr_head_make(mr_express_next_lap(track->lap_out), 0, track->cut + 1, 0)};
    return onward;
}

MR_FN void mr_express_forward(struct mr_group team, const uint64_t *words, struct mr_onward onward)
{
    MR_FOR_EACH (team, i, MR_BELL_WORDS)
        mr_ring_express(&onward.words[i],
                        i ? words[i] >> 8 << 8 | mr_head_lap(onward.head) : onward.head);
}

/* Enters a message that has gone onward. Lane 0 only. */
MR_FN void mr_express_pass(struct mr_track *track)
{
    track->lap_out = mr_express_next_lap(track->lap_out);
    track->published = track->done = ++track->cut;
}

/* The same in the producer. */
MR_FN void mr_express_count(struct mr_track *track, const uint64_t *words)
{
    struct mr_express express = mr_express_read_header(words);
    mr_express_pass(track);
    track->lap_in = mr_head_lap(words[0]);
    track->goal = track->cut;
    track->bytes_cut = express.at + (uint32_t)mr_padded(express.size);
}

/* ---- Supplied by each kernel ---- */

/* Jobs that may be in flight at once. */
MR_FN uint32_t mr_hop_job_limit(const struct mr_block *block);

/* The threads that serve an express message, and how many such teams may do so at once. */
MR_FN struct mr_group mr_hop_team(const struct mr_block *block);
MR_FN uint32_t mr_hop_team_count(const struct mr_block *block);

/* Takes the express message in this lane's bell, unless it is torn. Called by one team. */
MR_FN void mr_hop_express(const struct mr_block *block, uint32_t lane);

/* Takes the express messages of lane 0, until the time is up or anything else comes. */
MR_FN void mr_hop_keep_vigil(const struct mr_block *block, uint64_t until_ns);

/* Makes the lane's next job, if there is one, with mr_ledger_add(). */
MR_FN bool mr_hop_cut(const struct mr_block *block, uint32_t lane);

/* Whether memory->job is so short that handing it to another block would cost more. */
MR_FN bool mr_hop_job_is_small(const struct mr_block *block);

/* Runs memory->job. Returns false if it yielded, with its progress in memory->job. */
MR_FN bool mr_hop_run(const struct mr_block *block);

#endif
