/* The stream that neighbour.py keeps going. It is in C so that Python's lock has no part in it. */
#include "common/bench.h"

#include <stdatomic.h>
#include <string.h>

#define BUCKET_NS 100
#define BUCKETS 1000000
#define MOST_BYTES 65536

struct mr_options bench_options = {.struct_size = sizeof bench_options};

static struct {
    struct rig rig;
    pthread_t thread;
    double period_ns, began_ns, worst_ns;
    double longest_turn_ns; /* no call in a turn waits, so the thread was off its core */
    size_t size;
    atomic_bool is_ending;
    uint64_t sent, received;
    uint32_t buckets[BUCKETS];
} steady;

static double due_ns(uint64_t number)
{
    return steady.began_ns + (double)number * steady.period_ns;
}

static void send_what_is_due(double now)
{
    static uint64_t message[MOST_BYTES / 8];
    if (now < due_ns(steady.sent))
        return;
    message_fill(message, steady.size, steady.sent);
    int rc = mr_writer_send(steady.rig.writer, message, steady.size, 0);
    steady.sent += rc != MR_EAGAIN && must(rc) == 0;
}

/* A round trip counts from when its message was due, so a stall counts for all that it delays. */
static void receive(int timeout_ms)
{
    struct mr_message answers[64];
    int count = mr_reader_borrow(steady.rig.reader, answers, 64, timeout_ms);
    if (count == MR_EAGAIN && timeout_ms == 0)
        return;
    double now = now_ns();
    for (int i = 0; i < must(count); i++, steady.received++) {
        if (answers[i].size != steady.size)
            die("an answer has %zu bytes", answers[i].size);
        message_check(answers[i].data, steady.size, steady.received, FLIPPED);
        double spent_ns = now - due_ns(steady.received);
        steady.buckets[spent_ns < (double)BUCKETS * BUCKET_NS ? (size_t)spent_ns / BUCKET_NS
                                                              : BUCKETS - 1]++;
        steady.worst_ns = spent_ns > steady.worst_ns ? spent_ns : steady.worst_ns;
    }
    mr_reader_release(steady.rig.reader);
}

static void *stream(void *unused)
{
    double last_ns = steady.began_ns = now_ns();
    while (!steady.is_ending) {
        double now = now_ns();
        if (now - last_ns > steady.longest_turn_ns)
            steady.longest_turn_ns = now - last_ns;
        last_ns = now;
        send_what_is_due(now);
        receive(0);
    }
    while (steady.received < steady.sent)
        receive(WAIT_MS);
    return unused;
}

MR_API void steady_open(const char *backend)
{
    must(mr_options_set(&bench_options, "backend", backend));
    steady.rig = rig_start("flip");
}

/* Sends `rate` messages a second, or as many as it can if that is 0. */
MR_API void steady_begin(double rate, size_t size)
{
    memset(steady.buckets, 0, sizeof steady.buckets);
    steady.period_ns = rate > 0 ? 1e9 / rate : 0;
    steady.size = size;
    steady.worst_ns = steady.longest_turn_ns = 0;
    steady.sent = steady.received = 0;
    steady.is_ending = false;
    steady.thread = start_on(READER_CPU, stream, NULL);
}

/* Returns how many messages made the round trip, each of them checked. */
MR_API uint64_t steady_end(void)
{
    steady.is_ending = true;
    pthread_join(steady.thread, NULL);
    return steady.received;
}

/* Rounded up to a bucket. Past the last bucket it is the worst. */
MR_API double steady_round_trip_us(double percent)
{
    double count = 0;
    for (size_t i = 0; percent < 100 && i < BUCKETS - 1; i++) {
        count += steady.buckets[i];
        if (count >= (double)steady.received * percent / 100)
            return (double)(i + 1) * BUCKET_NS / 1e3;
    }
    return steady.worst_ns / 1e3;
}

MR_API double steady_longest_turn_us(void)
{
    return steady.longest_turn_ns / 1e3;
}

MR_API void steady_close(void)
{
    rig_end(steady.rig);
}
