/* Seeded random pipelines, checked against a model of their stages. MILLRACE_TEST_SEED runs one. */
#include "stages/fickle.h"
#include "support.h"

#include <stdio.h>

#define SOURCES 3
#define STAGES 3
#define PARTS (4 + STAGES)
#define OUTPUTS (1 << STAGES)
#define BURST 8

enum stage { SCRAMBLE, SLICED, FICKLE, ORDINAL, PASS, KINDS };
static const char *const stage_names[] = {"scramble", "sliced", "fickle", "ordinal", "pass"};

struct model_message {
    uint32_t part_count;
    struct mr_part parts[PARTS]; /* each from malloc */
};

struct model {
    uint16_t status;
    uint32_t count, checked;
    struct model_message messages[OUTPUTS];
};

struct source {
    uint64_t seed, count;
    size_t max_size;
    mr_writer *writer;
    pthread_t thread;
    int rc;
    uint64_t next, ordinals[STAGES]; /* the reader's */
    bool has_model;
    struct model model;
};

static void add_part(struct model_message *message, const void *data, size_t size)
{
    void *copy = malloc(size + 1);
    if (data)
        memcpy(copy, data, size);
    message->parts[message->part_count++] = (struct mr_part){copy, size};
}

static void free_message(struct model_message *message)
{
    while (message->part_count)
        free((void *)message->parts[--message->part_count].data);
}

/* Returns its tag. */
static uint64_t make_message(const struct source *source, uint64_t number,
                             struct model_message *message)
{
    uint64_t random = source->seed * 1000003 + number;
    uint64_t parts = next_random(&random) % 3 ? 1 : 1 + next_random(&random) % 4;
    for (message->part_count = 0; message->part_count < parts;) {
        uint64_t kind = next_random(&random) % 32;
        size_t limit = kind < 3 ? 0 : kind < 24 ? 200 : kind < 31 ? 2000 : source->max_size;
        add_part(message, NULL, next_random(&random) % (limit + 1));
        struct mr_part part = message->parts[message->part_count - 1];
        fill_random((void *)part.data, part.size, next_random(&random));
    }
    return next_random(&random);
}

static void model_refuse(struct model *model, uint16_t status)
{
    while (model->count)
        free_message(&model->messages[--model->count]);
    model->status = status;
}

static void model_halve(struct model *model)
{
    struct model halves = {.status = MR_PASSED};
    for (uint32_t i = 0; i < model->count; i++) {
        const struct model_message *message = &model->messages[i];
        struct mr_part last = message->parts[message->part_count - 1];
        add_part(&halves.messages[halves.count++], last.data, last.size / 2);
        add_part(&halves.messages[halves.count], "", 0);
        add_part(&halves.messages[halves.count++], (const char *)last.data + last.size / 2,
                 last.size - last.size / 2);
    }
    model_refuse(model, MR_PASSED);
    *model = halves;
}

static void model_apply(struct model *model, enum stage stage, uint64_t tag, uint64_t *ordinal)
{
    uint64_t mood = stage == FICKLE && model->count ? tag % FICKLE_MOODS : FICKLE_KEEP;
    if (mood == FICKLE_HALVE)
        model_halve(model);
    else if (mood == FICKLE_FILTER || mood == FICKLE_ABSORB)
        model_refuse(model, mood == FICKLE_FILTER ? MR_FILTERED : MR_PASSED);
    else if (mood == FICKLE_FAIL || mood == FICKLE_OVERRUN)
        model_refuse(model, MR_FAILED);
    for (uint32_t i = 0; i < model->count; i++) {
        struct model_message *message = &model->messages[i];
        struct mr_part last = message->parts[message->part_count - 1];
        for (size_t at = 0; (stage == SCRAMBLE || stage == SLICED) && at < last.size; at++)
            ((uint8_t *)last.data)[at]++;
        if (stage == ORDINAL) {
            add_part(message, ordinal, sizeof *ordinal);
            ++*ordinal;
        }
    }
}

static void stall_now_and_then(uint64_t *random)
{
    if (next_random(random) % 8 == 0)
        nap_us(next_random(random) % 16 ? 100 : 3000);
}

static void *write_source(void *argument)
{
    struct source *source = argument;
    uint64_t random = source->seed;
    for (uint64_t number = 0; number < source->count && source->rc >= 0;) {
        struct model_message made[BURST];
        struct mr_message burst[BURST];
        uint64_t count = next_random(&random) % 2 ? 1 : 1 + next_random(&random) % BURST;
        count = count < source->count - number ? count : source->count - number;
        for (uint64_t i = 0; i < count; i++, number++) {
            uint64_t tag = make_message(source, number, &made[i]);
            burst[i] = (struct mr_message){.parts = made[i].parts,
                                           .part_count = made[i].part_count,
                                           .tag = tag,
                                           .time_ns = ~tag | 1};
        }
        source->rc = mr_writer_write(source->writer, burst, count, WAIT_MS);
        while (count)
            free_message(&made[--count]);
        stall_now_and_then(&random);
    }
    mr_writer_close(source->writer);
    return NULL;
}

