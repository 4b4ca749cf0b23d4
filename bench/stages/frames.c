/* A detector's frames through decompress, hits and profile: from host memory, from the source
 * dectris:, and on the CPU. Every frame is a hit, and every result is checked. */
#include "crowd.h"
#include "frames_peer.h"

#include <millrace/frame.h>

#include <endian.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#define BURST 64
#define QUEUED_FRAMES 16
#define METADATA "{\"type\":\"image\"}"

/* Stream V2: {"type": "image", "data": {"a": SIDE × SIDE of u16 as bslz4}}, up to the size. */
#define CBOR_HEAD                                                                                  \
    "\xa2\x64type\x65image\x64"                                                                    \
    "data\xa1\x61"                                                                                 \
    "a\xd8\x28\x82\x82\x19\x08\x00\x19\x08\x00"                                                    \
    "\xd8\x45\xd9\xdc\xb4\x83\x65"                                                                 \
    "bslz4\x02\x5a"

struct feed {
    struct trial *trial;
    mr_writer *writer; /* or else the socket */
    void *socket;
    struct mr_part encoded[FRAME_COUNT]; /* for that */
    size_t sent;
};

struct trial {
    const struct exposures *exposures;
    struct rig rig;
    struct feed feeds[MOST_WRITERS];
    size_t writers;
    double until_ns;
    atomic_size_t frames_sent, writers_done;
};

static void check_zmq(int rc)
{
    if (rc < 0)
        die("a ZeroMQ call failed: %s", zmq_strerror(zmq_errno()));
}

static void send_frame(struct feed *feed)
{
    size_t index = feed->sent++ % FRAME_COUNT;
    if (feed->socket) {
        check_zmq(
            zmq_send_const(feed->socket, feed->encoded[index].data, feed->encoded[index].size, 0));
        return;
    }
    const struct exposure *exposure = &feed->trial->exposures->each[index];
    const struct mr_part parts[] = {{METADATA, sizeof METADATA - 1},
                                    {exposure->bytes, exposure->size}};
    const struct mr_message message = {
        .parts = parts, .part_count = 2, .tag = MR_FRAME_TAG(FRAME_BYTES, SIDE, MR_U16, MR_BSLZ4)};
    must(mr_writer_write(feed->writer, &message, 1, WAIT_MS));
}

static void *send_frames(void *argument)
{
    struct feed *feed = argument;
    size_t frames = 0;
    size_t most = has_gpu() ? SIZE_MAX : FRAME_COUNT; /* the cpu takes seconds over a full pool */
    for (; frames == 0 || (frames < most && now_ns() < feed->trial->until_ns); frames++)
        send_frame(feed);
    feed->trial->frames_sent += frames;
    feed->trial->writers_done++;
    return NULL;
}

static void *read_profiles(void *argument)
{
    struct trial *trial = argument;
    struct mr_message messages[BURST];
    double heard_ns = now_ns();
    for (size_t frames = 0; trial->writers_done < trial->writers || frames < trial->frames_sent;) {
        int count = mr_reader_borrow(trial->rig.reader, messages, BURST, 1);
        if (count == MR_EAGAIN && now_ns() - heard_ns < WAIT_MS * 1e6)
            continue;
        for (int i = 0; i < must(count); i++, frames++) {
            if (messages[i].size != RINGS * sizeof(float))
                die("a profile has %zu bytes", messages[i].size);
            check_outcome(&trial->exposures->each[messages[i].sequence % FRAME_COUNT],
                          messages[i].word, messages[i].data);
        }
        mr_reader_release(trial->rig.reader);
        heard_ns = now_ns();
    }
    return NULL;
}

static double run_ns(void)
{
    return 1e9 * seconds_or(0.25);
}

/* The time includes that for the last frames to come out. */
static double frames_per_s(struct trial *trial)
{
    double start_ns = now_ns();
    trial->until_ns = start_ns + run_ns();
    trial->frames_sent = trial->writers_done = 0;
    crowd_run(read_profiles, trial, send_frames, trial->feeds, sizeof *trial->feeds,
              trial->writers);
    return (double)trial->frames_sent * 1e9 / (now_ns() - start_ns);
}

static void trial_create(struct trial *trial, const char *profile, uint32_t blocks)
{
    struct mr_options options = bench_options;
    char hits[64];
    options.blocks = blocks;
    snprintf(hits, sizeof hits, "hits,threshold=%d,least=%d", THRESHOLD, LEAST);
    must(mr_pipeline_create(&trial->rig.pipeline, &options));
    must(mr_stage_add(trial->rig.pipeline, "decompress"));
    must(mr_stage_add(trial->rig.pipeline, hits));
    must(mr_stage_add(trial->rig.pipeline, profile));
    must(mr_reader_open(trial->rig.pipeline, MR_READ_OUTPUTS, &trial->rig.reader));
    for (size_t i = 0; i < trial->writers; i++)
        trial->feeds[i].trial = trial;
}

/* The first run is not timed, since the pool grows in it. */
static double trial_measure(struct trial *trial)
{
    double rates[MOST_RUNS];
    size_t runs = (size_t)runs_or(RUNS);
    must(mr_pipeline_start(trial->rig.pipeline));
    frames_per_s(trial);
    for (size_t run = 0; run < runs; run++)
        rates[run] = frames_per_s(trial);
    rig_end(trial->rig);
    return percentile(rates, runs, 50);
}

