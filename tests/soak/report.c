/* What the soak prints when all is well. */
#include "soak.h"

#include <inttypes.h>
#include <stdio.h>

static const char *const chaos_names[CHAOS_KINDS] = {
    [WRITER_STALL] = "writer stalls",
    [READER_STALL] = "reader stalls",
    [TRICKLE] = "trickles",
    [PAUSE] = "pauses",
    [UPDATE] = "updates",
    [PARKING] = "parkings",
    [FREEZE] = "SIGSTOPs",
    [SENDER_KILLED] = "senders killed in full flow",
    [SENDER_FINISHED] = "senders killed when done",
    [RECEIVER_KILLED] = "receivers killed",
};

static double in_mib(uint64_t bytes)
{
    return (double)bytes / MIB;
}

static void print_flow(double seconds)
{
    uint64_t messages = board->messages;
    printf("%.0f s, %" PRIu64 " messages (%.2f M/s), %.1f GB\n", seconds, messages,
           (double)messages / seconds / 1e6, (double)board->bytes / 1e9);
}

static void print_chaos(const char *label, enum chaos first, enum chaos end)
{
    printf("  %-9s", label);
    for (enum chaos kind = first; kind < end; kind++)
        printf("%" PRIu64 " %s%s", board->chaos[kind], chaos_names[kind],
               kind + 1 < end ? ", " : "\n");
}

void report_progress(double seconds)
{
    printf("soak: ");
    print_flow(seconds);
    fflush(stdout);
}

void report_summary(double seconds)
{
    printf("soak: passed on %s with seed %" PRIu64 ": ", plan.backend, plan.seed);
    print_flow(seconds);
    printf("  counts   0 lost, %" PRIu64 " filtered, %" PRIu64 " launches\n", board->filtered,
           board->launches);
    printf("  ZeroMQ   %" PRIu64 " in, %" PRIu64 " out, of which %" PRIu64
           " were read before their receiver was killed\n",
           board->from_peers, board->to_peers, board->received);
    print_chaos("inside", WRITER_STALL, FREEZE);
    print_chaos("outside", FREEZE, CHAOS_KINDS);
    printf("  pinned   %.1f MiB early and %.1f late at rest, %.1f at most\n",
           in_mib(board->early.pinned_bytes), in_mib(board->late.pinned_bytes),
           in_mib(board->most_pinned_bytes));
    if (board->early.resident_bytes)
        printf("  resident %.1f MiB early and %.1f late at rest\n",
               in_mib(board->early.resident_bytes), in_mib(board->late.resident_bytes));
    else
        printf("  resident skipped: it cannot be measured under a sanitizer\n");
}
