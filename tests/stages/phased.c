/* Mixes each message's words in rounds, which are the phases of a fork. It puts messages off until
 * it has several. With `carry` it adds in the source's last result first, in a step that yields.
 * With `cells` the words go from round to round in cells, with no barrier. */
#define MR_STAGE_GROUP MR_BLOCK
#define MR_STAGE_THREADS 64
#define MR_STAGE_SETUP
#define MR_STAGE_TASKS
#define MR_STAGE_BATCH_END
#define MR_STAGE_STEP_ABOVE MR_BY_SETUP
#define MR_STAGE_WORKSPACE_BYTES sizeof(struct waiting)
#define MR_STAGE_TASK_MEMORY_BYTES sizeof(struct rounds)
#define MR_STAGE_SOURCE_STATE_BYTES (PHASED_WORDS * sizeof(uint64_t))
#define MR_STAGE_REASONS "unused|it has %1 bytes, not %2"
#define MR_STAGE_OPTIONS(X) X(flag, carry, "", "") X(flag, cells, "", "")

#include "phased.h"

#include <millrace/stage.h>

#define MOST_WAITING 5U

struct waiting {
    uint32_t count;
    uint32_t tasks[PHASED_ROUNDS];
    const uint64_t *inputs[MOST_WAITING];
    uint64_t *outputs[MOST_WAITING];
};

struct rounds {
    uint64_t arrivals;
    uint64_t words[2][MOST_WAITING * PHASED_WORDS];
};

MR_FN uint32_t tasks_of(uint32_t round, bool needs_help)
{
    bool is_single = round == 3 || round == PHASED_ROUNDS - 1 || (round == 0 && !needs_help);
    return is_single ? 1 : 4 + 2 * (round % 2);
}

/* Of the words that a round starts from. */
MR_FN uint32_t first_cell(uint32_t round, uint32_t k)
{
    return 2 * (round * MOST_WAITING * PHASED_WORDS + k);
}

MR_FN void put_word(const struct mr_call *call, uint32_t round, uint32_t k, uint64_t word)
{
    struct rounds *rounds = (struct rounds *)mr_task_memory(call);
    if (!mr_option(call, cells)) {
        rounds->words[round % 2][k] = word;
        return;
    }
    mr_cell_write(call, first_cell(round, k), (uint32_t)word);
    mr_cell_write(call, first_cell(round, k) + 1, (uint32_t)(word >> 32));
}

MR_FN uint64_t get_word(const struct mr_call *call, uint32_t round, uint32_t k)
{
    const uint32_t cells[] = {first_cell(round, k), first_cell(round, k) + 1};
    uint32_t halves[2];
    if (!mr_option(call, cells))
        return ((const struct rounds *)mr_task_memory(call))->words[round % 2][k];
    mr_cells_read(call, 2, cells, halves);
    return (uint64_t)halves[1] << 32 | halves[0];
}

MR_FN void mr_stage_task(struct mr_call *call)
{
    struct rounds *rounds = (struct rounds *)mr_task_memory(call);
    uint32_t round = mr_phase(call), count = (uint32_t)mr_fork_argument(call);
    bool needs_help = mr_fork_argument(call) >> 32;
    uint32_t each = PHASED_WORDS / tasks_of(round, needs_help);
    if (needs_help && round == 0 && mr_lane(call) == 0) {
        mr_atomic_add(&rounds->arrivals, 1);
        for (uint32_t spins = 0; mr_load_relaxed(&rounds->arrivals) < 2; spins++)
            mr_pause(spins);
    }
    if (!mr_option(call, cells))
        mr_barrier(call);
    for (uint32_t k = mr_lane(call); k < count * each; k += mr_width(call)) {
        uint32_t first = k / each * PHASED_WORDS, i = mr_task(call) * each + k % each;
        put_word(call, round + 1, first + i,
                 PHASED_MIX(get_word(call, round, first + i),
                            get_word(call, round, first + PHASED_OTHER(i, round))));
    }
}

MR_FN void mix_waiting(const struct mr_call *call, const uint64_t *carried)
{
    struct waiting *waiting = (struct waiting *)mr_workspace(call);
    struct rounds *rounds = (struct rounds *)mr_task_memory(call);
    bool needs_help = mr_tag(call) == PHASED_NEEDS_HELP;
    uint32_t count = waiting->count;
    for (uint32_t k = mr_lane(call); k < count * PHASED_WORDS; k += mr_width(call))
        put_word(call, 0, k,
                 waiting->inputs[k / PHASED_WORDS][k % PHASED_WORDS] + (carried ? carried[k] : 0));
    for (uint32_t round = mr_lane(call); round < PHASED_ROUNDS; round += mr_width(call))
        waiting->tasks[round] = tasks_of(round, needs_help);
    if (mr_lane(call) == 0)
        mr_store_relaxed(&rounds->arrivals, 0);
    mr_fork(call, PHASED_ROUNDS, waiting->tasks, (uint64_t)needs_help << 32 | count);
    for (uint32_t k = mr_lane(call); k < count * PHASED_WORDS; k += mr_width(call))
        waiting->outputs[k / PHASED_WORDS][k % PHASED_WORDS] = get_word(call, PHASED_ROUNDS, k);
    if (mr_lane(call) == 0)
        waiting->count = 0;
    mr_sync(call);
}

/* Returns how many are waiting. */
MR_FN uint32_t put_off(const struct mr_call *call, struct mr_buffer output)
{
    struct waiting *waiting = (struct waiting *)mr_workspace(call);
    if (mr_lane(call) == 0) {
        waiting->inputs[waiting->count] = (const uint64_t *)mr_input(call).data;
        waiting->outputs[waiting->count++] = (uint64_t *)output.data;
    }
    return (uint32_t)mr_reduce(call, MR_MAX, mr_lane(call) == 0 ? waiting->count : 0);
}

MR_FN int mr_stage_step(struct mr_call *call)
{
    if (!mr_option(call, carry)) {
        mr_cut(call, 3);
        return MR_PASS;
    }
    if (!mr_progress(call))
        mr_rewrite(call, mr_input(call).size);
    if (mr_progress(call) < mr_sequence(call) % 3)
        return mr_yield(call, mr_progress(call) + 1);
    uint64_t *state = (uint64_t *)mr_source_state(call);
    struct mr_buffer output = mr_rewritten(call, 0);
    put_off(call, output);
    mix_waiting(call, state);
    for (uint32_t i = mr_lane(call); i < PHASED_WORDS; i += mr_width(call))
        state[i] = ((const uint64_t *)output.data)[i];
    return MR_PASS;
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    if (mr_option(call, carry))
        return MR_PASS;
    if (mr_input(call).size != PHASED_WORDS * sizeof(uint64_t))
        return mr_fail_with(call, 1, mr_input(call).size, PHASED_WORDS * sizeof(uint64_t));
    if (put_off(call, mr_rewrite(call, mr_input(call).size)) == MOST_WAITING ||
        mr_tag(call) == PHASED_NEEDS_HELP)
        mix_waiting(call, NULL);
    return MR_PASS;
}

MR_FN void mr_stage_batch_end(struct mr_call *call)
{
    if (((const struct waiting *)mr_workspace(call))->count)
        mix_waiting(call, NULL);
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    setup->step_above_bytes = options->carry ? 0 : 1000;
    return 0;
}
#endif
