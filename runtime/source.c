/* The thread of a source. */
#include "counters.h"
#include "message.h"
#include "port.h"
#include "writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define RETRY_NS MR_MS /* between tries of the message that full=latest holds */

static void note_refusal(struct mr_port *port, const char reason[MR_LOSS_TEXT_BYTES])
{
    pthread_mutex_lock(&port->pipeline->failure_mutex);
    if (!*port->losses.first_refusal)
        memcpy(port->losses.first_refusal, reason, MR_LOSS_TEXT_BYTES);
    pthread_mutex_unlock(&port->pipeline->failure_mutex);
    mr_port_note(port, "refused %s (%" PRIu64 " so far)", reason, (uint64_t)port->writer->refused);
}

void mr_source_refuse(struct mr_port *port, const char *format, ...)
{
    if (!mr_is_worth_noting(++port->writer->refused))
        return;
    char reason[MR_LOSS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    note_refusal(port, reason);
}

/* The writer has counted it. */
static void note_too_big(struct mr_port *port)
{
    const mr_writer *writer = port->writer;
    if (!mr_is_worth_noting(writer->refused))
        return;
    char reason[MR_LOSS_TEXT_BYTES];
    snprintf(reason, sizeof reason, "message %" PRIu64 ": %s",
             writer->committed + port->shed + writer->refused, mr_last_error());
    note_refusal(port, reason);
}

size_t mr_source_offer(struct mr_port *port, const struct mr_message *messages, size_t count,
                       int timeout_ms)
{
    int rc = mr_writer_write(port->writer, messages, count, timeout_ms);
    if (rc >= 0)
        return (size_t)rc;
    if (rc == MR_EAGAIN)
        return 0;
    if (rc == MR_ETOOBIG) {
        note_too_big(port);
        return 1;
    }
    if (rc != MR_ECLOSED)
        mr_port_fail(port, rc);
    port->writer->refused += count;
    mr_port_note(port, "%zu messages were read but not accepted before the stop", count);
    return count;
}

/* Returns how many of the last found no space in time. */
static size_t write_all(struct mr_port *port, const struct mr_message *messages, size_t count,
                        int timeout_ms)
{
    for (size_t done; count && (done = mr_source_offer(port, messages, count, timeout_ms));) {
        messages += done;
        count -= done;
    }
    return count;
}

/* How many of `wanted` messages would not grow old in the ring. */
static size_t admit(struct mr_port *port, size_t wanted)
{
    const mr_writer *writer = port->writer;
    return mr_window_admit(&port->window, writer->committed, mr_unborrowed(writer), wanted);
}

static void forget_latest(struct mr_port *port, bool was_written)
{
    port->shed += port->latest && !was_written;
    free(port->latest);
    port->latest = NULL;
}

static void write_latest(struct mr_port *port, int timeout_ms)
{
    if (write_all(port, port->latest, 1, timeout_ms) == 0)
        forget_latest(port, true);
}

static void deliver_latest(struct mr_port *port, const struct mr_message *messages, size_t count)
{
    size_t admitted = admit(port, count + (port->latest != NULL));
    if (admitted > count)
        write_latest(port, 0);
    forget_latest(port, false);
    admitted = mr_min(admitted, count);
    size_t left = count - admitted + write_all(port, messages, admitted, 0);
    if (left)
        port->latest = mr_message_copy(&messages[count - 1]);
    port->shed += left - (port->latest != NULL);
}

void mr_source_deliver(struct mr_port *port, const struct mr_message *messages, size_t count)
{
    if (port->full != MR_FULL_LATEST)
        port->shed += write_all(port, messages, count, port->full == MR_FULL_DROP ? 0 : MR_FOREVER);
    else if (count)
        deliver_latest(port, messages, count);
}

void mr_source_check_presence(struct mr_port *port, uint64_t *check_ns)
{
    if (*check_ns == MR_NEVER || mr_clock_ns() < *check_ns)
        return;
    const char *absence = port->kind->absence ? port->kind->absence(port) : NULL;
    if (absence && port->writer->committed == 0)
        mr_port_note(port, "%s", absence);
    *check_ns = MR_NEVER;
}

/* Reads until the source ends or fails (MR_ECLOSED or the failure), or is asked to stop (0). */
static int stream(struct mr_port *port)
{
    mr_pipeline *pipeline = port->pipeline;
    uint64_t check_ns = mr_clock_ns() + MR_ABSENCE_NS;
    while (pipeline->asked_phase < MR_DRAINING) {
        int rc = port->kind->source->read(port);
        if (rc < 0)
            return rc;
        if (rc > 0)
            continue;
        if (port->latest && admit(port, 1))
            write_latest(port, 0);
        port->kind->wait(port, pipeline->stopping.fd,
                         port->latest ? mr_clock_ns() + RETRY_NS : check_ns);
        mr_source_check_presence(port, &check_ns);
    }
    return 0;
}

/* Reads until the source is quiet (1), ends or fails, or has to be cut off (0). */
static int drain(struct mr_port *port)
{
    mr_pipeline *pipeline = port->pipeline;
    uint64_t quiet_ns = mr_clock_ns() + MR_QUIET_NS;
    while (!port->is_replayable && pipeline->asked_phase < MR_CLOSING) {
        bool is_last_look = mr_clock_ns() >= quiet_ns;
        int rc = port->kind->source->read(port);
        if (rc < 0)
            return rc;
        if (rc > 0)
            quiet_ns = mr_clock_ns() + MR_BUSY_QUIET_NS;
        else if (is_last_look)
            return 1;
        else
            port->kind->wait(port, -1, mr_min(quiet_ns, mr_clock_ns() + MR_QUIET_NS));
    }
    return 0;
}

void *mr_source_main(void *argument)
{
    struct mr_port *port = argument;
    int rc = stream(port);
    rc = rc < 0 ? rc : drain(port);
    if (rc >= 0)
        port->kind->source->interrupt(port, rc == 1);
    else if (rc != MR_ECLOSED)
        mr_port_fail(port, rc);
    if (port->latest)
        write_latest(port, MR_FOREVER);
    port->kind->close(port);
    port->self = NULL;
    mr_writer_close(port->writer);
    port->is_done = true;
    return NULL;
}
