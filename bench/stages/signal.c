/* The signal stages from host memory to host memory, beside the CPU's libraries. Each writer is a
 * thread with a source of its own, and one reader takes all the results. */
#include "common/bench.h"
#include "crowd.h"
#include "signal_peers.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MESSAGE_BYTES (1U << 20)
#define SMALL_MESSAGE_BYTES (64U << 10)
#define RING_BYTES (16U << 20) /* whole periods, so every lap leaves the same samples in place */
#define BANK_MESSAGE_BYTES (256U << 10) /* of ci8, which gives 1 MiB */
#define LONG_AVERAGE 1024
#define BURST 64
#define SPOT_VALUES 16

struct subject {
    const char *name, *spec;
    const void *samples;
    size_t sample_bytes, message_bytes;
    size_t repeats;        /* of the PERIOD samples, in one period of output */
    const float *expected; /* one period of output */
    size_t period_values;
    size_t settling_values; /* at the start of a stream, where the peer had history */
};

struct feed {
    struct trial *trial;
    mr_writer *writer;
    size_t values_read; /* the reader's */
};

struct trial {
    const struct subject *subject;
    size_t writers, message_bytes;
    struct rig rig;
    struct feed feeds[MOST_WRITERS];
    float peak;
    bool copies, checks_whole; /* else only each output's ends */
    double until_ns;
    atomic_size_t periods_written, writers_done;
};

static size_t period_bytes(const struct subject *subject)
{
    return PERIOD * subject->repeats * subject->sample_bytes;
}

static void write_period(const struct feed *feed)
{
    const struct trial *trial = feed->trial;
    const char *samples = trial->subject->samples;
    for (size_t sent = 0; sent < period_bytes(trial->subject); sent += trial->message_bytes) {
        size_t at = sent % (PERIOD * trial->subject->sample_bytes);
        if (trial->copies) {
            must(mr_writer_send(feed->writer, samples + at, trial->message_bytes, WAIT_MS));
            continue;
        }
        void *data;
        must(mr_writer_reserve(feed->writer, trial->message_bytes, 0, &data, WAIT_MS));
        if (trial->checks_whole) /* the lap that prefills */
            memcpy(data, samples + at, trial->message_bytes);
        must(mr_writer_commit(feed->writer));
    }
}

static void *write_periods(void *argument)
{
    const struct feed *feed = argument;
    struct trial *trial = feed->trial;
    size_t periods = 0;
    for (; periods * period_bytes(trial->subject) < RING_BYTES || now_ns() < trial->until_ns;
         periods++)
        write_period(feed);
    trial->periods_written += periods;
    trial->writers_done++;
    return NULL;
}

/* Returns the number of values. */
static size_t check_output(struct trial *trial, const struct mr_message *message)
{
    const struct subject *subject = trial->subject;
    struct feed *feed = &trial->feeds[message->source];
    size_t count = message->size / sizeof(float), at = feed->values_read % subject->period_values;
    size_t settled = subject->settling_values, last = count - SPOT_VALUES;
    size_t from = feed->values_read < settled ? settled - feed->values_read : 0;
    if (count < SPOT_VALUES || at + count > subject->period_values)
        die("an output of %s has %zu bytes", subject->name, message->size);
    feed->values_read += count;
    if (from > last)
        return count;
    const float *got = message->data, *expected = subject->expected + at;
    check_values(got + from, expected + from, trial->checks_whole ? count - from : SPOT_VALUES,
                 trial->peak);
    check_values(got + last, expected + last, SPOT_VALUES, trial->peak);
    return count;
}

static void *read_periods(void *argument)
{
    struct trial *trial = argument;
    struct mr_message messages[BURST];
    double heard_ns = now_ns();
    for (size_t values = 0; trial->writers_done < trial->writers ||
                            values < trial->periods_written * trial->subject->period_values;) {
        int count = mr_reader_borrow(trial->rig.reader, messages, BURST, 1);
        if (count == MR_EAGAIN && now_ns() - heard_ns < WAIT_MS * 1e6)
            continue;
        for (int i = 0; i < must(count); i++)
            values += check_output(trial, &messages[i]);
        mr_reader_release(trial->rig.reader);
        heard_ns = now_ns();
    }
    return NULL;
}

