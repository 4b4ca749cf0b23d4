#include "flood.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmq.h>

#define BURST 64
#define BURST_BYTES 65536
#define SMALL_BYTES 1024 /* up to here, bursts are of BURST and every byte is always checked */
#define DEFAULT_RING_BYTES (16U << 20)
#define LEAST_CHECKED 8     /* messages in an untimed pass */
#define SOCKET_CHECKED 1000 /* the same for sockets, which need no prefilled ring */

extern const struct mr_stage mr_stage_flip, mr_stage_flip_sliced;

struct feed {
    _Alignas(APART) struct flood *flood;
    pthread_t thread;
    mr_writer *writer;
    void *context, *socket;
    char *bodies; /* a burst */
    struct mr_message messages[BURST];
    uint64_t sent;
};

struct flood {
    struct flood_plan plan;
    struct rig rig;
    size_t burst;
    enum filling filling;
    bool checks_whole;
    bool is_prefilled; /* only reserving is sure to visit the whole ring */
    uint64_t least;    /* messages from each feed in a run */
    pthread_t reader;
    double start_ns, end_ns;
    atomic_bool is_ending;
    _Atomic uint64_t total; /* of the run, once every feed has ended */
    struct feed feeds[MOST_FEEDS];
};

/* ---- Each of these sends one burst, numbered from feed->sent ---- */

static void send_to_socket(struct feed *feed, size_t size, size_t burst)
{
    for (size_t i = 0; i < burst; i++) {
        message_stamp(feed->bodies, size, feed->sent + i);
        if (zmq_send(feed->socket, feed->bodies, size, 0) < 0)
            die("cannot send: %s", zmq_strerror(zmq_errno()));
    }
}

static void write_copies(struct feed *feed, size_t size, size_t burst)
{
    for (size_t i = 0; i < burst; i++)
        message_stamp(feed->bodies + i * size, size, feed->sent + i);
    if (must(mr_writer_write(feed->writer, feed->messages, burst, WAIT_MS)) != (int)burst)
        die("a burst timed out");
}

static void write_in_place(struct feed *feed, size_t size, size_t burst)
{
    bool copies = feed->flood->filling == COPIED;
    for (size_t i = 0; i < burst; i++) {
        void *data;
        int rc = mr_writer_reserve(feed->writer, size, 0, &data, WAIT_MS);
        if (rc == MR_EAGAIN && i > 0) { /* a full ring does not wait while some are reserved */
            must(mr_writer_commit(feed->writer));
            rc = mr_writer_reserve(feed->writer, size, 0, &data, WAIT_MS);
        }
        must(rc);
        (copies ? message_fill : message_stamp)(data, size, feed->sent + i);
    }
    must(mr_writer_commit(feed->writer));
}

static void *feed_until_the_end(void *argument)
{
    struct feed *feed = argument;
    const struct flood *flood = feed->flood;
    size_t size = flood->plan.size, burst = flood->burst;
    void (*send)(struct feed *, size_t, size_t) = write_in_place;
    if (feed->socket)
        send = send_to_socket;
    else if (flood->filling == COPIED && flood->is_prefilled)
        send = write_copies;
    for (feed->sent = 0; feed->sent < flood->least || !flood->is_ending; feed->sent += burst)
        send(feed, size, burst);
    return NULL;
}

static void *read_until_the_end(void *argument)
{
    struct flood *flood = argument;
    void (*check)(const void *, size_t, uint64_t, uint64_t) =
        flood->checks_whole ? message_check : message_check_stamps;
    struct mr_message answers[BURST];
    uint64_t next[MOST_FEEDS] = {0}, received = 0;
    size_t size = flood->plan.size;
    for (struct patience patience = {0}; received < flood->total;) {
        int rc = mr_reader_borrow(flood->rig.reader, answers, BURST, 0);
        int count = rc == MR_EAGAIN ? 0 : must(rc);
        for (int i = 0; i < count; i++) {
            if (answers[i].size != size)
                die("a result has %zu bytes", answers[i].size);
            check(answers[i].data, size, next[answers[i].source]++, FLIPPED);
        }
        if (count)
            mr_reader_release(flood->rig.reader);
        received += (uint64_t)count;
        keep_polling(&patience, count > 0);
    }
    flood->end_ns = now_ns();
    return NULL;
}

/* ---- Runs ---- */

static void begin(struct flood *flood, enum filling filling, bool checks_whole, uint64_t least)
{
    flood->filling = filling;
    flood->checks_whole = checks_whole;
    flood->least = least;
    flood->is_ending = false;
    flood->total = UINT64_MAX;
    flood->reader = start_on(READER_CPU, read_until_the_end, flood);
    flood->start_ns = now_ns();
    for (unsigned i = 0; i < flood->plan.feeds; i++)
        flood->feeds[i].thread = start_on(flood->plan.over_zeromq ? -1 : WRITER_CPU + (int)i,
                                          feed_until_the_end, &flood->feeds[i]);
}

