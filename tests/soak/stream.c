#include "stream.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE_MS (PATIENCE_S * 1000)
#define BORROWED 256
#define PREFETCHED 24

extern const struct mr_stage mr_stage_mask;

static void stall_if_asked(_Atomic uint64_t *stall_us)
{
    if (*stall_us)
        nap_us(atomic_exchange(stall_us, 0));
}

/* In every other burst all have one time, so that they can go in sheaves. */
static uint64_t time_of(uint64_t id)
{
    return 1 + (id / BURST % 2 ? id - id % BURST : id);
}

/* ---- Writing ---- */

/* The tag is the oldest version that a message may see. */
static void write_burst(struct writer *writer, size_t count)
{
    struct content contents[BURST];
    struct mr_message burst[BURST];
    uint64_t id = FIRST_ID(writer - writer->stream->writers) + writer->written;
    uint64_t version = writer->stream->installed;
    for (size_t i = 0; i < count; i++) {
        struct content *content = &contents[i];
        content_of(id + i, content);
        burst[i] = (struct mr_message){.data = content->parts->data,
                                       .size = content->parts->size,
                                       .parts = content->part_count > 1 ? content->parts : NULL,
                                       .part_count = content->part_count,
                                       .tag = version,
                                       .time_ns = time_of(id + i)};
    }
    for (size_t done = 0; done < count;)
        done += (size_t)must(
            mr_writer_write(writer->handle, burst + done, count - done, PATIENCE_MS), "write");
    writer->written += count;
}

/* With nothing behind it, a message shows a lost wake-up, and takes the doorbell's path. */
static void write_alone(struct writer *writer)
{
    write_burst(writer, 1);
    for (double began_s = now_s(); writer->checked < writer->written;)
        keep_waiting(began_s, "a lone message to come out");
}

static void *writer_main(void *argument)
{
    struct writer *writer = argument;
    uint64_t random = plan.seed + FIRST_ID(writer - writer->stream->writers);
    while (!writer->stream->should_end) {
        stall_if_asked(&writer->stall_us);
        for (uint64_t left = writer->trickle ? atomic_exchange(&writer->trickle, 0) : 0; left;
             left--)
            write_alone(writer);
        if (board->is_hushed)
            nap_us(500);
        else
            write_burst(writer,
                        random_below(&random, 4) ? BURST : 1 + random_below(&random, BURST));
    }
    mr_writer_close(writer->handle);
    return NULL;
}

/* ---- Checking ---- */

/* What the reader knows of one source. */
struct progress {
    uint64_t sequence, version;
    bool awaits_verdict;
};

struct audit {
    struct stream *stream;
    struct progress sources[WRITERS];
    uint64_t passed, filtered, bytes;
};

/* A killed sender's messages stop short, but until then none is missing. */
static uint64_t follow_sender(const struct mr_message *result)
{
    uint64_t id = content_id_in(result->parts, result->part_count);
    _Atomic uint64_t *arrived = &board->arrived[AUTHOR_OF(id) % LIVES];
    uint64_t first = FIRST_ID(AUTHOR_OF(id));
    uint64_t wanted = content_next_passed(*arrived > first ? *arrived : first);
    if (id != wanted)
        fail("got " ID_FORMAT " in place of " ID_FORMAT, ID_WORDS(id), ID_WORDS(wanted));
    *arrived = id + 1;
    return id;
}

static uint64_t oldest_version(const struct stream *stream, const struct mr_message *result)
{
    if (stream->writer_count)
        return result->tag;
    uint64_t mark = stream->mark;
    return result->sequence >= NUMBER_OF(mark) ? AUTHOR_OF(mark) : 0;
}

static void check_output(struct audit *audit, struct progress *progress,
                         const struct mr_message *result)
{
    uint32_t skipped = audit->stream->writer_count ? 0 : 1;
    uint64_t id = skipped ? follow_sender(result) : FIRST_ID(result->source) + progress->sequence;
    struct content content;
    content_of(id, &content);
    if (progress->awaits_verdict || content_is_filtered(&content))
        fail(ID_FORMAT " has an output too many", ID_WORDS(id));
    if (!skipped && result->time_ns != time_of(id))
        fail(ID_FORMAT " has the time of another", ID_WORDS(id));
    uint64_t version =
        content_check(id, &content, result->parts + skipped, result->part_count - skipped);
    uint64_t oldest = oldest_version(audit->stream, result);
    if (version < progress->version || version < oldest || version > audit->stream->offered)
        fail(ID_FORMAT " saw version %" PRIu64 ", but was written under %" PRIu64
                       " and follows one that saw %" PRIu64,
             ID_WORDS(id), version, oldest, progress->version);
    progress->version = version;
    progress->awaits_verdict = true;
    audit->bytes += result->size;
}

