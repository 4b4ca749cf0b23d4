/* Dead letters. No kernel writes to the host's copy of an input, and it stays in place until every
 * reader has released it. So it can be lent as it was written, even after a fault of the device. */
#ifndef MILLRACE_RUNTIME_QUEUE_LETTER_H
#define MILLRACE_RUNTIME_QUEUE_LETTER_H

#include "reader.h"

static inline bool mr_is_dead(struct mr_result result)
{
    return result.status == MR_FAILED || result.status == MR_DROPPED;
}

/* Moves past a run of entries that are in the ring, and passed or were filtered. It does not count
 * their outputs. */
void mr_skip_the_living(struct mr_cursor *cursor);

/* Gives `out` the parts of the cursor's input, unless they do not fit beside those on loan. */
bool mr_lend_as_written(mr_reader *reader, const struct mr_cursor *cursor, struct mr_message *out);

#endif
