/* A step of a pipeline's chain: a stage, and the values that its spec gives it. */
#ifndef MILLRACE_RUNTIME_STEP_H
#define MILLRACE_RUNTIME_STEP_H

#include "configuration.h"
#include "custom/custom.h"
#include "format.h"
#include "shm/wire.h"

struct mr_step {
    char *spec;
    char *name; /* its kind and argument: options may be secret, so notes and pages have none */
    const struct mr_stage *stage;
    int32_t part;
    uint32_t branch;             /* from 1; 0 is the trunk */
    struct mr_custom *custom;    /* owns `stage`, or is NULL */
    struct mr_setup first_setup; /* what the rings and the device were sized for */
    char *latest_spec;           /* after an update */
    struct mr_configuration *configuration;
    _Atomic uint64_t updates, refused_updates;
    struct mr_stream input;                /* from the start on */
    _Atomic(_Atomic uint64_t *) left_over; /* the words of mr_set_left_over() */
    _Atomic uint64_t left_by_clients;      /* the samples of shm clients that have gone */
    bool has_explained[MR_REASON_LIMIT];   /* the first reader's alone */
};

extern const struct mr_stage *const mr_built_in_stages[]; /* ended by NULL */

/* Adds a step that only names a server's stage, and its reasons for failing. */
int mr_step_stand_in(mr_pipeline *pipeline, const struct mr_served_stage *served);

/* What a version of the step's stage is set up for. `input` is NULL before the start. */
struct mr_surroundings mr_step_surroundings(const mr_pipeline *pipeline, const struct mr_step *step,
                                            const struct mr_format *input);

/* Finishes the set-up of a stage, for the stream that reaches it. */
int mr_step_settle(mr_pipeline *pipeline, uint32_t index, const struct mr_stream *input);

/* Gives the stages their struct mr_stream_facts, before their options are uploaded. */
int mr_steps_prepare(mr_pipeline *pipeline);

/* Tells the stages of an shm client that takes over a source's number. Needs the keeper's hold. */
int mr_steps_admit(mr_pipeline *pipeline, uint32_t source, bool has_packets);

/* The samples that the stage has taken in, and that are in no output. Any thread. */
uint64_t mr_step_left_over(const struct mr_step *step);

/* The bytes of unfinished samples that a stage was left with, once the stream has ended. */
uint64_t mr_step_stray_bytes(const mr_pipeline *pipeline, uint32_t index);

/* Whether the stage can make more than one message of an input. */
bool mr_step_may_emit_several(const struct mr_step *step);

/* Fails if the results of some branch would reach no sink. */
int mr_branches_check(const mr_pipeline *pipeline);

/* Notes why a message failed, the first time that a stage gives each reason. */
void mr_steps_explain(const mr_pipeline *pipeline, uint32_t source, uint64_t sequence,
                      struct mr_result result);

/* Frees the steps and the registered stages. Needs the keeper's hold once the start has begun. */
void mr_steps_free(mr_pipeline *pipeline);

#endif
