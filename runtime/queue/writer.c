#include "claim.h"
#include "fill.h"
#include "reader.h"
#include <runtime/launch/process.h>

#include <limits.h>
#include <stdlib.h>

int mr_writer_open(mr_pipeline *pipeline, mr_writer **out)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a source");
    if (rc < 0)
        return rc;
    if (pipeline->shm_client && pipeline->writer_count)
        return mr_fail(MR_EINVAL,
                       "an attached pipeline takes one source; attach again for another");
    if (pipeline->writer_count == MR_MAX_QUEUES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d sources", MR_MAX_QUEUES);
    mr_writer *writer = mr_allocate_lines(sizeof *writer);
    if (!writer)
        return mr_fail(MR_ENOMEM, "no memory for a writer");
    rc = mr_waker_open(&writer->waker);
    if (rc < 0) {
        free(writer);
        return rc;
    }
    writer->pipeline = pipeline;
    writer->lane.shared.ring_bytes = pipeline->settings.ring_bytes;
    writer->lane.accepted = &writer->lane.own_accepted;
    writer->index = pipeline->writer_count;
    pipeline->writers[pipeline->writer_count++] = writer;
    pipeline->open_sources++;
    *out = writer;
    return 0;
}

void mr_writer_free(mr_writer *writer)
{
    mr_waker_close(&writer->waker);
    free(writer);
}

void mr_writer_shut(mr_writer *writer)
{
    if (mr_lane_close(&writer->lane, writer->pipeline))
        mr_waker_wake(&writer->waker);
}

void mr_writer_close(mr_writer *writer)
{
    if (!mr_is_inherited(writer->pipeline))
        mr_writer_shut(writer);
}

int mr_writer_fd(mr_writer *writer)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    if (!writer->has_fd)
        mr_waker_ring(&writer->waker);
    writer->has_fd = true;
    return writer->waker.fd;
}

uint64_t mr_writer_released(const mr_writer *writer)
{
    const mr_pipeline *pipeline = writer->pipeline;
    uint64_t least = UINT64_MAX;
    /* [release] Readers have finished with the messages below these counts. */
    for (uint32_t i = 0; i < pipeline->reader_count; i++)
        least = mr_min(least, atomic_load(&pipeline->readers[i]->posts[writer->index].released));
    return least;
}

uint64_t mr_epoch_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * MR_SECOND + (uint64_t)now.tv_nsec;
}

int mr_writer_mark(mr_writer *writer, uint64_t marker)
{
    const struct mr_request request = {.tag = marker, .time_ns = mr_epoch_ns()};
    uint8_t *data;
    int rc = mr_claim(writer, &request, &data);
    rc = rc == MR_EAGAIN ? mr_claim_by(writer, &request, MR_NEVER, &data) : rc;
    return rc < 0 ? rc : mr_writer_commit(writer);
}

/* ---- Writing ---- */

/* Ends a call that has claimed space, or tried to. */
static int conclude(mr_writer *writer, int rc)
{
    if (rc != MR_EAGAIN)
        mr_waker_wake(&writer->waker);
    if (rc == MR_ETOOBIG)
        writer->refused++;
    return rc;
}

int mr_writer_reserve(mr_writer *writer, size_t size, uint64_t tag, void **data, int timeout_ms)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    bool is_first = writer->next.sequence == writer->committed;
    if (is_first)
        writer->time_ns = mr_epoch_ns();
    struct mr_request request = {size, size, 1, tag, writer->time_ns};
    uint8_t *place = NULL;
    int rc = mr_claim_check_open(writer);
    rc = rc < 0 ? rc : mr_claim_check_limits(writer, &request);
    rc = rc < 0 ? rc : mr_claim(writer, &request, &place);
    if (rc == MR_EAGAIN)
        rc = mr_claim_by(writer, &request, is_first && timeout_ms ? mr_deadline_ns(timeout_ms) : 0,
                         &place);
    *data = place;
    return conclude(writer, rc);
}

