/* A pipeline's stages, in the order added: the trunk's, and then those of each branch. */
#ifndef MILLRACE_RUNTIME_STAGE_STAGES_H
#define MILLRACE_RUNTIME_STAGE_STAGES_H

#include "instance.h"

#include <runtime/backend/choice.h>
#include <runtime/base/run.h>

#define MR_MAX_BRANCHES 16

/* The numbers that a message's bytes are taken for. */
struct mr_reading {
    uint32_t element; /* an mr_element */
    int part;         /* that holds them; -1 is the last */
    bool is_guess;    /* the element is only a stage's default */
};

struct mr_branch {
    bool is_tee;
    uint32_t stage_count;

    /* Once the stages are settled: */
    uint32_t completion_ring;
    uint32_t sample_type; /* the mr_element that it or the trunk reads the sources as, or 0 */
};

struct mr_stages {
    struct mr_run *run;
    const struct mr_devices *devices;
    struct mr_registration *registrations;
    struct mr_instance *instances[MR_MAX_STAGES];
    struct mr_chain chain;
    struct mr_branch branches[MR_MAX_BRANCHES + 1]; /* the trunk, and then each from 1 */
    uint32_t branch_count, tee_count;

    /* Once they are settled: */
    struct mr_format input_format;                        /* of all sources together */
    struct mr_format result_formats[MR_MAX_BRANCHES + 1]; /* for the readers of each branch */
    uint32_t sample_type;                                 /* the widest of the branches' */
    bool only_some_take_samples;                          /* of the branches */
    bool skips_headers;          /* some stage that gets the sources' bytes skips a header */
    uint32_t row_bytes;          /* of the first such stage that reads whole rows; or 0 */
    uint64_t source_state_bytes; /* of all stages, for one source */
    uint32_t ordered_count;      /* of those with steps or keys that go in order */
};

/* What an shm client knows of one of its server's stages. */
struct mr_served_stage {
    char name[256];
    uint32_t branch, sample_type, row_bytes;
    struct mr_bound bound;
    struct mr_format output;
    char reasons[sizeof((struct mr_stage_info *)0)->reasons];
};

extern const struct mr_stage *const mr_built_in_stages[]; /* ended by NULL */

/* These do the work of mr_stage_register(), mr_stage_add(), mr_branch_add() and mr_tee_add(). */
int mr_stages_register(struct mr_stages *stages, const struct mr_stage *stage);
int mr_stages_add(struct mr_stages *stages, const char *spec);
int mr_stages_add_branch(struct mr_stages *stages, const char *test);
int mr_stages_add_tee(struct mr_stages *stages);

static inline bool mr_stages_have_tests(const struct mr_stages *stages)
{
    return stages->branch_count > stages->tee_count;
}

/* The number that a branch's messages carry. Those of a tee carry none, like the trunk's. */
static inline uint32_t mr_branch_mark(const struct mr_stages *stages, uint32_t branch)
{
    return stages->branches[branch].is_tee ? 0 : branch;
}

/* Adds an instance that only names a server's stage, and its reasons for failing. */
int mr_stages_add_stand_in(struct mr_stages *stages, const struct mr_served_stage *served);

/* Finishes their set-up for the sources' stream. The start calls it once, when every source and
 * stage is known, and before anything is sized from the stages' bounds. */
int mr_stages_settle(struct mr_stages *stages, struct mr_stream sources);

/* What the settled stages take the sources' bytes for. */
struct mr_reading mr_stages_reading(const struct mr_stages *stages);

/* Fails if a settled stage would misread a source's message that is an array of this shape. */
int mr_stages_check_shape(const struct mr_stages *stages, const uint64_t *shape, size_t axis_count);

/* Whether the settled stages ahead of that branch's readers only filter or move bytes. */
bool mr_stages_keep_bytes(const struct mr_stages *stages, uint32_t branch);

/* Fails if there is no such stage, or in a forked child. */
int mr_stages_check_index(const struct mr_stages *stages, unsigned index);

/* Notes why a message failed, the first time that a stage gives each reason. */
void mr_stages_explain(const struct mr_stages *stages, uint32_t source, uint64_t sequence,
                       struct mr_result result);

/* Makes notes of the lines that the stages have logged. One thread. */
void mr_stages_relay_logs(const struct mr_stages *stages, bool is_last_time);

/* Needs the kernels quiesced once the start has begun. */
void mr_stages_free(struct mr_stages *stages);

#endif
