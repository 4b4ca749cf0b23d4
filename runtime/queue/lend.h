/* How a reader turns completions into borrowed messages. */
#ifndef MILLRACE_RUNTIME_QUEUE_LEND_H
#define MILLRACE_RUNTIME_QUEUE_LEND_H

#include "reader.h"

/* Lends what is there, from each source in turn, and does not wait. Returns how many, or MR_EAGAIN,
 * or how the stream has ended. */
int mr_lend(mr_reader *reader, struct mr_message *out, size_t capacity);

/* Lends outputs of one part from a source's only queue, and passes the inputs that made none, for
 * as long as they come. Returns how many, and whether it stopped at one that has not arrived. */
size_t mr_lend_plain(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                     size_t capacity, bool *has_caught_up);

/* Whether no more will come. */
bool mr_reader_has_ended(const mr_reader *reader);

#endif
