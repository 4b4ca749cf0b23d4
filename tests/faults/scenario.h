/* A scenario is a use of the library, from the making of a pipeline to its end. */
#ifndef MILLRACE_TESTS_FAULTS_SCENARIO_H
#define MILLRACE_TESTS_FAULTS_SCENARIO_H

#include "wrap.h"

#include <tests/support.h>

#define WRONG 1 /* a run's result, beside 0 and the errors */

struct scenario {
    const char *name;
    int (*play)(mr_pipeline *pipeline, const struct scenario *scenario);
    /* Each starts with a mark: < for a source, | a stage, / a branch, > a sink, ! dead letters and
     * = a server. PORT stands for `peer_port`. */
    const char *specs[7];
    const char *output;  /* what the file "out" must hold after a run that succeeds */
    const char *refusal; /* words of the error that it must end in if no call fails */
    const char *only;    /* see sweep() */
    struct mr_options options;
    bool lacks_uring, needs_own_network;
    bool (*can_run)(void); /* makes ready what it needs of the machine; may be NULL */
};

/* Each list ends with one that has no name. */
extern const struct scenario embedded_scenarios[], file_scenarios[], socket_scenarios[];
extern const struct scenario jetstream_scenarios[], log_scenarios[];

/* These make the scenarios' inputs, in the current folder. */
void prepare_files(void);
void prepare_sockets(void);

extern unsigned peer_port;  /* of a socket of the test's */
extern unsigned noted_port; /* the latest that the pipeline has said it listens on, or 0 */

int add_specs(mr_pipeline *pipeline, const struct scenario *scenario);
int start(mr_pipeline *pipeline, const struct scenario *scenario);

/* Ends a run that has come to `rc`. */
int stop(mr_pipeline *pipeline, enum mr_stop how, int rc);

int run_to_end(mr_pipeline *pipeline, const struct scenario *scenario);
int start_and_abort(mr_pipeline *pipeline, const struct scenario *scenario);

/* Gives up once a call has failed, since what is awaited may then never come. */
#define AWAIT_OR_STRIKE(condition)                                                                 \
    for (int looks = 0; !(condition) && !strike_victim(); looks++)                                 \
    nap_or_fail(looks)

void nap_or_fail(int looks);

#endif