static void check_verdict(struct audit *audit, struct progress *progress,
                          const struct mr_message *result)
{
    uint64_t id = FIRST_ID(result->source) + progress->sequence;
    bool has_passed = progress->awaits_verdict;
    bool is_right = has_passed ? result->status == MR_PASSED && result->word == progress->version
                               : result->status == MR_FILTERED;
    if (!has_passed && audit->stream->writer_count)
        is_right &= content_next_passed(id) != id;
    if (!is_right)
        fail("message %" PRIu64 " of source %u has verdict %u and word %u, after %s output",
             progress->sequence, result->source, result->status, result->word,
             has_passed ? "its" : "no");
    *(has_passed ? &audit->passed : &audit->filtered) += 1;
    progress->awaits_verdict = false;
    progress->sequence++;
}

static void check_result(struct audit *audit, const struct mr_message *result)
{
    if (result->source >= WRITERS)
        fail("a message comes from source %u, which does not exist", result->source);
    struct progress *progress = &audit->sources[result->source];
    if (result->sequence != progress->sequence)
        fail("source %u gave number %" PRIu64 " in place of %" PRIu64, result->source,
             result->sequence, progress->sequence);
    (result->status == MR_OUTPUT ? check_output : check_verdict)(audit, progress, result);
}

static void publish(const struct audit *audit)
{
    struct stream *stream = audit->stream;
    atomic_store_explicit(&stream->passed, audit->passed, memory_order_relaxed);
    atomic_store_explicit(&stream->filtered, audit->filtered, memory_order_relaxed);
    atomic_store_explicit(&stream->bytes, audit->bytes, memory_order_relaxed);
    for (unsigned i = 0; i < WRITERS; i++)
        atomic_store_explicit(&stream->writers[i].checked, audit->sources[i].sequence,
                              memory_order_relaxed);
}

/* What a GPU has written is in no cache, and this thread sets the soak's pace. */
static void prefetch(const struct mr_message *result)
{
    if (result->status != MR_OUTPUT)
        return;
    __builtin_prefetch(result->data);
    __builtin_prefetch((const char *)result->data + result->size - 1);
}

/* It stalls while it holds results, so that any that are overwritten too soon are caught. */
static void *read_stream(void *argument)
{
    struct audit audit = {.stream = argument};
    mr_reader *reader = audit.stream->reader;
    struct mr_message results[BORROWED];
    int count;
    while ((count = mr_reader_borrow(reader, results, BORROWED, MR_FOREVER)) != MR_ECLOSED) {
        must(count, "read");
        stall_if_asked(&audit.stream->stall_us);
        for (int i = 0; i < count; i++) {
            if (i + PREFETCHED < count)
                prefetch(&results[i + PREFETCHED]);
            check_result(&audit, &results[i]);
        }
        mr_reader_release(reader);
        publish(&audit);
    }
    return NULL;
}

/* ---- The life cycle ---- */

static bool create_pipeline(struct stream *stream)
{
    struct mr_options options = {.struct_size = sizeof options,
                                 .idle_us = 10000,
                                 .stop_timeout_ms = PATIENCE_MS,
                                 .ring_bytes = stream->writer_count ? 4 * MIB : MIB,
                                 .memory_bytes = 32 * MIB};
    must(mr_options_set(&options, "backend", plan.backend), "pick the back end");
    options.blocks = options.backend == MR_BACKEND_CPU ? 2 : 0;
    int rc = mr_pipeline_create(&stream->pipeline, &options);
    if (rc == MR_EDEVICE && getenv("MILLRACE_TEST_MAY_SKIP"))
        return false;
    must(rc, "make a pipeline");
    must(mr_stage_register(stream->pipeline, &mr_stage_mask), "register the stage");
    must(mr_stage_add(stream->pipeline, "mask"), "add the stage");
    return true;
}

