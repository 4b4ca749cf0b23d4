/* A step of a pipeline's chain: a stage, and the values that its spec gives it. */
#ifndef MILLRACE_RUNTIME_STAGE_INSTANCE_H
#define MILLRACE_RUNTIME_STAGE_INSTANCE_H

#include "format.h"
#include "parameters.h"
#include <runtime/shm/wire.h>
#include <runtime/stage/custom/custom.h>

struct mr_instance {
    char *spec;
    char *name; /* its kind and argument: options may be secret, so notes and pages have none */
    const struct mr_stage *stage;
    int32_t part;
    uint32_t branch;             /* from 1; 0 is the trunk */
    struct mr_custom *custom;    /* owns `stage`, or is NULL */
    struct mr_setup first_setup; /* what the rings and the device were sized for */
    char *latest_spec;           /* after an update */
    struct mr_parameters *parameters;
    _Atomic uint64_t updates, refused_updates;
    struct mr_stream input;                /* from the start on */
    _Atomic(_Atomic uint64_t *) left_over; /* the words of mr_set_left_over() */
    _Atomic uint64_t left_by_clients;      /* the samples of shm clients that have gone */
    bool has_explained[MR_REASON_LIMIT];   /* the first reader's alone */
};

extern const struct mr_stage *const mr_built_in_stages[]; /* ended by NULL */

/* Adds a step that only names a server's stage, and its reasons for failing. */
int mr_instance_stand_in(mr_pipeline *pipeline, const struct mr_served_stage *served);

/* What a version of the step's stage is set up for. `input` is NULL before the start. */
struct mr_surroundings mr_instance_surroundings(const mr_pipeline *pipeline,
                                                const struct mr_instance *instance,
                                                const struct mr_format *input);

/* Finishes the set-up of a stage, for the stream that reaches it. */
int mr_instance_settle(mr_pipeline *pipeline, uint32_t index, const struct mr_stream *input);

/* Gives the stages their struct mr_stream_facts, before their options are uploaded. */
int mr_stages_prepare(mr_pipeline *pipeline);

/* Tells the stages of an shm client that takes over a source's number. Needs the kernels quiesced.
 */
int mr_stages_admit(mr_pipeline *pipeline, uint32_t source, bool has_packets);

/* The samples that the stage has taken in, and that are in no output. Any thread. */
uint64_t mr_instance_left_over(const struct mr_instance *instance);

/* The bytes of unfinished samples that a stage was left with, once the stream has ended. */
uint64_t mr_instance_stray_bytes(const mr_pipeline *pipeline, uint32_t index);

/* Whether the stage can make more than one message of an input. */
bool mr_instance_may_emit_several(const struct mr_instance *instance);

/* Fails if the results of some branch would reach no sink. */
int mr_branches_check(const mr_pipeline *pipeline);

/* Notes why a message failed, the first time that a stage gives each reason. */
void mr_stages_explain(const mr_pipeline *pipeline, uint32_t source, uint64_t sequence,
                       struct mr_result result);

/* Frees the steps and the registered stages. Needs the kernels quiesced once the start has begun.
 */
void mr_stages_free(mr_pipeline *pipeline);

#endif
