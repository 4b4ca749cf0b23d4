/* flows counts packets by 5-tuple, and reports them as JSON lines.
 *
 * One thread counts a packet. The group is a warp for the sake of reports, and so that no thread
 * ever waits for another of its own warp. */
#define FRAGMENT_SETS 4096
#define OTHER_KEYS 4096

#define MR_STAGE_HELP "counts packets and bytes for each 5-tuple, and reports them as JSON lines"
#define MR_STAGE_GROUP MR_WARP
#define MR_STAGE_GROWTH 0
#define MR_STAGE_KEYS (FRAGMENT_SETS + OTHER_KEYS)
#define MR_STAGE_KEY_STATE_BYTES sizeof(struct datagram_set)
#define MR_STAGE_FLUSH
#define MR_STAGE_SETUP
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(int, max, "65536", "the most flows in a report; the rest count as overflow")                 \
    X(duration, interval, "", "report at this period too, and not only at the end")                \
    X(text, link, "ethernet", "the link type of messages that are not from a capture")             \
    X(table, link_type, "", "")

#include "report.h"

MR_FN struct mr_headers parse(const struct mr_call *call)
{
    uint32_t untagged = *(const uint32_t *)mr_option(call, link_type).data;
    return mr_headers_parse(mr_input(call), mr_link_type(call, untagged));
}

/* The fragments of a datagram share a key, and so run in order. Other packets are spread out. */
MR_FN uint64_t mr_stage_key(struct mr_call *call)
{
    struct mr_headers headers = parse(call);
    if (!headers.is_fragment)
        return FRAGMENT_SETS + mr_sequence(call) % OTHER_KEYS;
    struct tuple name = datagram_name(tuple_read(mr_input(call), &headers), &headers);
    return (tuple_hash(&name, 0) >> 32) % FRAGMENT_SETS;
}

MR_FN bool try_to_count(const struct mr_call *call)
{
    struct mr_headers headers = parse(call);
    struct tuple tuple = tuple_read(mr_input(call), &headers);
    if (headers.is_fragment)
        tuple = fragment_flow((struct datagram_set *)mr_key_state(call), tuple, &headers,
                              mr_time_ns(call));
    return flows_count(call, &tuple);
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    for (uint32_t spins = 0; !mr_any(call, mr_lane(call) == 0 && try_to_count(call)); spins++) {
        if (mr_should_yield(call))
            return mr_yield(call, 0);
        mr_pause(spins);
    }
    return MR_ABSORB;
}

/* All sources share the table, so the flush of the first reports for them all. */
MR_FN int mr_stage_flush(struct mr_call *call)
{
    if (mr_source(call) != 0)
        return MR_PASS;
    uint64_t progress = mr_progress(call);
    struct report_place place;
    memcpy(&place, &progress, sizeof place);
    for (uint32_t spins = 0; (place = report_advance(call, place)).phase != CLOSED; spins++) {
        memcpy(&progress, &place, sizeof progress);
        if (mr_should_yield(call))
            return mr_yield(call, progress);
        if (place.phase <= DRAINING)
            mr_pause(spins);
    }
    return MR_PASS;
}

#ifndef __CUDACC__
#include "../packet/link.h"

#define MOST_FLOWS 4194304
#define LEAST_INTERVAL_NS 1000000

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    if (options->max < 1 || options->max > MOST_FLOWS)
        return setup->fail(setup, "max must be from 1 to %d", MOST_FLOWS);
    if (options->interval && options->interval < LEAST_INTERVAL_NS)
        return setup->fail(setup, "interval must be at least 1ms");
    uint32_t max = (uint32_t)options->max;
    setup->bound.flush_outputs = max;
    setup->bound.flush_bytes = max * FLOW_LINE_BYTES + MR_TEXT_BYTES;
    setup->shared_state_bytes =
        sizeof(struct flows_state) + (max + SPARE_FLOWS) * STATE_BYTES_PER_FLOW;
    setup->flush_period_ns = options->interval;
    return link_read(setup, options->link, &options->link_type);
}
#endif
