/* What the runtime does for the stage match, and for no other.
 *
 * A label is a part that Millrace puts before a message: its sender's address, or its ids. match
 * searches every part but those. Its set-up could ask for their number only by running twice. */
#ifndef MILLRACE_RUNTIME_STAGE_MATCH_H
#define MILLRACE_RUNTIME_STAGE_MATCH_H

#include "parameters.h"

#define MR_LABELS_VARY (-1) /* in place of a count */

/* The kernel for match with ids. It is among the built-in stages, but no spec names it. */
extern const struct mr_stage mr_stage_match_ids;

/* Changes *stage to that kernel if the spec asks for it. */
int mr_match_choose_kernel(const struct mr_spec *spec, const struct mr_stage **stage);

/* How many labels a message has after the stage. */
int32_t mr_labels_after(const struct mr_stage *stage, const struct mr_bound *bound, int32_t labels);

/* Has a match skip the labels, unless its spec says what to search. Leaves other stages alone. */
int mr_match_skip_labels(struct mr_parameters *parameters, int32_t labels);

#endif
