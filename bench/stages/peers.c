/* match, bpf and flows from host memory to host memory, beside their peers on the CPU. Each writer
 * is a thread with a source of its own, and one reader takes all the results. */
#include "peers.h"

#include <millrace/format.h>

#include "crowd.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define BURST 256
#define RUN_NS 60e6

/* ---- The peer ---- */

struct worker {
    const struct peer *peer;
    void *state;
    double rate; /* of its latest run */
    bool kept[LAP];
};

void *peers_allocate(size_t bytes)
{
    void *data = calloc(1, bytes);
    if (!data)
        die("no memory for the peers");
    return data;
}

static struct worker *worker_make(const struct peer *peer)
{
    struct worker *worker = peers_allocate(sizeof *worker);
    worker->peer = peer;
    worker->state = peer->state_make ? peer->state_make(peer) : NULL;
    peer->lap(peer, worker->state, worker->kept);
    return worker;
}

static void worker_free(struct worker *worker)
{
    if (worker->peer->state_free)
        worker->peer->state_free(worker->state);
    free(worker);
}

/* A thread's own time counts, so that one that ends early is not charged for the others. */
static void *work_laps(void *argument)
{
    struct worker *worker = argument;
    double start_ns = now_ns(), laps = 0;
    do {
        worker->peer->lap(worker->peer, worker->state, worker->kept);
        laps++;
    } while (now_ns() < start_ns + RUN_NS);
    worker->rate = laps * LAP / (now_ns() - start_ns);
    return NULL;
}

double peer_rate(const struct peer *peer, size_t threads)
{
    struct worker *workers[CPU_SETSIZE];
    pthread_t ids[CPU_SETSIZE];
    double rates[RUNS] = {0};
    for (size_t i = 0; i < threads; i++)
        workers[i] = worker_make(peer);
    for (int run = 0; run < RUNS; run++) {
        for (size_t i = 0; i < threads; i++)
            ids[i] = start_on(threads == 1 ? WRITER_CPU : (int)i, work_laps, workers[i]);
        for (size_t i = 0; i < threads; i++) {
            pthread_join(ids[i], NULL);
            rates[run] += workers[i]->rate;
        }
    }
    for (size_t i = 0; i < threads; i++)
        worker_free(workers[i]);
    return percentile(rates, RUNS, 50);
}

/* ---- The pipeline ---- */

/* What the peer made of one lap. */
struct expected {
    const struct contest *contest;
    const void *state;
    uint32_t kept_count, kept[LAP];
};

struct feed {
    struct trial *trial;
    mr_writer *writer;
    uint64_t laps;
};

struct trial {
    const struct contest *contest;
    const struct expected *expected;
    mr_pipeline *pipeline;
    mr_reader *reader;
    size_t writers;
    struct feed feeds[MOST_WRITERS];
    double until_ns;
    atomic_size_t laps, writers_done;
    _Alignas(64) uint64_t outputs[MOST_WRITERS]; /* the reader's count for each source */
};

void corpus_write(const struct corpus *corpus, mr_writer *writer)
{
    struct mr_message burst[BURST] = {0};
    for (uint32_t index = 0; index < LAP;) {
        for (size_t i = 0; i < BURST; i++, index++) {
            burst[i].data = corpus->bytes + corpus->starts[index];
            burst[i].size = corpus_size(corpus, index);
            burst[i].tag = corpus->tags[index];
            burst[i].time_ns = corpus_time_ns(index);
        }
        if (must(mr_writer_write(writer, burst, BURST, WAIT_MS)) != BURST)
            die("a burst timed out");
    }
}

static void *write_laps(void *argument)
{
    struct feed *feed = argument;
    struct trial *trial = feed->trial;
    do {
        corpus_write(trial->contest->peer->corpus, feed->writer);
        feed->laps++;
        trial->laps++;
    } while (now_ns() < trial->until_ns);
    trial->writers_done++;
    return NULL;
}

static void check_output(struct trial *trial, const struct mr_message *message)
{
    const struct expected *expected = trial->expected;
    uint64_t nth = trial->outputs[message->source]++, count = expected->kept_count;
    if (count == 0 || message->sequence != nth / count * LAP + expected->kept[nth % count] ||
        message->size != corpus_size(trial->contest->peer->corpus, message->sequence % LAP))
        die("%s and its peer differ at or before message %" PRIu64, trial->contest->name,
            message->sequence);
}

static uint64_t verdict_count(const struct trial *trial)
{
    struct mr_counters counters = {.struct_size = sizeof counters};
    must(mr_pipeline_counters(trial->pipeline, &counters));
    if (counters.failed || counters.dropped)
        die("%s failed or dropped a message", trial->contest->name);
    return counters.passed + counters.filtered;
}

