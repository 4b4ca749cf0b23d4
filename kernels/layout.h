/* The memory that the host and the kernels share. docs/protocol.md explains how it is used.
 *
 * Hardware assumptions: an aligned 8-byte load or store is indivisible across the link, and nothing
 * wider is; no read-modify-write is atomic across it. So every word that crosses has one writer,
 * and sits 128 bytes from another writer's. */
#ifndef MILLRACE_KERNELS_LAYOUT_H
#define MILLRACE_KERNELS_LAYOUT_H

#include <millrace/detail/slot.h>

/* Raise this with any change to kernels/ or include/millrace/detail/ that a compiled stage sees. */
#define MR_LAYOUT_VERSION 5

#define MR_MAX_QUEUES 64
#define MR_MAX_STAGES 16
#define MR_MAX_HOPS (MR_MAX_STAGES + 1) /* hop 0 is the producer */
#define MR_MAX_DEVICES 16               /* the devices of one pipeline */
#define MR_MAX_PARTS 65536
#define MR_MAX_OPTIONS 32
#define MR_LARGE_SLOTS 128 /* large messages in flight in one lane */

typedef uint64_t __attribute__((may_alias)) mr_word_t;

/* Shares out at most 32 things. A warp takes them in one pass, with no loop left in the code. */
#ifdef __CUDACC__
#define MR_FOR_EACH(group, i, count) if (uint32_t i = (group).lane; i < (count))
#define MR_ROLLED _Pragma("unroll 1")
#else
#define MR_ROLLED
#define MR_FOR_EACH(group, i, count)                                                               \
    for (uint32_t i = (group).lane; (i) < (count); (i) += (group).width)
#endif

/* ---- Doorbells ---- */

#define MR_BELL_WORDS 32
#define MR_ECHOES 2 /* further copies of an inbound express message, which are polled in turn */

/* Word 0 is the head (slot.h); the rest carry an express message (express.h). */
struct MR_ALIGNED(256) mr_bell {
    uint64_t words[MR_BELL_WORDS];
};

/* ---- Lanes ---- */

/* `hop` is the one stage to flush, or 0 at the end of the stream. */
MR_FN uint64_t mr_marker_make(uint32_t source, uint32_t branch, uint32_t hop)
{
    return source | (uint64_t)branch << 32 | (uint64_t)hop << 40;
}

#define MR_MARKER_SOURCE(tag) ((uint32_t)(tag))
#define MR_MARKER_BRANCH(tag) ((uint32_t)((tag) >> 32) & 31)
#define MR_MARKER_HOP(tag) ((uint32_t)((tag) >> 40))

/* A writer whose lane is empty may skip the rest of its ring, if that is at least so long. */
#define MR_LEAST_GAP_BYTES (2U << 20)

/* A message too big for the ring. Its room follows its padded bytes, on both sides. */
struct MR_ALIGNED(32) mr_large {
    uint8_t *host, *device;
    uint64_t sequence;
    uint32_t size, seat; /* `device` is on that seat's */
};

#define MR_SHEAF_MESSAGES 16U

struct MR_ALIGNED(16) mr_band {
    uint64_t end;        /* the sequence after the sheaf's last; any other marks it as stale */
    uint64_t room_bytes; /* of each message */
};

/* Stands for the descriptors of messages that lie side by side and differ only in their bytes. They
 * begin at a multiple of MR_SHEAF_MESSAGES, and are committed together. */
struct MR_ALIGNED(64) mr_sheaf {
    struct mr_descriptor first;
    struct mr_band band;
};

/* The hop of an item that was dealt to another device. Its result has no status. */
#define MR_ELSEWHERE 0xff

/* A message on the device. Each stage in turn replaces its result. */
struct MR_ALIGNED(32) mr_item {
    uint64_t tag, time_ns;
    uint8_t *input, *room;
    struct mr_result result;
    uint32_t size, parts;        /* as accepted */
    uint32_t live_from, live_to; /* what the result uses of the room */
    uint8_t *host_room;
    uint32_t at;
    uint8_t large;
    uint8_t hop;     /* the latest to have finished with it */
    uint16_t paused; /* the next hop has begun, and left its draft */

    uint32_t key_cell, key_turn;
    struct mr_draft draft;
    uint64_t tally, jobs_done, refusal; /* of its slices; refusal is 8 * reason + MR_FILTER */
};

/* A span of a ring, in free-running positions. */
struct mr_extent {
    uint32_t at, end;
};

struct MR_ALIGNED(16) mr_extents {
    struct mr_extent input, room;
};

/* What the device knows of a guest's lane, out of the guest's reach. Two mr_extents for each entry
 * follow it. */
