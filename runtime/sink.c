/* The thread of a sink. */
#include "port.h"

#include <inttypes.h>
#include <stdlib.h>

#define BATCH 256
#define STALL_NS (2 * MR_SECOND) /* before a stall is noted */
#define LOOK_NS (100 * MR_MS)
#define NOTE_GAP_NS (60 * MR_SECOND)
#define MAX_FLUSH_GAP_MS 256

struct sink {
    struct mr_port *port;
    const struct mr_sink_ops *ops;
    uint64_t sent;
    uint64_t stalled_ns, hopeless_ns; /* since when, or 0 */
    uint64_t next_note_ns;
    struct mr_message *latest; /* under full=latest, a copy of the newest that found it full */
};

static bool is_halting(const struct sink *sink)
{
    return sink->port->pipeline->phase >= MR_HALTING;
}

static bool may_lose(const struct mr_port *port)
{
    return port->is_lossy || port->full != MR_FULL_BLOCK;
}

static void note_progress(struct sink *sink)
{
    sink->stalled_ns = sink->hopeless_ns = 0;
    sink->port->is_stalled = false;
}

/* Notes a long stall. Once the sources have ended, it gives up on a peer that is not there. */
static int watch_stall(struct sink *sink, uint64_t now)
{
    struct mr_port *port = sink->port;
    const char *absence = port->kind->absence ? port->kind->absence(port) : NULL;
    sink->stalled_ns = sink->stalled_ns ? sink->stalled_ns : now;
    port->is_stalled = true;
    if (now - sink->stalled_ns >= STALL_NS && now >= sink->next_note_ns) {
        mr_port_note(port, "stalled: %s", absence ? absence : "its reader is not keeping up");
        sink->next_note_ns = now + NOTE_GAP_NS;
    }
    if (port->pipeline->open_lanes || !(absence || may_lose(port)))
        sink->hopeless_ns = 0;
    else if (!sink->hopeless_ns)
        sink->hopeless_ns = now;
    uint64_t timeout_ns = port->pipeline->settings.stop_timeout_ns;
    if (!sink->hopeless_ns || now - sink->hopeless_ns < timeout_ns / (may_lose(port) ? 4 : 1))
        return 0;
    if (may_lose(port) && (!absence || port->full != MR_FULL_BLOCK))
        return MR_ECLOSED;
    return mr_fail(MR_EDEADLINE, "gave up %" PRIu64 " ms after the sources ended: %s",
                   (now - sink->hopeless_ns) / MR_MS, absence);
}

static int wait_for_space(struct sink *sink)
{
    struct mr_port *port = sink->port;
    uint64_t now = mr_clock_ns();
    int rc = is_halting(sink) ? MR_ECLOSED : watch_stall(sink, now);
    if (rc == 0)
        port->kind->wait(port, port->pipeline->halting.fd, now + LOOK_NS);
    return rc;
}

static int try_send(struct sink *sink, const struct mr_message *message)
{
    int rc = sink->ops->send(sink->port, message);
    sink->sent += rc > 0;
    if (rc > 0 && sink->stalled_ns)
        note_progress(sink);
    return rc;
}

static int send_waiting(struct sink *sink, const struct mr_message *message)
{
    int rc;
    while ((rc = try_send(sink, message)) == 0 && (rc = wait_for_space(sink)) == 0)
        continue;
    return rc;
}

static struct mr_message *copy_message(const struct mr_message *message)
{
    size_t bytes = sizeof *message + message->part_count * sizeof *message->parts;
    for (uint32_t i = 0; i < message->part_count; i++)
        bytes += message->parts[i].size;
    struct mr_message *copy = malloc(bytes);
    if (!copy)
        return NULL;
    struct mr_part *parts = (struct mr_part *)(copy + 1);
    uint8_t *data = (uint8_t *)(parts + message->part_count);
    *copy = *message;
    copy->parts = parts;
    for (uint32_t i = 0; i < message->part_count; data += copy->size, i++) {
        copy->size = message->parts[i].size;
        copy->data = memcpy(data, message->parts[i].data, copy->size);
        parts[i] = (struct mr_part){copy->data, copy->size};
    }
    return copy;
}

static void forget_latest(struct sink *sink, bool was_sent)
{
    sink->port->shed += sink->latest && !was_sent;
    free(sink->latest);
    sink->latest = NULL;
}

