/* Rates through the rings, with one writer thread and one reader thread. */
#include "baselines.h"
#include "bench.h"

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
    double start_ns = now_ns();
    bool is_small = stream.size == SMALL_BYTES;
    pthread_t reader = start_on(READER_CPU, is_small ? read_small : read_large, &stream);
    pthread_t writer = start_on(WRITER_CPU, is_small ? write_bursts : write_in_place, &stream);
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

static void measure_small(void)
{
    struct stream stream = {rig_start("flip"), SMALL_BYTES, 1U << 24, BURST, true, true};
    double rate = record("burst_mmsg_per_s", 1e3 * median_rate(stream));
    stream.burst = 1;
    stream.count /= 8;
    record("single_call_mmsg_per_s", 1e3 * median_rate(stream));
    rig_end(stream.rig);
    headline("small_mmsg_per_s", rate);
}

/* The first pass leaves every slot of the ring prefilled, and the third proves that. */
static void measure_large(void)
{
    double engines = record("engines_both_ways_gb_per_s", engines_gb_per_s());
    struct rig rig = rig_start("flip");
    messages_per_ns((struct stream){rig, LARGE_BYTES, LAP_MESSAGES, BURST, true, true});
    double rate = median_rate((struct stream){rig, LARGE_BYTES, 1U << 16, BURST, false, false});
    messages_per_ns((struct stream){rig, LARGE_BYTES, LAP_MESSAGES, BURST, false, true});
    record("prefilled_gb_per_s", LARGE_BYTES * rate);
    record("writer_fills_gb_per_s",
           LARGE_BYTES *
               median_rate((struct stream){rig, LARGE_BYTES, 1U << 15, BURST, true, false}));
    rig_end(rig);
    headline("bandwidth_over_engines", LARGE_BYTES * rate / engines);
}

void measure_throughput(void)
{
    measure_small();
    measure_large();
}