void flood_begin(struct flood *flood, enum filling filling)
{
    begin(flood, filling, flood->plan.size <= SMALL_BYTES, 1);
}

double flood_end(struct flood *flood)
{
    uint64_t total = 0;
    flood->is_ending = true;
    for (unsigned i = 0; i < flood->plan.feeds; i++) {
        pthread_join(flood->feeds[i].thread, NULL);
        total += flood->feeds[i].sent;
    }
    flood->total = total;
    pthread_join(flood->reader, NULL);
    return (double)total * 1e9 / (flood->end_ns - flood->start_ns);
}

double flood_median_rate(struct flood *flood, enum filling filling, double run_seconds)
{
    double rates[RUNS];
    for (int run = 0; run < RUNS; run++) {
        flood_begin(flood, filling);
        usleep((useconds_t)(run_seconds * 1e6));
        rates[run] = flood_end(flood);
    }
    return percentile(rates, RUNS, 50);
}

/* ---- Setting up ---- */

/* Each sender has a context of its own, as another program would. */
static void open_socket(struct feed *feed, mr_pipeline *pipeline)
{
    char endpoint[64], spec[80];
    size_t size = sizeof endpoint;
    const int timeout_ms = WAIT_MS, linger_ms = 0;
    feed->context = zmq_ctx_new();
    feed->socket = zmq_socket(feed->context, ZMQ_PUSH);
    if (zmq_setsockopt(feed->socket, ZMQ_SNDTIMEO, &timeout_ms, sizeof timeout_ms) < 0 ||
        zmq_setsockopt(feed->socket, ZMQ_LINGER, &linger_ms, sizeof linger_ms) < 0 ||
        zmq_bind(feed->socket, "tcp://127.0.0.1:*") < 0 ||
        zmq_getsockopt(feed->socket, ZMQ_LAST_ENDPOINT, endpoint, &size) < 0)
        die("cannot open a socket: %s", zmq_strerror(zmq_errno()));
    snprintf(spec, sizeof spec, "pull:%s", endpoint);
    must(mr_source_open(pipeline, spec));
}

static void open_feed(struct flood *flood, struct feed *feed)
{
    size_t size = flood->plan.size;
    feed->flood = flood;
    if (flood->plan.over_zeromq)
        open_socket(feed, flood->rig.pipeline);
    else
        must(mr_writer_open(flood->rig.pipeline, &feed->writer));
    feed->bodies = allocate_apart(flood->burst * size);
    for (size_t i = 0; i < flood->burst; i++) {
        message_fill(feed->bodies + i * size, size, 0);
        feed->messages[i] = (struct mr_message){.data = feed->bodies + i * size, .size = size};
    }
}

static void start_pipeline(struct flood *flood)
{
    struct rig *rig = &flood->rig;
    struct mr_options options = bench_options;
    if (flood->plan.blocks)
        options.blocks = flood->plan.blocks;
    must(mr_pipeline_create(&rig->pipeline, &options));
    must(mr_stage_register(rig->pipeline, &mr_stage_flip));
    must(mr_stage_register(rig->pipeline, &mr_stage_flip_sliced));
    must(mr_stage_add(rig->pipeline, flood->plan.is_sliced ? "flip_sliced" : "flip"));
    for (unsigned i = 0; i < flood->plan.feeds; i++)
        open_feed(flood, &flood->feeds[i]);
    rig->writer = flood->feeds[0].writer;
    must(mr_reader_open(rig->pipeline, MR_READ_OUTPUTS, &rig->reader));
    must(mr_pipeline_start(rig->pipeline));
}

struct flood *flood_open(struct flood_plan plan)
{
    struct flood *flood = allocate_apart(sizeof *flood);
    size_t ring_bytes = bench_options.ring_bytes ? bench_options.ring_bytes : DEFAULT_RING_BYTES;
    flood->plan = plan;
    flood->burst = plan.size <= SMALL_BYTES ? BURST : (BURST_BYTES + plan.size - 1) / plan.size;
    start_pipeline(flood);
    for (int pass = 0; pass < 2; pass++) {
        begin(flood, COPIED, true,
              plan.over_zeromq ? SOCKET_CHECKED : ring_bytes / plan.size + LEAST_CHECKED);
        flood_end(flood);
        flood->is_prefilled = true;
    }
    return flood;
}

struct rig flood_rig(const struct flood *flood)
{
    return flood->rig;
}

void flood_close(struct flood *flood)
{
    rig_end(flood->rig);
    for (struct feed *feed = flood->feeds; feed < flood->feeds + flood->plan.feeds; feed++) {
        if (feed->socket) {
            zmq_close(feed->socket);
            zmq_ctx_term(feed->context);
        }
        free(feed->bodies);
    }
    free(flood);
}