static void open_sockets(mr_pipeline *pipeline)
{
    char spec[128];
    snprintf(spec, sizeof spec, "pull:%s,bind,hwm=%d", plan.inlet, PEER_HWM);
    must(mr_source_open(pipeline, spec), "open the source");
    snprintf(spec, sizeof spec, "push:%s,bind,hwm=%d", plan.outlet, PEER_HWM);
    must(mr_sink_open(pipeline, spec), "open the sink");
}

static void start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    int rc = pthread_create(thread, NULL, run, argument);
    if (rc)
        fail("cannot start a thread: %s", strerror(rc));
}

bool stream_start(struct stream *stream, unsigned writer_count)
{
    stream->writer_count = writer_count;
    if (!create_pipeline(stream))
        return false;
    mr_pipeline *pipeline = stream->pipeline;
    must(mr_reader_open(pipeline, MR_READ_OUTPUTS | MR_READ_VERDICTS, &stream->reader),
         "open a reader");
    for (unsigned i = 0; i < writer_count; i++)
        must(mr_writer_open(pipeline, &stream->writers[i].handle), "open a writer");
    if (!writer_count)
        open_sockets(pipeline);
    must(mr_pipeline_start(pipeline), "start");
    stream->ring_bytes = stream_counters(stream).pinned_bytes;
    start_thread(&stream->thread, read_stream, stream);
    for (unsigned i = 0; i < writer_count; i++) {
        stream->writers[i].stream = stream;
        start_thread(&stream->writers[i].thread, writer_main, &stream->writers[i]);
    }
    return true;
}

struct mr_counters stream_counters(const struct stream *stream)
{
    struct mr_counters counters = {.struct_size = sizeof counters};
    must(mr_pipeline_counters(stream->pipeline, &counters), "read the counters");
    return counters;
}

static void check_count(const char *what, uint64_t count, uint64_t wanted)
{
    if (count != wanted)
        fail("%s is %" PRIu64 ", not %" PRIu64, what, count, wanted);
}

static void check_books(const struct stream *stream)
{
    struct mr_counters counters = stream_counters(stream);
    check_count("accepted", counters.accepted, stream->passed + stream->filtered);
    check_count("passed", counters.passed, stream->passed);
    check_count("filtered", counters.filtered, stream->filtered);
    check_count("dropped + failed + refused", counters.dropped + counters.failed + counters.refused,
                0);
    for (unsigned i = 0; i < stream->writer_count; i++)
        check_count("what came out of a writer's messages", stream->writers[i].checked,
                    stream->writers[i].written);
    for (unsigned i = 0; i < (stream->writer_count ? stream->writer_count : 1); i++) {
        struct mr_source_counters source = {.struct_size = sizeof source};
        must(mr_source_counters(stream->pipeline, i, &source), "read a source's counters");
        check_count("a source's accepted", source.accepted, stream->writers[i].checked);
        check_count("a source's dropped", source.dropped, 0);
    }
    for (unsigned i = 0; i < counters.sink_count; i++) {
        struct mr_sink_counters sink = {.struct_size = sizeof sink};
        must(mr_sink_counters(stream->pipeline, i, &sink), "read a sink's counters");
        check_count("a sink's sent + lost", sink.sent + sink.lost, stream->passed);
        check_count("a sink's dropped", sink.dropped, sink.lost);
    }
}

/* A peer that is killed takes messages with it. Nothing else may be lost. */
static void drain(mr_pipeline *pipeline)
{
    mr_pipeline_stop(pipeline, MR_DRAIN);
    int rc = mr_pipeline_wait(pipeline, MR_FOREVER);
    if (rc != MR_ELOST)
        must(rc, "drain");
    struct mr_loss loss = {.struct_size = sizeof loss};
    for (unsigned i = 0; mr_pipeline_loss(pipeline, i, &loss) == 0; i++)
        if (strncmp(loss.text, "a peer ", strlen("a peer ")) != 0)
            fail("%s: %s", loss.name, loss.text);
}

void stream_end(struct stream *stream)
{
    stream->should_end = true;
    for (unsigned i = 0; i < stream->writer_count; i++)
        pthread_join(stream->writers[i].thread, NULL);
    drain(stream->pipeline);
    pthread_join(stream->thread, NULL);
    check_books(stream);
    board->launches += stream_counters(stream).launches;
    mr_pipeline_destroy(stream->pipeline);
}
