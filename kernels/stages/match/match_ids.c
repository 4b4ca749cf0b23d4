/* match:FILE,ids also says which lines of FILE a message holds. It is a kernel of its own, so that
 * match without ids needs no output buffer and no more registers. */
#define MR_STAGE_GROWTH 2
#define MR_STAGE_EXTRA_PARTS 1
#define MR_STAGE_WORKSPACE_BYTES (32 * sizeof(uint32_t)) /* a count for each lane */
#define MR_STAGE_REASONS "it holds over %1 patterns, and their ids do not fit; raise room="

#include "search.h"

#include "ids.h"

#define MOST_ID_BYTES 10 /* with its comma, in a file of the largest size */
#define MOST_ROOM (1 << 20)

MR_FN struct match_set set_of(const struct mr_call *call)
{
    return match_set_at(mr_scratch(call), (uint32_t)mr_option(call, room),
                        (uint32_t)(mr_option(call, next_ids).size / sizeof(uint32_t)));
}

MR_FN void clear_set(const struct mr_call *call)
{
    struct match_set set = set_of(call);
    for (uint32_t i = mr_lane(call); i <= set.count; i += mr_width(call))
        mr_store_relaxed(&set.cells[i], MATCH_NO_CELL);
    mr_sync(call);
}

/* Whoever added an id goes on to those after it, so each list is followed about once. */
MR_FN bool stops_at(const struct mr_call *call, bool lists, uint32_t state, struct match_node *node)
{
    if (!(node->depth & MATCH_HAS_IDS))
        return false;
    if (!lists)
        return true;
    node->depth &= ~MATCH_HAS_IDS;
    const uint32_t *next_ids = (const uint32_t *)mr_option(call, next_ids).data;
    struct match_set set = set_of(call);
    uint32_t id = ((const uint32_t *)mr_option(call, first_ids).data)[state];
    while (id && match_set_add(set, id))
        id = next_ids[id];
    return match_set_has_overflowed(set);
}

/* ---- From the set to text ---- */

MR_FN uint32_t digit_count(uint32_t number)
{
    uint32_t count = 1;
    while (number /= 10)
        count++;
    return count;
}

/* Writes this lane's share of the ids from `at` on, each with a comma, as far as `out` reaches.
 * Returns where they end. */
MR_FN uint32_t write_share(const struct mr_call *call, struct mr_buffer out, uint32_t at)
{
    struct match_set set = set_of(call);
    uint32_t each = (set.count + mr_width(call) - 1) / mr_width(call);
    uint32_t end = (uint32_t)mr_min((uint64_t)each * (mr_lane(call) + 1), set.count);
    for (uint32_t i = each * mr_lane(call); i < end; i++) {
        uint64_t cell = mr_load_relaxed(&set.cells[i]);
        for (uint32_t bits = (uint32_t)cell; bits; bits &= bits - 1) {
            uint32_t id = match_cell_word(cell) * 32 + mr_log2(bits & -bits);
            at += digit_count(id);
            for (uint32_t place = at; id && at <= out.size; id /= 10)
                out.data[--place] = (uint8_t)('0' + id % 10);
            if (at < out.size)
                out.data[at] = ',';
            at++;
        }
    }
    return at;
}

MR_FN int put_ids_first(struct mr_call *call)
{
    const struct mr_buffer nowhere = {NULL, 0};
    uint32_t *share_bytes = (uint32_t *)mr_workspace(call);
    mr_sync(call);
    if (match_set_has_overflowed(set_of(call)))
        return mr_fail_with(call, 0, (uint64_t)mr_option(call, room), 0);
    share_bytes[mr_lane(call)] = write_share(call, nowhere, 0);
    mr_sync(call);
    uint32_t total = 0, before = 0;
    for (uint32_t lane = 0; lane < mr_width(call); lane++) {
        if (lane == mr_lane(call))
            before = total;
        total += share_bytes[lane];
    }
    if (total == 0)
        return MR_FILTER;
    struct mr_buffer out = mr_append(call, total - 1); /* which leaves off the last comma */
    if (out.size == 0)
        return mr_fail_with(call, 0, (uint64_t)mr_option(call, room), 0);
    write_share(call, out, before);
    for (uint32_t i = 0; i < mr_part_count(call); i++)
        mr_forward(call, i);
    return MR_PASS;
}

/* ---- The hooks ---- */

MR_FN int mr_stage_step(struct mr_call *call)
{
    clear_set(call);
    cut_into_slices(call);
    return MR_PASS;
}

/* Most short messages hold no pattern, and those never touch their set. */
MR_FN int mr_stage_run(struct mr_call *call)
{
    if (!mr_stepped(call)) {
        if (!search(call, false))
            return MR_FILTER;
        clear_set(call);
    }
    search(call, true);
    return mr_stepped(call) ? MR_PASS : put_ids_first(call);
}

MR_FN int mr_stage_join(struct mr_call *call)
{
    return put_ids_first(call);
}

#ifndef __CUDACC__
#include "compile.h"

/* The bound does not depend on the file, so that an update may bring any other. */
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (!options->ids)
        return setup->fail(setup, "to drop ids takes a restart");
    if (options->invert)
        return setup->fail(setup, "invert keeps the messages that hold no pattern, so ids would "
                                  "have nothing to list; remove one of them");
    if (options->room < 1 || options->room > MOST_ROOM)
        return setup->fail(setup, "room: %lld is not from 1 to %d", (long long)options->room,
                           MOST_ROOM);
    setup->bound.extra_bytes = (uint32_t)options->room * MOST_ID_BYTES;
    setup->bound.scratch_bytes = MATCH_SET_BYTES((uint32_t)options->room);
    return match_set_up(setup, options);
}
#endif