static struct mr_request request_for(mr_writer *writer, const struct mr_message *message)
{
    struct mr_request request = {message->size, message->size, 1, message->tag,
                                 mr_message_time(message, mr_writer_time(writer))};
    if (!message->parts || message->part_count == 0)
        return request;
    request.parts = message->part_count;
    request.payload_bytes = 0;
    request.span_bytes = request.parts > 1 ? request.parts * sizeof(struct mr_span) : 0;
    for (uint32_t i = 0; i < message->part_count; i++) {
        uint64_t size = mr_min(message->parts[i].size, UINT32_MAX); /* past any limit */
        request.payload_bytes += size;
        request.span_bytes = mr_padded(request.span_bytes) + size;
    }
    return request;
}

/* The GPU's polls take these lines away. Asking now hides that miss behind the rest of the call. */
static void prefetch_bell(const mr_writer *writer)
{
    const struct mr_bell *bell = writer->lane.shared.host_bells;
    __builtin_prefetch(&bell->words[0], 1);
    __builtin_prefetch(&bell->words[8], 1);
}

/* `deadline_ns` is 0 until a message has had to wait. */
static inline int put(mr_writer *writer, const struct mr_message *message, int timeout_ms,
                      uint64_t *deadline_ns)
{
    struct mr_request request = request_for(writer, message);
    uint8_t *data;
    int rc = mr_claim_check_limits(writer, &request);
    rc = rc < 0 ? rc : mr_claim(writer, &request, &data);
    if (rc == MR_EAGAIN) {
        if (timeout_ms && !*deadline_ns)
            *deadline_ns = mr_deadline_ns(timeout_ms);
        rc = mr_writer_commit(writer);
        rc = rc < 0 ? rc : mr_claim_by(writer, &request, *deadline_ns, &data);
    }
    if (rc == 0)
        mr_fill(writer, data, message, request.parts);
    return rc;
}

int mr_writer_write(mr_writer *writer, const struct mr_message *messages, size_t count,
                    int timeout_ms)
{
    if (mr_is_inherited(writer->pipeline))
        return mr_require_own(writer->pipeline);
    uint64_t first = writer->committed, deadline_ns = 0;
    if (writer->next.sequence != first)
        return mr_fail(MR_ESTATE, "commit what is reserved before writing more");
    int rc = mr_claim_check_open(writer);
    if (rc == 0) {
        prefetch_bell(writer);
        mr_claim_rewind(writer);
    }
    writer->time_ns = 0;
    uint32_t commit_at = writer->next.at, larges = writer->larges;
    count = mr_min(count, INT_MAX);
    for (size_t i = 0; i < count && rc >= 0;) {
        if (count > 1 && timeout_ms && !mr_writer_spare_entries(writer)) {
            if ((rc = mr_writer_commit(writer)) < 0)
                break;
            mr_claim_hang_back(writer);
        }
        size_t plain = count > 1 ? mr_fill_plain(writer, &messages[i], count - i) : 0;
        rc = plain ? 0 : put(writer, &messages[i], timeout_ms, &deadline_ns);
        i += mr_max(plain, 1);
        if (rc == 0 &&
            (writer->next.at - commit_at >= MR_COMMIT_BYTES || writer->larges != larges)) {
            commit_at = writer->next.at;
            larges = writer->larges;
            rc = mr_writer_commit(writer);
        }
    }
    int last = mr_writer_commit(writer);
    if (writer->committed > first)
        return rc == MR_EAGAIN ? (int)(writer->committed - first)
                               : conclude(writer, (int)(writer->committed - first));
    return last < 0 ? last : conclude(writer, rc);
}

int mr_writer_send(mr_writer *writer, const void *data, size_t size, int timeout_ms)
{
    const struct mr_message message = {.data = data, .size = size};
    int rc = mr_writer_write(writer, &message, 1, timeout_ms);
    return rc < 0 ? rc : 0;
}
