/* The thread of a source. */
#include "message.h"
#include "port.h"
#include "writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define RETRY_NS MR_MS /* between tries of the message that full=latest holds */

void mr_source_refuse(struct mr_port *port, const char *format, ...)
{
    uint64_t count = ++port->writer->refused;
    if (!mr_is_worth_noting(count))
        return;
    char reason[MR_LOSS_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&port->pipeline->failure_mutex);
    if (!*port->losses.first_refusal)
        memcpy(port->losses.first_refusal, reason, sizeof reason);
    pthread_mutex_unlock(&port->pipeline->failure_mutex);
    mr_port_note(port, "refused %s (%" PRIu64 " so far)", reason, count);
}

/* Returns how many of the last found no space in time. */
static size_t write_all(struct mr_port *port, const struct mr_message *messages, size_t count,
                        int timeout_ms)
{
    mr_writer *writer = port->writer;
    while (count) {
        int rc = mr_writer_write(writer, messages, count, timeout_ms);
        if (rc == MR_EAGAIN)
            return count;
        if (rc == MR_ETOOBIG) {
            uint64_t number = writer->committed + port->shed + writer->refused--; /* recounted */
            mr_source_refuse(port, "message %" PRIu64 ": %s", number, mr_last_error());
            rc = 1;
        } else if (rc < 0) {
            if (rc != MR_ECLOSED)
                mr_port_fail(port, rc);
            writer->refused += count;
            mr_port_note(port, "%zu messages were read but not accepted before the stop", count);
            return 0;
        }
        messages += rc;
        count -= (size_t)rc;
    }
    return 0;
}

static void retry_latest(struct mr_port *port, int timeout_ms, bool is_last_try)
{
    size_t left = write_all(port, port->latest, port->latest != NULL, timeout_ms);
    if (left && !is_last_try)
        return;
    port->shed += left;
    free(port->latest);
    port->latest = NULL;
}

void mr_source_deliver(struct mr_port *port, const struct mr_message *messages, size_t count)
{
    if (count && port->latest)
        retry_latest(port, 0, true);
    size_t left = write_all(port, messages, count, port->full == MR_FULL_BLOCK ? MR_FOREVER : 0);
    if (!left)
        return;
    if (port->full == MR_FULL_LATEST)
        port->latest = mr_message_copy(&messages[count - 1]);
    port->shed += left - (port->latest != NULL);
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
        retry_latest(port, 0, false);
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
    retry_latest(port, MR_FOREVER, true);
    port->kind->close(port);
    port->self = NULL;
    mr_writer_close(port->writer);
    return NULL;
}
