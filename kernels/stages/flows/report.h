/* A report turns packets to the other table, and then sorts, writes out and empties its own.
 * It goes in short strides, and can yield between any two. */
#ifndef MILLRACE_STAGES_FLOWS_REPORT_H
#define MILLRACE_STAGES_FLOWS_REPORT_H

#include "json.h"

#define STRIDE_ITEMS 1024U

enum report_phase { OPENING, DRAINING, RANKING, SORTING, WRITING, CLOSING, CLOSED };

/* It is what mr_yield() keeps, so it has 8 bytes. */
struct report_place {
    uint32_t at;
    uint16_t phase;
    uint8_t level, step; /* of the sort */
};

struct report {
    struct table table;
    uint64_t count; /* of its flows */
    struct rank *ranks;
};

/* Even, and greater for each later flush. */
MR_FN uint64_t report_turn(const struct mr_call *call)
{
    return 2 * (mr_sequence(call) + 1);
}

/* Returns the next phase. Flushes can overlap. One waits for an earlier one, which is ahead of it
 * in the stream, and gives way to a later one, which covers all that it would have. One thread. */
MR_FN enum report_phase report_open(const struct mr_call *call)
{
    struct flows_state *state = flows_state(call);
    uint64_t latest = mr_load_relaxed(&state->reporter);
    if (latest > report_turn(call))
        return CLOSED;
    /* [report] The report before has emptied its table. */
    if (latest % 2 || !mr_atomic_swap_if(&state->reporter, latest, report_turn(call) - 1))
        return OPENING;
    /* [gate] Passes that on to the packets that enter after the turn. */
    mr_atomic_arrive(&state->gate);
    uint64_t gate = mr_atomic_add(&state->gate, SECOND_TABLE);
    state->entered = (gate - state->closed_gate - 1) % SECOND_TABLE;
    state->closed_gate = gate;
    return DRAINING;
}

/* A packet never yields inside a table, so those still there are running, and about to leave. */
MR_FN bool report_is_drained(const struct flows_state *state)
{
    /* [counted] The counts of all packets that entered are in. */
    return mr_load_acquire(&state->heads[state->closed_gate / SECOND_TABLE].left) == state->entered;
}

MR_FN void report_rank(const struct report *report, uint64_t index)
{
    const struct flow *flow = &report->table.flows[index];
    struct rank rank = {~flow->inverted_sequence, index};
    report->ranks[index] = rank;
    report->table.slots[flow->slot] = SLOT_FREE;
}

/* One comparison of a bitonic network. All go the same way, so the count need be no power of 2. */
MR_FN void report_compare(const struct report *report, struct report_place place, uint64_t pair)
{
    uint64_t half = (uint64_t)1 << (place.level - place.step);
    uint64_t low = pair + (pair & ~(half - 1)), high = low ^ (place.step ? half : 2 * half - 1);
    if (high >= report->count)
        return;
    struct rank a = report->ranks[low], b = report->ranks[high];
    if (a.sequence > b.sequence) {
        report->ranks[low] = b;
        report->ranks[high] = a;
    }
}

/* Each thread writes the line of one flow, once the group has made a message for each. */
MR_FN void report_write(struct mr_call *call, const struct report *report, uint64_t first)
{
    uint64_t index = first + mr_lane(call), max = (uint64_t)mr_option(call, max);
    struct mr_text text;
    text.size = 0;
    if (index < report->count) {
        const struct flow *flow = &report->table.flows[report->ranks[index].flow];
        tally_add(&report->table.head->totals[index < max ? LISTED : PAST_MAX], flow->tally.packets,
                  flow->tally.bytes);
        if (index < max)
            json_flow(&text, flow);
    }
    struct mr_buffer own = {NULL, 0};
    for (uint32_t lane = 0; lane < mr_width(call); lane++) {
        uint64_t size = mr_reduce(call, MR_MAX, lane == mr_lane(call) ? text.size : 0);
        if (size == 0)
            break;
        struct mr_buffer out = mr_append(call, size);
        mr_emit(call);
        own = lane == mr_lane(call) ? out : own;
    }
    for (uint64_t i = 0; i < own.size; i++)
        own.data[i] = (uint8_t)text.data[i];
}

MR_FN void report_close(struct mr_call *call, const struct report *report)
{
    struct flows_state *state = flows_state(call);
    struct table_head *head = report->table.head;
    bool is_told = state->entered || mr_is_last_flush(call);
    if (is_told) {
        struct mr_text text;
        text.size = 0;
        uint64_t listed = mr_min(report->count, (uint64_t)mr_option(call, max));
        json_totals(&text, state->reports, listed, head->totals);
        mr_text_emit(call, &text);
    }
    mr_sync(call);
    if (mr_lane(call) != 0)
        return;
    state->reports += is_told;
    memset(head, 0, sizeof *head);
    /* [report] Publishes the empty table. */
    mr_store_release(&state->reporter, report_turn(call));
}

/* The items in one pass of a phase: flows, or pairs of ranks. */
MR_FN uint64_t report_pass_size(const struct report *report, struct report_place place)
{
    if (place.phase != SORTING)
        return place.phase == CLOSING ? 0 : report->count;
    return mr_min(report->count, report->count / 2 + ((uint64_t)1 << (place.level - place.step)));
}

MR_FN struct report_place report_next_pass(const struct report *report, struct report_place place)
{
    place.at = 0;
    if (place.phase == SORTING && place.step < place.level) {
        place.step++;
    } else if (place.phase == SORTING && (uint64_t)2 << place.level < report->count) {
        place.level++;
        place.step = 0;
    } else {
        place.phase++;
    }
    return place;
}

/* For the phases in which the report has its table to itself. */
MR_FN struct report_place report_work(struct mr_call *call, struct report_place place)
{
    struct table table = table_behind(call, flows_state(call)->closed_gate);
    struct report report = {table, mr_min(table.head->issued, table.capacity), flows_ranks(call)};
    uint64_t size = report_pass_size(&report, place);
    uint64_t end =
        mr_min(place.at + (place.phase == WRITING ? mr_width(call) : STRIDE_ITEMS), size);
    if (place.phase == WRITING)
        report_write(call, &report, place.at);
    else if (place.phase == CLOSING)
        report_close(call, &report);
    for (uint64_t i = place.at + mr_lane(call); i < end; i += mr_width(call)) {
        if (place.phase == RANKING)
            report_rank(&report, i);
        else if (place.phase == SORTING)
            report_compare(&report, place, i);
    }
    place.at = (uint32_t)end;
    return end < size ? place : report_next_pass(&report, place);
}

MR_FN struct report_place report_advance(struct mr_call *call, struct report_place place)
{
    struct flows_state *state = flows_state(call);
    bool is_first = mr_lane(call) == 0;
    if (place.phase == OPENING)
        place.phase = (uint16_t)mr_reduce(call, MR_MAX, is_first ? report_open(call) : 0);
    else if (place.phase == DRAINING)
        place.phase = mr_any(call, is_first && report_is_drained(state)) ? RANKING : DRAINING;
    else
        place = report_work(call, place);
    mr_sync(call);
    return place;
}

#endif
