/* Millrace's side of models.py. It is in C so that Python has no part in its times. */
#include "common/bench.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BURST 256
#define BURST_BYTES (1U << 20)

struct mr_options bench_options = {.struct_size = sizeof bench_options};

/* Rows, and ONNX Runtime's answers to them. As in models.py. */
struct workload {
    const float *rows, *answers;
    size_t count, inputs, outputs;
    double tolerance;
};

static struct {
    struct rig rig;
    struct workload load;
    uint64_t sequence; /* of the next answer */
} scoring;

MR_API void scoring_open(const char *backend, const char *stage, bool has_all_blocks,
                         const struct workload *load)
{
    struct rig *rig = &scoring.rig;
    scoring.load = *load;
    scoring.sequence = 0;
    bench_options.blocks = has_all_blocks ? MR_ALL : 0;
    must(mr_options_set(&bench_options, "backend", backend));
    must(mr_pipeline_create(&rig->pipeline, &bench_options));
    must(mr_stage_add(rig->pipeline, stage));
    must(mr_writer_open(rig->pipeline, &rig->writer));
    must(mr_reader_open(rig->pipeline, MR_READ_OUTPUTS, &rig->reader));
    must(mr_pipeline_start(rig->pipeline));
}

MR_API void scoring_close(void)
{
    mr_pipeline_stop(scoring.rig.pipeline, MR_DRAIN);
    must(mr_pipeline_wait(scoring.rig.pipeline, WAIT_MS));
    mr_pipeline_destroy(scoring.rig.pipeline);
}

static void check(const struct mr_message *answer, size_t first_row, size_t rows)
{
    const struct workload *load = &scoring.load;
    const float *got = answer->data, *expected = load->answers + first_row * load->outputs;
    if (answer->sequence != scoring.sequence++)
        die("row %zu has no answer", first_row);
    if (answer->size != rows * load->outputs * sizeof *got)
        die("the answer to row %zu has %zu bytes", first_row, answer->size);
    for (size_t i = 0; i < rows * load->outputs; i++)
        if (!(fabsf(got[i] - expected[i]) <= load->tolerance))
            die("row %zu gave %g, and ONNX Runtime gives %g", first_row + i / load->outputs, got[i],
                expected[i]);
}

/* ---- One row at a time ---- */

struct trial {
    double seconds, *times_us;
    size_t rounds;
};

static void *time_rows(void *argument)
{
    struct trial *trial = argument;
    const struct workload *load = &scoring.load;
    const double deadline_ns = now_ns() + trial->seconds * 1e9;
    const size_t size = load->inputs * sizeof *load->rows;
    float *row = allocate_apart(size);
    uint32_t random = 1;
    do {
        /* The peers' row is in the cache too. */
        memcpy(row, load->rows + trial->rounds * load->inputs, size);
        /* Up to 2.5 us at random, so that sends do not lock onto the phase of the GPU's polls. */
        random = random * 1664525U + 1013904223U;
        for (double until_ns = now_ns() + (random >> 24) * 10.0; now_ns() < until_ns;)
            continue;
        struct mr_message answer;
        double start_ns = now_ns();
        must(mr_writer_send(scoring.rig.writer, row, size, WAIT_MS));
        must(mr_reader_borrow(scoring.rig.reader, &answer, 1, WAIT_MS));
        trial->times_us[trial->rounds] = (now_ns() - start_ns) / 1e3;
        check(&answer, trial->rounds, 1);
        mr_reader_release(scoring.rig.reader);
    } while (++trial->rounds < load->count && now_ns() < deadline_ns);
    free(row);
    return NULL;
}

/* Sends the rows in turn, until they or the seconds run out. Returns how many it has timed. */
MR_API size_t scoring_round_trips(double seconds, double *times_us)
{
    struct trial trial = {.seconds = seconds};
    trial.times_us = times_us;
    pthread_join(start_on(READER_CPU, time_rows, &trial), NULL);
    return trial.rounds;
}

/* ---- As many as it can take ---- */

struct flood {
    size_t messages, rows; /* in each message; they divide the workload's count */
    double start_ns, end_ns;
};

static size_t row_after(const struct flood *flood, size_t row)
{
    return row + flood->rows == scoring.load.count ? 0 : row + flood->rows;
}

static void *write_rows(void *argument)
{
    struct flood *flood = argument;
    const struct workload *load = &scoring.load;
    const size_t size = flood->rows * load->inputs * sizeof *load->rows;
    struct mr_message burst[BURST] = {0};
    flood->start_ns = now_ns();
    for (size_t left = flood->messages, row = 0; left;) {
        size_t count = 0;
        for (; count < left && count < BURST && count * size < BURST_BYTES; count++) {
            burst[count].data = load->rows + row * load->inputs;
            burst[count].size = size;
            row = row_after(flood, row);
        }
        if (must(mr_writer_write(scoring.rig.writer, burst, count, WAIT_MS)) != (int)count)
            die("a burst timed out");
        left -= count;
    }
    return NULL;
}

static void *read_answers(void *argument)
{
    struct flood *flood = argument;
    struct mr_message answers[BURST];
    for (size_t left = flood->messages, row = 0; left;) {
        int count = must(mr_reader_borrow(scoring.rig.reader, answers, BURST, WAIT_MS));
        for (int i = 0; i < count; i++, row = row_after(flood, row))
            check(&answers[i], row, flood->rows);
        mr_reader_release(scoring.rig.reader);
        left -= (size_t)count;
    }
    flood->end_ns = now_ns();
    return NULL;
}

/* Returns the seconds from the first write until the last answer has been checked. */
MR_API double scoring_flood(size_t messages, size_t rows_in_each)
{
    struct flood flood = {.messages = messages, .rows = rows_in_each};
    if (scoring.load.count % rows_in_each)
        die("%zu rows make no whole messages of %zu", scoring.load.count, rows_in_each);
    pthread_t reader = start_on(READER_CPU, read_answers, &flood);
    pthread_join(start_on(WRITER_CPU, write_rows, &flood), NULL);
    pthread_join(reader, NULL);
    return (flood.end_ns - flood.start_ns) / 1e9;
}