struct MR_ALIGNED(128) mr_account {
    uint64_t finished;                   /* messages whose results have been shipped */
    uint64_t verdicts[MR_CANCELLED + 1]; /* but MR_PASS, which its track counts */
    uint8_t *exported;      /* a copy of device_bytes that the guest can read, or NULL */
    uint32_t keeps_outputs; /* as in mr_launch */
};

/* One source's path, from its writer to the readers. Entry n of each array is message n. */
struct mr_lane {
    struct mr_bell *host_bells;   /* into hop 0, then out of each seat's last hop */
    struct mr_bell *echoes;       /* of the first of those, or NULL */
    struct mr_bell *device_bells; /* out of each hop but the last */
    struct mr_descriptor *descriptors;
    struct mr_sheaf *sheaves; /* NULL for a guest or a client, and with several seats */
    struct mr_large *larges;
    struct mr_result *results;
    struct mr_item *items;
    uint8_t *host_bytes, *device_bytes; /* the ring, then the ring of rooms */
    struct mr_account *account;         /* NULL unless its writer is a guest */
    uint32_t entry_mask, ring_bytes;
};

MR_FN struct mr_item *mr_lane_item(const struct mr_lane *lane, uint64_t sequence)
{
    return &lane->items[sequence & lane->entry_mask];
}

#define MR_PAGE_BYTES 8192U

/* With several seats, a word for each page of the ring follows the results, with a bit for each
 * seat that has bytes there. They cover two laps, since a page can hold messages of both. */
MR_FN uint32_t mr_lane_page_count(const struct mr_lane *lane)
{
    return lane->ring_bytes / (MR_PAGE_BYTES / 2);
}

MR_FN uint64_t *mr_lane_page(const struct mr_lane *lane, uint32_t at)
{
    uint64_t *pages = (uint64_t *)(lane->results + lane->entry_mask + 1);
    return &pages[at / MR_PAGE_BYTES & (mr_lane_page_count(lane) - 1)];
}

MR_FN void mr_item_init(struct mr_item *item, uint32_t size, uint32_t parts)
{
    item->size = size;
    item->parts = parts;
    item->live_from = item->live_to = 0;
    item->large = item->hop = 0;
    item->paused = false;
}

MR_FN void mr_item_place(struct mr_item *item, const struct mr_lane *lane, uint32_t at,
                         uint32_t room_at)
{
    uint32_t mask = lane->ring_bytes - 1;
    item->input = lane->device_bytes + (at & mask);
    item->room = lane->device_bytes + lane->ring_bytes + (room_at & mask);
    item->host_room = lane->host_bytes + lane->ring_bytes + (room_at & mask);
    item->at = at;
}

MR_FN void mr_item_label(struct mr_item *item, const struct mr_descriptor *message)
{
    item->tag = message->tag;
    item->time_ns = message->time_ns;
}

/* For a message in the ring. Its label comes apart. */
MR_FN void mr_item_accept(struct mr_item *item, const struct mr_lane *lane,
                          const struct mr_descriptor *message)
{
    struct mr_result result = {{0, message->size},
                               0,
                               message->parts & MR_MAX_RESULT_PARTS,
                               MR_PASS,
                               message->parts ? 0 : MR_MARKER_BRANCH(message->tag)};
    mr_item_init(item, message->size, message->parts);
    mr_item_place(item, lane, message->at, message->room_at);
    item->result = result;
}

/* ---- Control ---- */

/* Launch n uses side n % 2 of everything that two overlapping launches cannot share. */
struct MR_ALIGNED(128) mr_presence {
    uint64_t entered, left; /* the latest launch whose first block came, and whose last went */
    uint64_t heartbeat;     /* changes about every millisecond while its leader leads */
};

/* What the kernels tell the server of a guest's lane. */
struct MR_ALIGNED(128) mr_receipt {
    uint64_t admitted, is_barred;
    uint64_t verdicts[MR_CANCELLED + 1];
};

struct mr_control {
    uint64_t retire MR_ALIGNED(128);   /* the control flag: launches up to this one must leave */
    uint64_t cancelled[MR_MAX_QUEUES]; /* messages below these counts are abandoned */
    uint64_t shut_lanes;               /* a bit for each guest that may put no more in */
    struct mr_presence presence[MR_MAX_HOPS][2];
    struct mr_receipt receipts[MR_MAX_QUEUES];
};

/* ---- Hops ---- */

#define MR_JOB_SLOTS 256

/* A piece of work for one block. */
struct MR_ALIGNED(16) mr_job {
    uint64_t first; /* messages */
    uint32_t count, lane;
    const uint8_t *from; /* producer: bytes to fetch */
    uint8_t *to;
    uint32_t bytes;      /* consumer: about how many its messages hold */
    uint32_t phase;      /* consumer: an mr_phase; producer: whether it checks tables */
    const void *options; /* producer: its first page's word, or NULL to fetch all the bytes */
    uint32_t first_slice, slices;
    uint32_t shipped; /* bytes of a large result that have reached the host */
    uint32_t resumed; /* slice_progress is valid */
};

