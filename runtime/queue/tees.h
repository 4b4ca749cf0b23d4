/* With tees, a message has a completion in each of several rings. These make one verdict of them.
 */
#ifndef MILLRACE_RUNTIME_QUEUE_TEES_H
#define MILLRACE_RUNTIME_QUEUE_TEES_H

#include "counts.h"
#include "writer.h"

/* Returns whether all have arrived. Then *out is that of `ring`, but with the message's verdict. */
bool mr_tees_read(const struct mr_stages *stages, struct mr_place place, uint32_t ring,
                  struct mr_completion *out);

/* The rest need all to have arrived. This is the verdict of one ring alone. */
uint16_t mr_tees_verdict_in(struct mr_place place, uint32_t ring);

void mr_tees_count(const struct mr_stages *stages, struct mr_place place,
                   struct mr_stage_counts *counts);

/* Notes why the message has failed, in each branch where it has. */
void mr_tees_explain(const struct mr_stages *stages, struct mr_place place, uint32_t source,
                     uint64_t sequence);

#endif