/* Writers go on for `run_ns`, and for a lap of the ring at least. */
static double samples_per_ns(struct trial *trial, double run_ns)
{
    double start_ns = now_ns();
    trial->until_ns = start_ns + run_ns;
    trial->periods_written = trial->writers_done = 0;
    crowd_run(read_periods, trial, write_periods, trial->feeds, sizeof *trial->feeds,
              trial->writers);
    return (double)(trial->periods_written * trial->subject->repeats) * PERIOD /
           (now_ns() - start_ns);
}

static void trial_start(struct trial *trial, uint32_t blocks)
{
    struct mr_options options = bench_options;
    options.blocks = blocks;
    options.ring_bytes = RING_BYTES;
    must(mr_pipeline_create(&trial->rig.pipeline, &options));
    must(mr_stage_add(trial->rig.pipeline, trial->subject->spec));
    for (size_t i = 0; i < trial->writers; i++) {
        trial->feeds[i].trial = trial;
        must(mr_writer_open(trial->rig.pipeline, &trial->feeds[i].writer));
    }
    must(mr_reader_open(trial->rig.pipeline, MR_READ_OUTPUTS, &trial->rig.reader));
    must(mr_pipeline_start(trial->rig.pipeline));
    trial->peak = peak_of(trial->subject->expected, trial->subject->period_values);
}

/* A lap before the timed runs fills every slot, and has every value of its output checked. */
static double median_rate(const struct subject *subject, struct crowd crowd, size_t message_bytes,
                          bool copies)
{
    struct trial trial = {
        .subject = subject, .writers = crowd.writers, .message_bytes = message_bytes};
    double rates[RUNS];
    trial_start(&trial, crowd.blocks);
    trial.copies = copies;
    trial.checks_whole = true;
    samples_per_ns(&trial, 0);
    trial.checks_whole = false;
    for (int run = 0; run < RUNS; run++)
        rates[run] = samples_per_ns(&trial, RUN_NS);
    rig_end(trial.rig);
    return percentile(rates, RUNS, 50);
}

static double copying_rate(const void *subject, struct crowd crowd)
{
    return median_rate(subject, crowd, ((const struct subject *)subject)->message_bytes, true);
}

static double prefilled_rate(const struct subject *subject, size_t message_bytes)
{
    return median_rate(subject, (struct crowd){1, crowd_options().blocks}, message_bytes, false);
}

static void record_for(const struct subject *subject, const char *figure, double value)
{
    char name[64];
    snprintf(name, sizeof name, "%s_%s", subject->name, figure);
    record(name, value);
}

/* Returns the best rate of writers that copy every byte. */
static double measure_pipeline(const struct subject *subject)
{
    struct crowd_rates rates = crowd_find_best(subject->name, copying_rate, subject);
    record_for(subject, "one_writer_msample_per_s", 1e3 * rates.one_writer);
    record_for(subject, "copying_msample_per_s", 1e3 * rates.best);
    record_for(subject, "copying_writers", (double)rates.of_best.writers);
    record_for(subject, "prefilled_msample_per_s",
               1e3 * prefilled_rate(subject, subject->message_bytes));
    record_for(subject, "prefilled_64k_msample_per_s",
               1e3 * prefilled_rate(subject, SMALL_MESSAGE_BYTES));
    return rates.best;
}

static FILE *save_taps(const float *taps, size_t count)
{
    FILE *file = tmpfile();
    for (size_t i = 0; file && i < count; i++)
        fprintf(file, "%.9g\n", taps[i]);
    if (!file || fflush(file) != 0)
        die("cannot write the taps to a temporary file");
    return file;
}