/* A leader's place in one lane. */
struct mr_track {
    uint64_t cut;             /* messages put into jobs */
    uint64_t done, published; /* those finished, and those announced downstream */
    uint32_t lap_in, lap_out;
    union {
        uint64_t goal;   /* producer: the message count of the head being fetched */
        uint64_t passed; /* last hop: of a guest's messages */
    };
    uint32_t bytes_cut, bytes_left, larges_cut, larges_left, large_bytes_cut;
    union {
        uint32_t slices;    /* consumer: of the message being cut into slices */
        uint32_t unchecked; /* producer: a guest's messages whose tables await their check */
    };
    union {
        uint32_t slices_cut;
        uint32_t is_barred; /* producer: its guest has written rubbish */
    };
    const void *options; /* those under which the next message has begun */
    uint64_t barrier;    /* nothing more is cut until this many jobs have retired */
};

/* All that a leader knows. It travels with the baton. */
struct MR_ALIGNED(16) mr_ledger {
    uint64_t posted, retired; /* jobs */
    uint64_t express_posted;  /* `posted` at the latest express message */
    uint64_t next_lane;
    uint64_t job_done[MR_JOB_SLOTS]; /* its lane's `done` once the job retires, or 0 */
    uint8_t job_lane[MR_JOB_SLOTS];
    struct mr_track tracks[MR_MAX_QUEUES];
};

struct MR_ALIGNED(128) mr_turnstile {
    uint64_t arrivals, departures; /* blocks */
    uint64_t tickets MR_ALIGNED(128);
};

/* One kernel's state in device memory, which outlives its launches. */
struct mr_hop {
    uint64_t baton MR_ALIGNED(128); /* the launch whose leader holds the ledger, or 0 */
    uint64_t newest;                /* the latest launch to arrive */
    uint64_t ended MR_ALIGNED(128); /* the latest whose workers must leave */
    uint64_t retire;                /* the producer's copy of the control flag */
    uint64_t retired MR_ALIGNED(128);
    uint64_t is_quick; /* whether its stage's latest batch took little time for each message */
    uint64_t turns_asked MR_ALIGNED(128); /* for shipping in bulk */
    uint64_t turns_ended MR_ALIGNED(128);
    struct mr_turnstile turnstiles[2];
    uint64_t job_states[MR_JOB_SLOTS];
    struct mr_job jobs[MR_JOB_SLOTS];
    struct mr_ledger ledger;
};

/* ---- Launches ---- */

/* The stages in the order added: the trunk's, then those of each branch. */
struct mr_chain {
    uint32_t count;
    uint32_t tests; /* a bit for each stage that begins a branch */
    struct mr_bound bounds[MR_MAX_STAGES];
};

struct MR_ALIGNED(16) mr_plan {
    struct mr_control *control;
    struct mr_hop *hops;
    uint32_t hop_count, lane_count;
    uint32_t seat, seat_count;
    uint32_t has_guests; /* or may get some */
    struct mr_chain chain MR_ALIGNED(16);
    struct mr_lane lanes[MR_MAX_QUEUES] MR_ALIGNED(16);
};

/* A test sees the messages that no branch has taken, and takes those that it passes. It leaves the
 * others for the next test, or filters them if it is the last. */
enum mr_routing { MR_NO_TEST, MR_TEST, MR_LAST_TEST };

/* What a group writes in the roster while it works on a message. It is never 0. */
MR_FN uint64_t mr_signature_make(uint32_t lane, uint64_t sequence)
{
    return sequence << 8 | (lane + 1);
}

#define MR_SIGNATURE_LANE(word) ((uint32_t)((word)&0xff) - 1)
#define MR_SIGNATURE_SEQUENCE(word) ((word) >> 8)

/* The argument of every kernel. */
struct mr_launch {
    const struct mr_plan *plan;
    uint64_t number;      /* from 1 */
    uint64_t lease_ns;    /* 0: until told */
    uint64_t patience_ns; /* how long to stay while another hop is not running */
    uint32_t hop, blocks;
    uint32_t branch;  /* from 1; 0 is the trunk */
    uint32_t routing; /* an mr_routing */
    int32_t part;
    uint32_t source_state_bytes;
    uint32_t workspace_bytes; /* for each group */
    const void *options;
    uint32_t is_serial;     /* one item at a time, since an item may hold several keys */
    uint32_t keeps_outputs; /* on the device, since no reader wants their bytes on the host */
    uint32_t ships_in_turn; /* a link lies between the device and the host */
    uint8_t *shared_state, *source_states, *keys;
    uint64_t *slice_progress; /* for each job slot, a word for each thread */
    uint64_t *roster;         /* for each side and block, a word for each group */
};

#endif