static int retry_latest(struct sink *sink)
{
    int rc = sink->latest ? try_send(sink, sink->latest) : 0;
    if (rc > 0)
        forget_latest(sink, true);
    return rc;
}

static int send_batch(struct sink *sink, const struct mr_message *messages, int count)
{
    struct mr_port *port = sink->port;
    int rc = retry_latest(sink);
    for (int i = 0; i < count && rc >= 0; i++) {
        if (port->full == MR_FULL_BLOCK) {
            rc = send_waiting(sink, &messages[i]);
            continue;
        }
        forget_latest(sink, false);
        rc = try_send(sink, &messages[i]);
        if (rc == 0 && port->full == MR_FULL_LATEST && i == count - 1)
            sink->latest = copy_message(&messages[i]);
        port->shed += rc == 0 && !sink->latest;
    }
    port->sent = sink->sent;
    return rc;
}

/* Called while no messages come. Returns how long to wait for one, which grows while some are
 * stuck in the sink. */
static int tend(struct sink *sink, int timeout_ms)
{
    int rc = retry_latest(sink);
    int64_t pending = rc < 0 ? rc : sink->ops->flush(sink->port);
    sink->port->sent = sink->sent;
    if (pending < 0)
        return (int)pending;
    if (pending == 0 && !sink->latest) {
        note_progress(sink);
        return INT32_MAX;
    }
    rc = timeout_ms >= MAX_FLUSH_GAP_MS && timeout_ms < INT32_MAX ? watch_stall(sink, mr_clock_ns())
                                                                  : 0;
    return rc < 0                    ? rc
           : timeout_ms == INT32_MAX ? 1
                                     : (int)mr_min(2 * (uint64_t)timeout_ms + 1, MAX_FLUSH_GAP_MS);
}

/* Returns 0 at the end of the stream. */
static int stream(struct sink *sink)
{
    mr_reader *reader = sink->port->reader;
    struct mr_message messages[BATCH];
    for (int timeout_ms = 0; !is_halting(sink);) {
        int count = mr_reader_borrow(reader, messages, BATCH, timeout_ms);
        if (count < 0 && count != MR_EAGAIN)
            return 0;
        timeout_ms = count > 0 ? send_batch(sink, messages, count) : tend(sink, timeout_ms);
        if (timeout_ms < 0)
            return timeout_ms;
        if (count > 0) {
            mr_reader_release(reader);
            timeout_ms = 0;
        }
    }
    return MR_ECLOSED;
}

static int flush_all(struct sink *sink)
{
    for (int64_t before = INT64_MAX;;) {
        int rc = retry_latest(sink);
        int64_t pending = rc < 0 ? rc : sink->ops->flush(sink->port);
        if (pending < 0 || (pending == 0 && !sink->latest))
            return (int)pending;
        if (pending < before)
            note_progress(sink);
        before = pending;
        rc = wait_for_space(sink);
        if (rc < 0)
            return rc;
    }
}

/* A sink that has stopped still releases, so that it holds up no other. */
static void discard_the_rest(struct sink *sink)
{
    struct mr_message messages[BATCH];
    do
        mr_reader_release(sink->port->reader);
    while (!is_halting(sink) &&
           mr_reader_borrow(sink->port->reader, messages, BATCH, MR_FOREVER) > 0);
}

void *mr_sink_main(void *argument)
{
    struct mr_port *port = argument;
    mr_pipeline *pipeline = port->pipeline;
    struct sink sink = {.port = port, .ops = port->kind->sink};
    int rc = stream(&sink), closing_rc = 0;
    rc = rc < 0 ? rc : flush_all(&sink);
    if (rc < 0 && rc != MR_ECLOSED)
        mr_port_fail(port, rc);
    forget_latest(&sink, false);
    uint64_t grace_ns = rc == 0 ? pipeline->settings.stop_timeout_ns / 2 : 0;
    uint64_t unsent = sink.ops->finish(port, mr_clock_ns() + grace_ns, &closing_rc);
    if (closing_rc < 0 && rc == 0)
        mr_port_fail(port, closing_rc);
    port->sent = sink.sent - unsent;
    port->shed += may_lose(port) && (rc == 0 || rc == MR_ECLOSED) ? unsent : 0;
    port->kind->close(port);
    port->self = NULL;
    discard_the_rest(&sink);
    port->is_done = true;
    pipeline->busy_sinks--;
    mr_waker_wake(&pipeline->steward_waker);
    return NULL;
}
