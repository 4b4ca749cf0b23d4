#include "crowd.h"

#include <stdio.h>
#include <unistd.h>

#define USUAL_BLOCKS 16
#define MOST_BLOCKS 64

struct mr_options crowd_options(void)
{
    struct mr_options options = bench_options;
    if (!options.blocks)
        options.blocks = has_gpu() ? USUAL_BLOCKS : 1;
    return options;
}

static void note_trial(const char *name, struct crowd crowd, double rate, struct crowd_rates *rates)
{
    char curve[64];
    snprintf(curve, sizeof curve, "%s_trials", name);
    RECORD_POINT(curve, {"blocks", crowd.blocks}, {"writers", (double)crowd.writers},
                 {"millions_per_s", 1e3 * rate});
    if (rate > rates->best) {
        rates->best = rate;
        rates->of_best = crowd;
    }
}

struct crowd_rates crowd_find_best(const char *name, double (*rate)(const void *, struct crowd),
                                   const void *subject)
{
    size_t cores = (size_t)sysconf(_SC_NPROCESSORS_ONLN);
    bool tries_blocks = has_gpu() && !bench_options.blocks;
    struct crowd crowd = {1, tries_blocks ? MOST_BLOCKS : crowd_options().blocks};
    struct crowd_rates rates = {.one_writer = rate(subject, crowd)};
    note_trial(name, crowd, rates.one_writer, &rates);
    while ((crowd.writers *= 2) <= MOST_WRITERS && crowd.writers <= cores)
        note_trial(name, crowd, rate(subject, crowd), &rates);
    crowd.writers = rates.of_best.writers;
    while (tries_blocks && (crowd.blocks /= 2) >= USUAL_BLOCKS)
        note_trial(name, crowd, rate(subject, crowd), &rates);
    char figure[64];
    snprintf(figure, sizeof figure, "%s_stage_blocks", name);
    if (rates.of_best.blocks != MR_ALL)
        record(figure, rates.of_best.blocks);
    return rates;
}

void crowd_run(void *(*read)(void *), void *trial, void *(*write)(void *), void *feeds,
               size_t feed_bytes, size_t count)
{
    pthread_t writers[MOST_WRITERS], reader = start_on(READER_CPU, read, trial);
    for (size_t i = 0; i < count; i++)
        writers[i] = start_on(WRITER_CPU + (int)i, write, (char *)feeds + i * feed_bytes);
    for (size_t i = 0; i < count; i++)
        pthread_join(writers[i], NULL);
    pthread_join(reader, NULL);
}
