/* custom:FILE, a stage that is compiled at the start or was compiled ahead of time. */
#ifndef MILLRACE_RUNTIME_STAGE_CUSTOM_CUSTOM_H
#define MILLRACE_RUNTIME_STAGE_CUSTOM_CUSTOM_H

#include "cache.h"

#include <kernels/module.h>

#define MR_CUSTOM_WARNING_LINES 40 /* the most that are noted */

struct mr_checker;
struct mr_settings;

struct mr_custom {
    struct mr_stage stage;    /* first, so that the checker can find the rest */
    void *library;            /* its host code, or NULL */
    struct mr_contents image; /* its GPU code, if that was compiled here */
    struct mr_stage_info info;
    struct mr_build build;
    uint32_t architecture;
    bool is_module;             /* it was compiled ahead of time */
    struct mr_digest digest;    /* of the module, or of what the compilers read */
    struct mr_checker *checker; /* of a checked build, or NULL */
};

/* Source is compiled for that GPU architecture, or for the cpu if it is 0. The compiler's warnings
 * go to the log. */
int mr_custom_open(const struct mr_spec *spec, uint32_t architecture,
                   const struct mr_settings *settings, struct mr_custom **out);
void mr_custom_close(struct mr_custom *custom);

/* For an update from the spec `first` to `next`: fails if that would now give other code than is
 * running. `next` may leave out all of the compilers' options. It runs their front ends. */
int mr_custom_check_unchanged(struct mr_custom *custom, const struct mr_spec *first,
                              const struct mr_spec *next);

/* Takes the file and the compiler's options out of the spec, which leaves the stage's own. */
void mr_custom_strip(struct mr_spec *spec);

#endif