/* Of the usual kind, which the caller goes on to fill in. */
static struct subject subject_make(const char *name, const char *spec, const struct workload *work,
                                   const float *expected)
{
    return (struct subject){.name = name,
                            .spec = spec,
                            .samples = work->samples,
                            .sample_bytes = sizeof *work->samples,
                            .message_bytes = MESSAGE_BYTES,
                            .repeats = 1,
                            .expected = expected,
                            .period_values = 2 * PERIOD};
}

static void measure_fir(const struct workload *work, float *expected)
{
    char spec[64];
    FILE *file = save_taps(work->taps, TAP_COUNT);
    snprintf(spec, sizeof spec, "fir:/proc/self/fd/%d", fileno(file));
    struct subject subject = subject_make("fir", spec, work, expected);
    subject.settling_values = 2 * TAP_COUNT;
    struct peer_rates peer = peer_fir(work, expected);
    double rate = measure_pipeline(&subject);
    record("fir_over_all_cores", rate / peer.all_cores);
    headline("fir_over_cpu_core", rate / peer.one_core);
    fclose(file);
}

static void measure_spectrum(const struct workload *work, float *expected)
{
    char spec[64];
    snprintf(spec, sizeof spec, "spectrum:%d,average=%d", BIN_COUNT, AVERAGE);
    struct subject subject = subject_make("spectrum", spec, work, expected);
    subject.period_values = PERIOD / AVERAGE;
    struct peer_rates peer = peer_spectrum(work, expected);
    double rate = measure_pipeline(&subject);
    record("spectrum_over_all_cores", rate / peer.all_cores);
    headline("spectrum_over_fftw_core", rate / peer.one_core);
}

/* `spectra` are FFTW's, of one PERIOD, and a long average is their mean. It is about one stream, so
 * there is one writer, whose copying must not hide the stage's speed. */
static void measure_long_average(const struct workload *work, const float *spectra)
{
    char spec[64];
    float mean[BIN_COUNT] = {0};
    for (size_t i = 0; i < PERIOD / AVERAGE; i++)
        mean[i % BIN_COUNT] += spectra[i] * AVERAGE * BIN_COUNT / PERIOD;
    snprintf(spec, sizeof spec, "spectrum:%d,average=%d", BIN_COUNT, LONG_AVERAGE);
    struct subject subject = subject_make("long_average", spec, work, mean);
    subject.repeats = LONG_AVERAGE * BIN_COUNT / PERIOD;
    subject.period_values = BIN_COUNT;
    double large = prefilled_rate(&subject, MESSAGE_BYTES);
    double small = prefilled_rate(&subject, SMALL_MESSAGE_BYTES);
    record_for(&subject, "prefilled_msample_per_s", 1e3 * large);
    record_for(&subject, "prefilled_64k_msample_per_s", 1e3 * small);
    headline("spectrum_small_over_large", small / large);
}

static void measure_channelise(const struct workload *work, float *expected)
{
    char spec[64];
    FILE *file = save_taps(work->bank_taps, COUNT_OF(work->bank_taps));
    snprintf(spec, sizeof spec, "channelise:%d,format=ci8,taps=/proc/self/fd/%d", CHANNELS,
             fileno(file));
    struct subject subject = subject_make("channelise", spec, work, expected);
    subject.samples = work->bytes;
    subject.sample_bytes = 2;
    subject.message_bytes = BANK_MESSAGE_BYTES;
    subject.settling_values = 2 * CHANNELS * (CHANNEL_TAPS - 1);
    struct peer_rates peer = peer_channelise(work, expected);
    headline("channelise_over_all_cores", measure_pipeline(&subject) / peer.all_cores);
    fclose(file);
}

void measure_signal(void)
{
    static float expected[2 * PERIOD];
    struct workload work;
    workload_make(&work);
    if (crowd_options().blocks != MR_ALL)
        record("prefilled_stage_blocks", crowd_options().blocks);
    measure_fir(&work, expected);
    measure_spectrum(&work, expected);
    measure_long_average(&work, expected);
    measure_channelise(&work, expected);
    workload_free(&work);
}