static void check_result(struct source *source, const enum stage *stages,
                         const struct mr_message *result)
{
    struct model *model = &source->model;
    if (!source->has_model) {
        *model = (struct model){.status = MR_PASSED, .count = 1};
        uint64_t tag = make_message(source, source->next, &model->messages[0]);
        assert_true(result->tag == tag && result->time_ns == (~tag | 1));
        for (int i = 0; i < STAGES; i++)
            model_apply(model, stages[i], tag, &source->ordinals[i]);
    }
    assert_int_equal(result->sequence, source->next);
    source->has_model = model->checked < model->count;
    assert_int_equal(result->status, source->has_model ? MR_OUTPUT : model->status);
    if (!source->has_model) {
        model_refuse(model, MR_PASSED);
        source->next++;
        return;
    }
    const struct model_message *wanted = &model->messages[model->checked++];
    assert_int_equal(result->part_count, wanted->part_count);
    for (uint32_t i = 0; i < wanted->part_count; i++) {
        assert_int_equal(result->parts[i].size, wanted->parts[i].size);
        assert_true(!memcmp(result->parts[i].data, wanted->parts[i].data, wanted->parts[i].size));
    }
}

static struct rig random_rig(uint64_t *random, enum stage *stages)
{
    static const uint32_t rings[] = {4096, 4096, 65536, 1 << 20}, leases[] = {100, 500, 0, MR_OFF};
    struct mr_options options = {0};
    options.ring_bytes = rings[next_random(random) % 4];
    options.lease_us = leases[next_random(random) % 4];
    options.idle_us = next_random(random) % 2 ? 0 : 200;
    options.blocks = 1 + (uint32_t)(next_random(random) % (is_cuda() ? 12 : 3));
    options.cpu_width = next_random(random) % 3 ? 1 : 4;
    char specs[128] = "";
    for (uint64_t i = 0, count = 1 + next_random(random) % STAGES; i < STAGES; i++) {
        stages[i] = i < count ? (enum stage)(next_random(random) % KINDS) : PASS;
        if (i < count)
            snprintf(specs + strlen(specs), sizeof specs - strlen(specs), " %s",
                     stage_names[stages[i]]);
    }
    print_message("ring %u, lease %u, idle %u, blocks %u, width %u:%s\n", options.ring_bytes,
                  options.lease_us, options.idle_us, options.blocks, options.cpu_width, specs);
    return rig_make(options, specs, MR_READ_OUTPUTS | MR_READ_VERDICTS);
}

static void run_seed(uint64_t seed)
{
    print_message("seed %llu: ", (unsigned long long)seed);
    uint64_t random = seed, source_count = 1 + next_random(&random) % SOURCES;
    uint64_t count = (is_cuda() && !is_launch_blocking() ? 3000 : 300 / SLOWNESS) / source_count;
    enum stage stages[STAGES];
    struct rig rig = random_rig(&random, stages);
    static struct source sources[SOURCES]; /* they outlive a failed check, as their threads do */
    for (uint64_t i = 0; i < source_count; i++) {
        sources[i] = (struct source){next_random(&random), count, 70000, .writer = rig.writer};
        if (i)
            ok(mr_writer_open(rig.pipeline, &sources[i].writer));
    }
    ok(mr_pipeline_start(rig.pipeline));
    for (uint64_t i = 0; i < source_count; i++)
        assert_int_equal(pthread_create(&sources[i].thread, NULL, write_source, &sources[i]), 0);

    struct mr_message results[2 * BURST];
    int rc;
    while ((rc = mr_reader_borrow(rig.reader, results, 1 + next_random(&random) % COUNT_OF(results),
                                  WAIT_MS)) != MR_ECLOSED) {
        ok(rc);
        stall_now_and_then(&random);
        for (int i = 0; i < rc; i++)
            check_result(&sources[results[i].source], stages, &results[i]);
        mr_reader_release(rig.reader);
    }
    for (uint64_t i = 0; i < source_count; i++) {
        pthread_join(sources[i].thread, NULL);
        assert_int_equal(sources[i].next, count);
    }
    assert_int_equal(rig_end(rig).accepted, count * source_count);
}

static void random_pipelines_match_their_model(void **state)
{
    (void)state;
    const char *only = getenv("MILLRACE_TEST_SEED");
    if (only)
        run_seed(strtoull(only, NULL, 10));
    for (uint64_t seed = 1; !only && seed <= (SLOWNESS > 1 ? 16 : 40); seed++)
        run_seed(seed);
}

int test_property_main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_pipelines_match_their_model)};
    return run_on_backend(tests);
}
