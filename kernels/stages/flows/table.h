/* The table of flows, which every block counts into at once.
 *
 * There are two. Packets count into one, while a report reads and empties the other. */
#ifndef MILLRACE_STAGES_FLOWS_TABLE_H
#define MILLRACE_STAGES_FLOWS_TABLE_H

#include "tuple.h"

/* A stage works on at most this many packets of a source at once, in any order. With as many places
 * to spare, the first max= flows always get one, and the report picks them out afterwards. */
#define SPARE_FLOWS 131072

#define SLOT_FREE 0
#define SLOT_BUSY UINT64_MAX /* otherwise 1 + the flow's index */

#define SECOND_TABLE ((uint64_t)1 << 63)

struct tally {
    uint64_t packets, bytes;
};

/* Minima are kept inverted, as maxima. */
struct flow {
    struct tuple tuple;
    struct tally tally;
    uint64_t inverted_first_ns, last_ns, inverted_sequence;
    uint64_t slot;
};

enum total { LISTED, PAST_MAX, NOT_IP, UNPARSED, TOTAL_COUNT };

struct MR_ALIGNED(16) table_head {
    uint64_t issued; /* indices of flows; those past the capacity were refused */
    uint64_t left;   /* packets that have finished with this table */
    struct tally totals[TOTAL_COUNT];
};

struct MR_ALIGNED(16) rank {
    uint64_t sequence, flow;
};

/* The ranks follow, and then the flows and slots of each table. */
struct MR_ALIGNED(16) flows_state {
    uint64_t gate; /* the table in use, and how many have ever entered either */
    uint64_t capacity, seed;
    uint64_t reporter; /* see report_turn(); 1 less while that report is under way */
    uint64_t reports, closed_gate, entered; /* for the report under way */
    struct table_head heads[2];
};

#define SLOTS_PER_FLOW 2
#define TABLE_BYTES_PER_FLOW (sizeof(struct flow) + SLOTS_PER_FLOW * sizeof(uint64_t))
#define STATE_BYTES_PER_FLOW (sizeof(struct rank) + 2 * TABLE_BYTES_PER_FLOW)

struct table {
    struct table_head *head;
    struct flow *flows;
    uint64_t *slots;
    uint64_t capacity, seed;
};

MR_FN struct flows_state *flows_state(const struct mr_call *call)
{
    return (struct flows_state *)mr_shared_state(call);
}

MR_FN struct rank *flows_ranks(const struct mr_call *call)
{
    return (struct rank *)(flows_state(call) + 1);
}

/* The first value ever proposed for the word. */
MR_FN uint64_t settle(uint64_t *word, uint64_t proposal)
{
    if (!mr_load_relaxed(word))
        mr_atomic_swap_if(word, 0, proposal);
    return mr_load_relaxed(word);
}

/* The layout must outlast a live update of max=. The seed keeps senders from aiming at one slot. */
MR_FN struct table table_behind(const struct mr_call *call, uint64_t gate)
{
    struct flows_state *state = flows_state(call);
    uint64_t capacity = settle(&state->capacity, (uint64_t)mr_option(call, max) + SPARE_FLOWS);
    uint64_t index = gate / SECOND_TABLE;
    uint8_t *tables = (uint8_t *)(flows_ranks(call) + capacity);
    struct flow *flows = (struct flow *)(tables + index * capacity * TABLE_BYTES_PER_FLOW);
    struct table table = {&state->heads[index], flows, (uint64_t *)(flows + capacity), capacity,
                          settle(&state->seed, mr_time_ns(call) | 1)};
    return table;
}

MR_FN void tally_add(struct tally *tally, uint64_t packets, uint64_t bytes)
{
    mr_atomic_add(&tally->packets, packets);
    mr_atomic_add(&tally->bytes, bytes);
}

/* Fills a free slot. Returns what the slot then holds: SLOT_FREE if the table is full, and
 * SLOT_BUSY if another thread came first. Nothing waits while it holds a slot busy. */
MR_FN uint64_t table_insert(struct table table, uint64_t slot, const struct tuple *tuple)
{
    /* [issue] Whoever took the last index had made its slot busy by then. */
    if (mr_load_acquire(&table.head->issued) >= table.capacity)
        return mr_load_relaxed(&table.slots[slot]) == SLOT_FREE ? SLOT_FREE : SLOT_BUSY;
    if (!mr_atomic_swap_if(&table.slots[slot], SLOT_FREE, SLOT_BUSY))
        return SLOT_BUSY;
    /* [issue] */
    uint64_t index = mr_atomic_arrive(&table.head->issued), held = SLOT_FREE;
    if (index < table.capacity) {
        struct flow flow = {*tuple, {0, 0}, 0, 0, 0, slot};
        table.flows[index] = flow;
        held = index + 1;
    }
    /* [slot] Publishes the flow. */
    mr_store_release(&table.slots[slot], held);
    return held;
}

/* Returns 1 + the index of the tuple's flow, SLOT_FREE if it has no place, or SLOT_BUSY. */
MR_FN uint64_t table_find(struct table table, const struct tuple *tuple)
{
    uint64_t slots = SLOTS_PER_FLOW * table.capacity;
    uint64_t slot = (tuple_hash(tuple, table.seed) >> 32) * slots >> 32;
    for (uint64_t probes = 0; probes < slots; probes++) {
        /* [slot] The flow's tuple is complete. */
        uint64_t held = mr_load_acquire(&table.slots[slot]);
        if (held == SLOT_FREE)
            return table_insert(table, slot, tuple);
        if (held == SLOT_BUSY || tuple_equals(&table.flows[held - 1].tuple, tuple))
            return held;
        slot = slot + 1 == slots ? 0 : slot + 1;
    }
    return SLOT_FREE;
}

MR_FN bool table_add(struct table table, const struct mr_call *call, const struct tuple *tuple)
{
    bool is_ip = tuple->network == MR_IPV4 || tuple->network == MR_IPV6;
    uint64_t held = is_ip ? table_find(table, tuple) : SLOT_FREE;
    if (held == SLOT_BUSY)
        return false;
    if (held == SLOT_FREE) {
        enum total total = is_ip ? PAST_MAX : tuple->network == MR_NOT_IP ? NOT_IP : UNPARSED;
        tally_add(&table.head->totals[total], 1, mr_wire_length(call));
        return true;
    }
    struct flow *flow = &table.flows[held - 1];
    tally_add(&flow->tally, 1, mr_wire_length(call));
    mr_atomic_max(&flow->inverted_first_ns, ~mr_time_ns(call));
    mr_atomic_max(&flow->last_ns, mr_time_ns(call));
    mr_atomic_max(&flow->inverted_sequence, ~mr_sequence(call));
    return true;
}

/* Counts the call's packet, or returns false if it has to be tried again. One thread. */
MR_FN bool flows_count(const struct mr_call *call, const struct tuple *tuple)
{
    /* [gate] The table has been emptied since it was last reported. */
    struct table table = table_behind(call, mr_atomic_arrive(&flows_state(call)->gate));
    bool is_counted = table_add(table, call, tuple);
    /* [counted] Publishes the counts to the report. */
    mr_atomic_arrive(&table.head->left);
    return is_counted;
}

#endif
