/* How a writer accepts what it has filled, and rings the producer's bell. */
#include "claim.h"
#include "dealer.h"
#include "reader.h"
#include <runtime/launch/launcher.h>
#include <runtime/launch/process.h>

#include <kernels/express.h>

#define QUIET_NS 1000 /* no answer comes sooner, so a busier queue cannot be quiet */

static bool may_go_express(const mr_writer *writer)
{
    const struct mr_descriptor *message = mr_writer_descriptor(writer, writer->committed);
    return writer->next.sequence == writer->committed + 1 &&
           writer->time_ns - writer->last_commit_ns >= QUIET_NS && message->parts == 1 &&
           !message->large && message->size <= MR_EXPRESS_MAX_BYTES &&
           !writer->pipeline->has_device_reader && /* it would never reach device memory */
           mr_writer_released(writer) == writer->committed;
}

/* Returns how many words of a bell have to be written: the message's, and those to be cleared. */
static uint32_t pack_express(mr_writer *writer, uint64_t *restrict words)
{
    const struct mr_lane *lane = &writer->lane.shared;
    const struct mr_descriptor *message = mr_writer_descriptor(writer, writer->committed);
    const struct mr_express express = {
        message->tag,  message->time_ns,
        message->at,   message->room_at,
        message->size, {.span = {0, message->size}, .parts = 1, .status = MR_PASS},
    };
    const uint8_t *payload = lane->host_bytes + (message->at & (lane->ring_bytes - 1));
    uint32_t count = mr_express_words(message->size), stale = writer->express_words;
    uint32_t lap = writer->lap = mr_express_next_lap(writer->lap);
    writer->express_words = count;
    mr_express_write_header(&express, lap, words);
    for (uint32_t i = MR_EXPRESS_FIRST_PAYLOAD; i < count; i++, payload += 7) {
        uint64_t bytes; /* the last may run past the payload, but not past the queue's memory */
        memcpy(&bytes, payload, sizeof bytes);
        words[i] = bytes << 8 | lap;
    }
    for (; count < stale; count++)
        words[count] = 0;
    return count;
}

/* Moves a line out of this core, to where the link reads it sooner. Processors that lack the
 * instruction take it for a no-op. */
static inline void demote(const uint64_t *line)
{
#ifdef __x86_64__
    __asm__ volatile("cldemote %0" : : "m"(*line));
#else
    (void)line;
#endif
}

/* Stores in one tight run: each poll that lands between two takes the line away again. */
static inline void ring(struct mr_bell *bell, const uint64_t *words, uint32_t count)
{
    for (uint32_t i = count - 1; i > 0; i--)
        mr_store_relaxed(&bell->words[i], words[i]);
    /* [submit] Publishes the filled slots to the producer. */
    mr_store_release(&bell->words[0], words[0]);
}

/* The echoes come last, so that the bell is never older than one of them. */
static void announce(mr_writer *writer)
{
    const struct mr_lane *lane = &writer->lane.shared;
    uint64_t words[MR_BELL_WORDS];
    bool is_express = !writer->lane.dealer && may_go_express(writer);
    uint32_t count = is_express ? pack_express(writer, words) : 1;
    words[0] = mr_head_make(writer->lap, writer->larges, writer->next.sequence, writer->next.at);
    ring(lane->host_bells, words, count);
    for (uint32_t echo = 0; is_express && echo < MR_ECHOES; echo++)
        ring(&lane->echoes[echo], words, count);
    for (uint32_t i = 0; is_express && i < count; i += 8) {
        demote(&lane->host_bells->words[i]);
        for (uint32_t echo = 0; echo < MR_ECHOES; echo++)
            demote(&lane->echoes[echo].words[i]);
    }
}

int mr_writer_commit(mr_writer *writer)
{
    uint64_t before = writer->committed;
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    if (writer->next.sequence == before)
        return 0;
    if (writer->lane.dealer)
        mr_deal(writer);
    /* The swap is also the fence for what was poured. */
    if (!atomic_compare_exchange_strong(writer->lane.accepted, &before, writer->next.sequence)) {
        writer->next.sequence = writer->committed;
        return mr_claim_check_open(writer);
    }
    if (writer->time_ns - writer->last_probe_ns >= MR_PROBE_GAP_NS) {
        writer->last_probe_ns = writer->time_ns;
        mr_probes_set(&writer->probes, writer->next.sequence);
    }
    announce(writer);
    writer->committed = writer->next.sequence;
    writer->last_commit_ns = writer->time_ns;
    if (writer->pipeline->shm_client)
        mr_shm_client_rouse(writer->pipeline->shm_client);
    else
        mr_launcher_rouse(writer->pipeline);
    mr_readers_expect_news(writer->pipeline);
    return (int)(writer->committed - before);
}
