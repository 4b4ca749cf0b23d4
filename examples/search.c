/* Improves a radar code until its energy is at most GOAL: search stages/search.c [GOAL]
 *
 * Each round sends ever longer searches around the best code so far. The first to find a better
 * one makes the others stale, so they are cancelled, and the next round starts from its result. */
#include <millrace/millrace.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_TRIES (UINT64_C(1) << 40)

struct job {
    uint64_t start, tries;
};

struct result {
    uint64_t code, energy;
};

static int check(int rc)
{
    if (rc < 0) {
        fprintf(stderr, "search: %s\n", mr_last_error());
        exit(1);
    }
    return rc;
}

/* Returns the first result that beats `best`, or `best` if even the longest search found none. */
static struct result improve(mr_writer *writer, mr_reader *reader, struct result best,
                             uint64_t round)
{
    int pending = 0;
    for (uint64_t tries = 256; tries <= MOST_TRIES; tries *= 16, pending++) {
        struct job job = {best.code, tries};
        struct mr_message message = {.data = &job, .size = sizeof job, .tag = round};
        check(mr_writer_write(writer, &message, 1, MR_FOREVER));
    }
    while (pending > 0) {
        struct mr_message message;
        check(mr_reader_borrow(reader, &message, 1, MR_FOREVER));
        struct result found = *(const struct result *)message.data;
        mr_reader_release(reader);
        if (message.tag != round) /* it had finished before its round was cancelled */
            continue;
        if (found.energy < best.energy)
            return found;
        pending--;
    }
    return best;
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: search STAGE_FILE [GOAL]\n");
        return 2;
    }
    uint64_t goal = argc > 2 ? strtoull(argv[2], NULL, 10) : 600;
    char stage[4096];
    snprintf(stage, sizeof stage, "custom:%s", argv[1]);

    struct mr_options options = {.struct_size = sizeof options, .blocks = MR_ALL};
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
    check(mr_pipeline_create(&pipeline, &options));
    check(mr_writer_open(pipeline, &writer));
    check(mr_stage_add(pipeline, stage));
    check(mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader));
    check(mr_pipeline_start(pipeline));

    struct result best = {0, UINT64_MAX};
    for (uint64_t round = 0; best.energy > goal; round++) {
        struct result found = improve(writer, reader, best, round);
        if (found.energy == best.energy)
            break;
        mr_pipeline_cancel(pipeline);
        best = found;
        printf("code %016" PRIx64 " has energy %" PRIu64 "\n", best.code, best.energy);
    }

    /* The stream ends once the cancelled searches have let go. */
    mr_writer_close(writer);
    struct mr_message stale;
    while (mr_reader_borrow(reader, &stale, 1, MR_FOREVER) > 0)
        mr_reader_release(reader);
    check(mr_pipeline_wait(pipeline, MR_FOREVER));

    struct mr_counters counters = {.struct_size = sizeof counters};
    check(mr_pipeline_counters(pipeline, &counters));
    printf("%" PRIu64 " searches finished, %" PRIu64 " cancelled\n", counters.passed,
           counters.dropped);
    mr_pipeline_destroy(pipeline);
    return best.energy <= goal ? 0 : 1;
}
