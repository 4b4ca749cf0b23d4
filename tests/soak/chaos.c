/* The streamer. It runs two pipelines on one device, disturbs them, and watches its own memory. One
 * is fed by writers as fast as they can go, and the other lies between the ZeroMQ peers. */
#include "stream.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_GAP_US 40000
#define MOST_STALL_US 15000 /* some outlast a lease, and the time to park */
#define STILL_S 0.005
#define ALLOWED_GROWTH_BYTES (8 * MIB)
#define LONG_RUN_S 20

enum { WRITTEN, RELAYED, STREAMS };
static struct stream streams[STREAMS];

static struct mr_counters total_counters(void)
{
    struct mr_counters total = {0};
    for (int i = 0; i < STREAMS; i++) {
        struct mr_counters counters = stream_counters(&streams[i]);
        total.accepted += counters.accepted;
        total.launches += counters.launches;
        total.pinned_bytes += counters.pinned_bytes;
        total.resident += counters.resident;
    }
    return total;
}

static void post_counts(void)
{
    board->filtered = streams[WRITTEN].filtered + streams[RELAYED].filtered;
    board->messages = streams[WRITTEN].passed + streams[RELAYED].passed + board->filtered;
    board->bytes = streams[WRITTEN].bytes + streams[RELAYED].bytes;
    board->from_peers = streams[RELAYED].passed + streams[RELAYED].filtered;
    board->to_peers = streams[RELAYED].passed;
}

/* ---- Chaos ---- */

static void update(struct stream *stream)
{
    char spec[48];
    snprintf(spec, sizeof spec, "mask,version=%" PRIu64, ++stream->offered);
    must(mr_stage_update(stream->pipeline, 0, spec), "update the stage");
    stream->installed++;
    if (!stream->writer_count)
        stream->mark = FIRST_ID(stream->installed) + stream_counters(stream).accepted;
}

static void pause_for(struct stream *stream, uint64_t pause_us, bool updates)
{
    must(mr_pipeline_pause(stream->pipeline), "pause");
    if (updates) {
        update(stream);
        board->chaos[UPDATE]++;
    }
    nap_us(pause_us);
    if (stream_counters(stream).resident)
        fail("kernels are on the device during a pause");
    mr_pipeline_resume(stream->pipeline);
}

/* Kernels are briefly absent between launches too, but then the count of launches moves. */
static void await_parking(void)
{
    uint64_t launches = 0;
    for (double began_s = now_s(), busy_s = began_s; now_s() - busy_s < STILL_S;) {
        keep_waiting(began_s, "all that was accepted to come out, and the kernels to park");
        struct mr_counters total = total_counters();
        post_counts();
        if (total.resident || total.launches != launches || total.accepted != board->messages)
            busy_s = now_s();
        launches = total.launches;
    }
}

static void park(void)
{
    board->is_hushed = true;
    await_parking();
    board->is_hushed = false;
}

static void disturb(uint64_t *random)
{
    enum chaos kind = pick_chaos(random, WRITER_STALL, FREEZE);
    if (kind == PARKING && random_below(random, 2)) /* it takes longest */
        kind = pick_chaos(random, WRITER_STALL, PARKING);
    struct stream *stream = &streams[random_below(random, STREAMS)];
    struct writer *writer = &streams[WRITTEN].writers[random_below(random, WRITERS)];
    uint64_t stall_us = 1 + random_below(random, MOST_STALL_US);
    switch (kind) {
    case WRITER_STALL: writer->stall_us = stall_us; break;
    case READER_STALL: stream->stall_us = stall_us; break;
    case TRICKLE: writer->trickle = 2 + random_below(random, 16); break;
    case PAUSE: pause_for(stream, stall_us, random_below(random, 4) == 0); break;
    case UPDATE: update(stream); break;
    default: park();
    }
    board->chaos[kind]++;
}

