/* Times round trips for python_stage.py, which compiles this. It is in C because Python's own time
 * would hide a difference between two stages. */
#include <millrace/millrace.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define WAIT_MS 60000

static int must(int rc)
{
    if (rc >= 0)
        return rc;
    fprintf(stderr, "python_stage: %s\n", mr_last_error());
    exit(1);
}

static double now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void check(const struct mr_message *answer, const float *sent, size_t count)
{
    const float *got = answer->data;
    size_t right = 0;
    while (answer->size == count * sizeof *got && right < count &&
           got[right] == 2 * sent[right] + 1)
        right++;
    if (right == count)
        return;
    fprintf(stderr, "python_stage: element %zu of an answer is wrong\n", right);
    exit(1);
}

/* Sends `count` floats at a time through a stage that makes 2x + 1 of each. */
void time_round_trips(const char *backend, const char *spec, float *message, size_t count,
                      double *times_us, size_t trips)
{
    struct mr_options options = {.struct_size = sizeof options};
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
    must(mr_options_set(&options, "backend", backend));
    must(mr_pipeline_create(&pipeline, &options));
    must(mr_stage_add(pipeline, spec));
    must(mr_writer_open(pipeline, &writer));
    must(mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader));
    must(mr_pipeline_start(pipeline));
    for (size_t trip = 0; trip < trips; trip++) {
        for (size_t i = 0; i < count; i++)
            message[i] = (float)((trip + i) % 1000);
        struct mr_message answer;
        double began_us = now_us();
        must(mr_writer_send(writer, message, count * sizeof *message, WAIT_MS));
        must(mr_reader_borrow(reader, &answer, 1, WAIT_MS));
        times_us[trip] = now_us() - began_us;
        check(&answer, message, count);
        mr_reader_release(reader);
    }
    mr_pipeline_destroy(pipeline);
}
