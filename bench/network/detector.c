/* An X-ray detector's stream over loopback TCP: into a pipeline's reader, and into a bare PULL. */
#include "common/bench.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <zmq.h>

#define FRAME_PARTS 4
#define IMAGE_PART 2
#define TILES 16 /* an image is this many numbered patterns */
#define TILE_BYTES 65536
#define IMAGE_BYTES (TILES * TILE_BYTES)
#define NOTE_BYTES 96
#define FRAMES 200
#define QUEUED_FRAMES 16

/* The detector has a context of its own, as another program would. */
struct route {
    void *context, *detector;
    char endpoint[64];
    struct rig rig;
    void *pull_context, *pull; /* in place of the rig */
};

static void check_zmq(int rc)
{
    if (rc < 0)
        die("a ZeroMQ call failed: %s", zmq_strerror(zmq_errno()));
}

static struct route open_detector(void)
{
    struct route route = {.context = zmq_ctx_new()};
    size_t size = sizeof route.endpoint;
    route.detector = zmq_socket(route.context, ZMQ_PUSH);
    check_zmq(zmq_setsockopt(route.detector, ZMQ_SNDHWM, &(int){QUEUED_FRAMES}, sizeof(int)));
    check_zmq(zmq_bind(route.detector, "tcp://127.0.0.1:*"));
    check_zmq(zmq_getsockopt(route.detector, ZMQ_LAST_ENDPOINT, route.endpoint, &size));
    return route;
}

static struct route open_ours(void)
{
    struct route route = open_detector();
    char spec[96];
    snprintf(spec, sizeof spec, "pull:%s", route.endpoint);
    must(mr_pipeline_create(&route.rig.pipeline, &bench_options));
    must(mr_source_open(route.rig.pipeline, spec));
    must(mr_reader_open(route.rig.pipeline, MR_READ_OUTPUTS, &route.rig.reader));
    must(mr_pipeline_start(route.rig.pipeline));
    return route;
}

static struct route open_bare(void)
{
    struct route route = open_detector();
    route.pull_context = zmq_ctx_new();
    route.pull = zmq_socket(route.pull_context, ZMQ_PULL);
    check_zmq(zmq_setsockopt(route.pull, ZMQ_RCVTIMEO, &(int){WAIT_MS}, sizeof(int)));
    check_zmq(zmq_connect(route.pull, route.endpoint));
    return route;
}

static void route_close(struct route *route)
{
    if (route->pull) {
        zmq_close(route->pull);
        zmq_ctx_term(route->pull_context);
    } else {
        rig_end(route->rig);
    }
    zmq_close(route->detector);
    zmq_ctx_term(route->context);
}

static size_t write_note(char note[NOTE_BYTES], uint64_t frame, int part)
{
    return (size_t)snprintf(note, NOTE_BYTES, "{\"frame\":%" PRIu64 ",\"part\":%d}", frame, part);
}

/* Every frame lends libzmq the same image, so that making frames is never what limits the rate. */
static void *send_series(void *argument)
{
    const struct route *route = argument;
    static uint64_t image[TILES][TILE_BYTES / 8];
    for (uint64_t tile = 0; tile < TILES; tile++)
        message_fill(image[tile], TILE_BYTES, tile);
    for (uint64_t frame = 0; frame < FRAMES; frame++) {
        for (int part = 0; part < FRAME_PARTS; part++) {
            char note[NOTE_BYTES];
            int flags = part + 1 < FRAME_PARTS ? ZMQ_SNDMORE : 0;
            check_zmq(part == IMAGE_PART
                          ? zmq_send_const(route->detector, image, sizeof image, flags)
                          : zmq_send(route->detector, note, write_note(note, frame, part), flags));
        }
    }
    return NULL;
}

static void check_part(struct mr_part got, uint64_t frame, int part, bool checks_whole)
{
    char note[NOTE_BYTES];
    size_t size = part == IMAGE_PART ? IMAGE_BYTES : write_note(note, frame, part);
    if (got.size != size || (part != IMAGE_PART && memcmp(got.data, note, size) != 0))
        die("part %d of frame %" PRIu64 " came back wrong", part, frame);
    for (uint64_t tile = 0; part == IMAGE_PART && tile < TILES; tile++)
        (checks_whole ? message_check : message_check_stamps)(
            (const char *)got.data + tile * TILE_BYTES, TILE_BYTES, tile, 0);
}

static void pull_frame(const struct route *route, uint64_t frame, bool checks_whole)
{
    zmq_msg_t got;
    zmq_msg_init(&got);
    for (int part = 0; part < FRAME_PARTS; part++) {
        check_zmq(zmq_msg_recv(&got, route->pull, 0));
        check_part((struct mr_part){zmq_msg_data(&got), zmq_msg_size(&got)}, frame, part,
                   checks_whole);
    }
    zmq_msg_close(&got);
}

static void borrow_frame(const struct route *route, uint64_t frame, bool checks_whole)
{
    struct mr_message got;
    must(mr_reader_borrow(route->rig.reader, &got, 1, WAIT_MS));
    if (got.part_count != FRAME_PARTS)
        die("frame %" PRIu64 " came back in %u parts", frame, got.part_count);
    for (int part = 0; part < FRAME_PARTS; part++)
        check_part(got.parts[part], frame, part, checks_whole);
    mr_reader_release(route->rig.reader);
}

static double frames_per_s(struct route *route, bool checks_whole)
{
    double start_ns = now_ns();
    pthread_t sender = start_on(-1, send_series, route);
    for (uint64_t frame = 0; frame < FRAMES; frame++)
        (route->pull ? pull_frame : borrow_frame)(route, frame, checks_whole);
    double rate = FRAMES * 1e9 / (now_ns() - start_ns);
    pthread_join(sender, NULL);
    return rate;
}

/* The two take turns, so that a slow spell of the machine falls on both. Images are checked whole
 * only in the first turn, which is not timed. */
void measure_detector(void)
{
    struct route routes[] = {open_ours(), open_bare()};
    double rates[2][RUNS];
    for (int i = 0; i < 2; i++)
        frames_per_s(&routes[i], true);
    for (int run = 0; run < RUNS; run++)
        for (int i = 0; i < 2; i++)
            rates[i][run] = frames_per_s(&routes[i], false);
    for (int i = 0; i < 2; i++)
        route_close(&routes[i]);
    double ours = record("detector_unchanged_frames_per_s", percentile(rates[0], RUNS, 50));
    double bare = record("detector_bare_pull_frames_per_s", percentile(rates[1], RUNS, 50));
    record("detector_over_bare_pull", ours / bare);
}