static double from_memory(const struct exposures *exposures, const char *profile, uint32_t blocks,
                          size_t writers)
{
    struct trial trial = {.exposures = exposures, .writers = writers};
    trial_create(&trial, profile, blocks);
    for (size_t i = 0; i < writers; i++)
        must(mr_writer_open(trial.rig.pipeline, &trial.feeds[i].writer));
    double rate = trial_measure(&trial);
    RECORD_POINT("detector_trials", {"blocks", blocks}, {"writers", (double)writers},
                 {"frames_per_s", rate});
    return rate;
}

static struct mr_part encode(const struct exposure *exposure)
{
    size_t size = sizeof CBOR_HEAD - 1 + 4 + exposure->size;
    uint8_t *bytes = allocate_apart(size), *at = mempcpy(bytes, CBOR_HEAD, sizeof CBOR_HEAD - 1);
    at = mempcpy(at, &(uint32_t){htobe32((uint32_t)exposure->size)}, 4);
    memcpy(at, exposure->bytes, exposure->size);
    return (struct mr_part){bytes, size};
}

/* Over one loopback connection, as a detector has one. */
static double from_socket(const struct exposures *exposures, const char *profile, uint32_t blocks)
{
    struct trial trial = {.exposures = exposures, .writers = 1};
    struct feed *feed = trial.feeds;
    char spec[96] = "dectris:", *endpoint = spec + strlen(spec);
    void *context = zmq_ctx_new();
    feed->socket = zmq_socket(context, ZMQ_PUSH);
    check_zmq(zmq_setsockopt(feed->socket, ZMQ_SNDHWM, &(int){QUEUED_FRAMES}, sizeof(int)));
    check_zmq(zmq_bind(feed->socket, "tcp://127.0.0.1:*"));
    check_zmq(zmq_getsockopt(feed->socket, ZMQ_LAST_ENDPOINT, endpoint, &(size_t){64}));
    for (size_t i = 0; i < FRAME_COUNT; i++)
        feed->encoded[i] = encode(&exposures->each[i]);
    trial_create(&trial, profile, blocks);
    must(mr_source_open(trial.rig.pipeline, spec));
    double rate = trial_measure(&trial);
    zmq_close(feed->socket);
    zmq_ctx_term(context);
    for (size_t i = 0; i < FRAME_COUNT; i++)
        free((void *)feed->encoded[i].data);
    return rate;
}

static FILE *save_bins(const uint16_t *bins)
{
    FILE *file = tmpfile();
    if (!file)
        die("cannot make a temporary file");
    char header[80];
    snprintf(header, sizeof header, "{'descr':'<i2','fortran_order':False,'shape':(%d,%d)}", SIDE,
             SIDE);
    fprintf(file, "\x93NUMPY\1%c%c%c%s", 0, (int)strlen(header), 0, header);
    for (size_t i = 0; i < PIXELS; i++)
        fwrite(&(uint16_t){bins[i] == MASKED ? 0xffff : bins[i]}, 2, 1, file);
    if (fflush(file) != 0)
        die("cannot write the bins to a temporary file");
    return file;
}

static double on_cores(const struct exposures *exposures, size_t threads)
{
    double rates[MOST_RUNS];
    size_t runs = (size_t)runs_or(RUNS);
    for (size_t run = 0; run < runs; run++)
        rates[run] = peer_frames_per_s(exposures, threads, run_ns());
    return percentile(rates, runs, 50);
}

/* It finds the writers that pay with the most blocks, and then tries fewer blocks. */
void measure_frames(void)
{
    static struct exposures exposures;
    exposures_make(&exposures);
    FILE *file = save_bins(exposures.bins);
    char profile[64];
    snprintf(profile, sizeof profile, "profile:/proc/self/fd/%d", fileno(file));
    size_t cores = (size_t)sysconf(_SC_NPROCESSORS_ONLN), best_writers = 1;
    bool tries_blocks = has_gpu() && !bench_options.blocks;
    uint32_t best_blocks = tries_blocks ? 40 : crowd_options().blocks;
    double best = 0;
    for (size_t writers = 1; writers <= MOST_WRITERS && writers <= cores; writers *= 2) {
        double rate = from_memory(&exposures, profile, best_blocks, writers);
        best_writers = rate > best ? writers : best_writers;
        best = rate > best ? rate : best;
    }
    for (uint32_t blocks = 32; tries_blocks && blocks >= 8; blocks /= 2) {
        double rate = from_memory(&exposures, profile, blocks, best_writers);
        best_blocks = rate > best ? blocks : best_blocks;
        best = rate > best ? rate : best;
    }
    record("detector_compression", (double)FRAME_BYTES / (double)exposures.each[0].size);
    if (best_blocks != MR_ALL)
        record("detector_stage_blocks", best_blocks);
    record("detector_writers", (double)best_writers);
    headline("detector_frames_per_s", best);
    record("detector_one_core_frames_per_s", on_cores(&exposures, 1));
    double all_cores = record("detector_all_cores_frames_per_s", on_cores(&exposures, cores));
    headline("detector_over_all_cores", best / all_cores);
    record("detector_socket_frames_per_s", from_socket(&exposures, profile, best_blocks));
    fclose(file);
    exposures_free(&exposures);
}
