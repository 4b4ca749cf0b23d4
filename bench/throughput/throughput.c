/* Rates through the rings, with one writer thread and one reader thread. */
#include "baselines/baselines.h"
#include "common/bench.h"

#include <math.h>

#define BURST 64
#define SMALL_BYTES 64
#define LARGE_BYTES 65536
#define LAP_MESSAGES 4096 /* large ones: more than any ring that is measured holds */

struct stream {
    struct rig rig;
    size_t size;
    uint64_t count;
    size_t burst;
    bool fills, checks_whole; /* else only the stamps */
    bool reserves;            /* small messages too are made in place */
};

static void *write_bursts(void *argument)
{
    const struct stream *stream = argument;
    uint64_t bodies[BURST][SMALL_BYTES / 8];
    struct mr_message messages[BURST];
    for (size_t i = 0; i < BURST; i++) {
        message_fill(bodies[i], SMALL_BYTES, 0);
        messages[i] = (struct mr_message){.data = bodies[i], .size = SMALL_BYTES};
    }
    for (uint64_t number = 0; number < stream->count;) {
        for (size_t i = 0; i < stream->burst; i++)
            message_stamp(bodies[i], SMALL_BYTES, number++);
        if (must(mr_writer_write(stream->rig.writer, messages, stream->burst, WAIT_MS)) !=
            (int)stream->burst)
            die("a burst timed out");
    }
    return NULL;
}

/* The same bytes as write_bursts() sends, with one commit for each burst. */
static void *reserve_bursts(void *argument)
{
    const struct stream *stream = argument;
    mr_writer *writer = stream->rig.writer;
    for (uint64_t number = 0; number < stream->count; must(mr_writer_commit(writer))) {
        for (size_t i = 0; i < stream->burst && number < stream->count; i++, number++) {
            void *data;
            int rc = mr_writer_reserve(writer, SMALL_BYTES, 0, &data, WAIT_MS);
            if (rc == MR_EAGAIN && i > 0) /* a full ring does not wait while some are reserved */
                break;
            must(rc);
            memcpy(data, message_pattern, SMALL_BYTES);
            message_stamp(data, SMALL_BYTES, number);
        }
    }
    return NULL;
}

static void *write_in_place(void *argument)
{
    const struct stream *stream = argument;
    for (uint64_t number = 0; number < stream->count; number++) {
        void *data;
        must(mr_writer_reserve(stream->rig.writer, stream->size, 0, &data, WAIT_MS));
        (stream->fills ? message_fill : message_stamp)(data, stream->size, number);
        must(mr_writer_commit(stream->rig.writer));
    }
    return NULL;
}

static inline void read_all(const struct stream *stream, size_t size, bool checks_whole)
{
    struct mr_message messages[BURST];
    for (uint64_t number = 0; number < stream->count; mr_reader_release(stream->rig.reader)) {
        int count = must(mr_reader_borrow(stream->rig.reader, messages, stream->burst, WAIT_MS));
        for (int i = 0; i < count; i++, number++) {
            if (messages[i].size != size)
                die("a result has %zu bytes", messages[i].size);
            if (checks_whole)
                message_check(messages[i].data, size, number, FLIPPED);
            else
                message_check_stamps(messages[i].data, size, number, FLIPPED);
        }
    }
}

static void *read_small(void *stream)
{
    read_all(stream, SMALL_BYTES, true);
    return NULL;
}

static void *read_large(void *stream)
{
    read_all(stream, LARGE_BYTES, ((const struct stream *)stream)->checks_whole);
    return NULL;
}

static double messages_per_ns(struct stream stream)
{
    bool is_small = stream.size == SMALL_BYTES;
    void *(*write)(void *) = write_in_place;
    if (is_small)
        write = stream.reserves ? reserve_bursts : write_bursts;
    double start_ns = now_ns();
    pthread_t reader = start_on(READER_CPU, is_small ? read_small : read_large, &stream);
    pthread_t writer = start_on(WRITER_CPU, write, &stream);
    pthread_join(writer, NULL);
    pthread_join(reader, NULL);
    return (double)stream.count / (now_ns() - start_ns);
}

static double median_rate(struct stream stream)
{
    double rates[RUNS];
    for (int run = 0; run < RUNS; run++)
        rates[run] = messages_per_ns(stream);
    return percentile(rates, RUNS, 50);
}

/* The cpu back end shares its cores with the writer and the reader, and gets shorter streams. */
static uint64_t scaled(uint64_t count)
{
    return has_gpu() ? count : count / 64;
}

struct small_rates {
    double copied, reserved; /* millions a second */
};

/* Copying and reserving take turns. */
static struct small_rates measure_bursts(struct rig rig, size_t burst, uint64_t count)
{
    struct stream stream = {.rig = rig, .size = SMALL_BYTES, .count = count, .burst = burst};
    double copied[RUNS], reserved[RUNS];
    for (int run = 0; run < RUNS; run++) {
        stream.reserves = false;
        copied[run] = 1e3 * messages_per_ns(stream);
        stream.reserves = true;
        reserved[run] = 1e3 * messages_per_ns(stream);
    }
    return (struct small_rates){percentile(copied, RUNS, 50), percentile(reserved, RUNS, 50)};
}

static void measure_small(void)
{
    struct rig rig = rig_start("flip");
    struct small_rates bursts = measure_bursts(rig, BURST, scaled(1U << 24));
    struct small_rates singles = measure_bursts(rig, 1, scaled(1U << 21));
    rig_end(rig);
    record("burst_mmsg_per_s", bursts.copied);
    record("reserved_burst_mmsg_per_s", bursts.reserved);
    record("single_call_mmsg_per_s", singles.copied);
    record("reserved_single_mmsg_per_s", singles.reserved);
    headline("small_mmsg_per_s", bursts.copied);
    headline("reserve_over_copy",
             fmin(bursts.reserved / bursts.copied, singles.reserved / singles.copied));
}

static struct stream large_stream(struct rig rig, uint64_t count, bool fills, bool checks_whole)
{
    return (struct stream){rig, LARGE_BYTES, count, BURST, fills, checks_whole, true};
}

/* The first pass leaves the whole ring prefilled, and the third proves that. */
static void measure_large(void)
{
    double engines = NAN;
    if (!skips_baseline("the copy engines"))
        engines = record("engines_both_ways_gb_per_s", engines_gb_per_s());
    struct rig rig = rig_start("flip");
    messages_per_ns(large_stream(rig, LAP_MESSAGES, true, true));
    double rate = median_rate(large_stream(rig, scaled(1U << 16), false, false));
    messages_per_ns(large_stream(rig, LAP_MESSAGES, false, true));
    record("prefilled_gb_per_s", LARGE_BYTES * rate);
    record("writer_fills_gb_per_s",
           LARGE_BYTES * median_rate(large_stream(rig, scaled(1U << 15), true, false)));
    rig_end(rig);
    headline("bandwidth_over_engines", LARGE_BYTES * rate / engines);
}

void measure_throughput(void)
{
    measure_small();
    measure_large();
}