/* A stage may have no outputs, so the counters tell of its progress and of the end. */
static void *read_laps(void *argument)
{
    struct trial *trial = argument;
    struct mr_message messages[BURST];
    uint64_t verdicts = verdict_count(trial);
    for (double looked_ns = now_ns();; mr_reader_release(trial->reader)) {
        int count = mr_reader_borrow(trial->reader, messages, BURST, 0);
        if (count != MR_EAGAIN) {
            for (int i = 0; i < must(count); i++)
                check_output(trial, &messages[i]);
        } else if (trial->writers_done == trial->writers &&
                   verdict_count(trial) == trial->laps * LAP) {
            return NULL;
        } else if (now_ns() - looked_ns > WAIT_MS * 1e6) {
            if (verdict_count(trial) == verdicts)
                die("%s has stalled", trial->contest->name);
            verdicts = verdict_count(trial);
            looked_ns = now_ns();
        }
    }
}

/* Writers go on for `run_ns`, and the time ends when the last message has its verdict. */
static double messages_per_ns(struct trial *trial, double run_ns)
{
    size_t laps_before = trial->laps;
    double start_ns = now_ns();
    trial->until_ns = start_ns + run_ns;
    trial->writers_done = 0;
    crowd_run(read_laps, trial, write_laps, trial->feeds, sizeof *trial->feeds, trial->writers);
    return (double)(trial->laps - laps_before) * LAP / (now_ns() - start_ns);
}

static void trial_start(struct trial *trial, uint32_t blocks)
{
    struct mr_options options = bench_options;
    options.blocks = blocks;
    must(mr_pipeline_create(&trial->pipeline, &options));
    must(mr_stage_add(trial->pipeline, trial->contest->spec));
    for (size_t i = 0; i < trial->writers; i++) {
        trial->feeds[i].trial = trial;
        must(mr_writer_open(trial->pipeline, &trial->feeds[i].writer));
        must(
            mr_writer_set_format(trial->feeds[i].writer, &(struct mr_format){.has_packets = true}));
    }
    must(mr_reader_open(trial->pipeline, MR_READ_OUTPUTS, &trial->reader));
    must(mr_pipeline_start(trial->pipeline));
}

static void trial_end(struct trial *trial)
{
    for (size_t i = 0; i < trial->writers; i++) {
        if (trial->outputs[i] != trial->feeds[i].laps * trial->expected->kept_count)
            die("%s kept fewer messages than its peer", trial->contest->name);
        mr_writer_close(trial->feeds[i].writer);
    }
    if (trial->contest->check_report)
        trial->contest->check_report(trial->reader, trial->expected->state, trial->laps);
    must(mr_pipeline_wait(trial->pipeline, WAIT_MS));
    mr_pipeline_destroy(trial->pipeline);
}

static double pipeline_rate(const void *subject, struct crowd crowd)
{
    const struct expected *expected = subject;
    struct trial trial = {
        .contest = expected->contest, .expected = expected, .writers = crowd.writers};
    double rates[RUNS];
    trial_start(&trial, crowd.blocks);
    messages_per_ns(&trial, 0);
    for (int run = 0; run < RUNS; run++)
        rates[run] = messages_per_ns(&trial, RUN_NS);
    trial_end(&trial);
    return percentile(rates, RUNS, 50);
}

/* ---- The two side by side ---- */

static size_t usable_cores(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (size_t)CPU_COUNT(&cpus) : 1;
}

static void record_for(const struct contest *contest, const char *figure, double value)
{
    char name[64];
    snprintf(name, sizeof name, "%s_%s", contest->name, figure);
    record(name, value);
}

static double best_pipeline_rate(const struct contest *contest, const struct expected *expected)
{
    struct crowd_rates rates = crowd_find_best(contest->name, pipeline_rate, expected);
    record_for(contest, "one_writer_mmsg_per_s", 1e3 * rates.one_writer);
    record_for(contest, "millrace_mmsg_per_s", 1e3 * rates.best);
    record_for(contest, "writers", (double)rates.of_best.writers);
    return rates.best;
}

struct contest_rates contest_run(const struct contest *contest)
{
    struct worker *model = worker_make(contest->peer);
    struct expected *expected = peers_allocate(sizeof *expected);
    expected->contest = contest;
    expected->state = model->state;
    for (uint32_t i = 0; i < LAP; i++)
        if (model->kept[i])
            expected->kept[expected->kept_count++] = i;
    if (!contest->check_report)
        record_for(contest, "kept_percent", 100.0 * expected->kept_count / LAP);
    struct contest_rates rates = {.one_core = peer_rate(contest->peer, 1)};
    record_for(contest, "one_core_mmsg_per_s", 1e3 * rates.one_core);
    rates.all_cores = peer_rate(contest->peer, usable_cores());
    record_for(contest, "all_cores_mmsg_per_s", 1e3 * rates.all_cores);
    rates.millrace = best_pipeline_rate(contest, expected);
    free(expected);
    worker_free(model);
    return rates;
}

void measure_peers(void)
{
#ifdef HAS_HYPERSCAN
    contest_match();
#else
    puts("  match is left out: this build has no Hyperscan");
#endif
    contest_packets();
}