static void run_chaos(uint64_t *random, double until_s, bool is_last_spell)
{
    do {
        nap_us(random_below(random, MOST_GAP_US));
        uint64_t pinned_bytes = total_counters().pinned_bytes;
        if (pinned_bytes > board->most_pinned_bytes)
            board->most_pinned_bytes = pinned_bytes;
        disturb(random);
        post_counts();
    } while (now_s() < until_s ||
             (is_last_spell && (board->messages < plan.least_messages || !board->received ||
                                !has_all_chaos_happened())));
}

/* ---- Memory ---- */

#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
/* A sanitizer's own memory grows, so there is nothing to learn. */
static uint64_t resident_bytes(void)
{
    return 0;
}
#else
static uint64_t resident_bytes(void)
{
    char text[128], *after_size;
    malloc_trim(0);
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || !fgets(text, sizeof text, file))
        fail("cannot read /proc/self/statm");
    fclose(file);
    strtoull(text, &after_size, 10);
    return strtoull(after_size, NULL, 10) * (uint64_t)sysconf(_SC_PAGESIZE);
}
#endif

/* Under load the pool and the queues swell and shrink lawfully. At rest, all must have come back.
 */
static struct memory measure_at_rest(void)
{
    struct memory memory;
    uint64_t ring_bytes = streams[WRITTEN].ring_bytes + streams[RELAYED].ring_bytes;
    board->is_hushed = true;
    await_parking();
    for (double began_s = now_s();
         (memory.pinned_bytes = total_counters().pinned_bytes) != ring_bytes;)
        keep_waiting(began_s, "the pinned memory to go back to what it was at the start");
    /* The count falls just before the blocks are freed, and an update waits for that. */
    update(&streams[WRITTEN]);
    memory.resident_bytes = resident_bytes();
    board->is_hushed = false;
    return memory;
}

/* A leak lifts the least of the last quarter above the most of the first. Noise does not. */
static void check_flatness(const struct memory *rests, unsigned count)
{
    board->early = rests[0];
    board->late = rests[count - 1];
    for (unsigned i = 1; i < count / 4; i++) {
        if (rests[i].resident_bytes > board->early.resident_bytes)
            board->early = rests[i];
        if (rests[count - 1 - i].resident_bytes < board->late.resident_bytes)
            board->late = rests[count - 1 - i];
    }
    if (board->late.resident_bytes > board->early.resident_bytes + ALLOWED_GROWTH_BYTES)
        fail("every message was right, but resident memory grew from %" PRIu64 " to %" PRIu64
             " MiB",
             board->early.resident_bytes / MIB, board->late.resident_bytes / MIB);
}

/* Large blocks go straight back to the system. The cpu back end's rings come from malloc, which is
 * made to touch every page that it gives, so that they do not seem to grow as they come into use.
 */
static void tune_malloc(void)
{
    mallopt(M_MMAP_THRESHOLD, 128 << 10);
    if (strcmp(plan.backend, "cpu") == 0)
        mallopt(M_PERTURB, 0x5a);
}

int run_streamer(void)
{
    tune_malloc();
    if (!stream_start(&streams[RELAYED], 0) || !stream_start(&streams[WRITTEN], WRITERS)) {
        printf("SKIPPED: %s\n", mr_last_error());
        return SKIPPED;
    }
    board->is_ready = true;
    struct memory rests[MOST_RESTS];
    unsigned count = plan.seconds < LONG_RUN_S ? 2 : MOST_RESTS;
    uint64_t random = hash(plan.seed + 1);
    double began_s = now_s();
    for (unsigned i = 0; i < count; i++) {
        run_chaos(&random, began_s + (double)plan.seconds * (i + 1) / count, i + 1 == count);
        rests[i] = measure_at_rest();
    }
    board->is_ending = true;
    for (began_s = now_s(); !board->has_sender_ended;)
        keep_waiting(began_s, "the last sender to finish");
    for (int i = 0; i < STREAMS; i++)
        stream_end(&streams[i]);
    post_counts();
    check_flatness(rests, count);
    return 0;
}
