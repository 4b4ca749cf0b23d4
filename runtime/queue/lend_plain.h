/* Lends the outputs of entries that are in the ring, and passed with one part or none, or were
 * filtered. That is nearly all, and this way takes a fraction of the time. */
#ifndef MILLRACE_RUNTIME_QUEUE_LEND_PLAIN_H
#define MILLRACE_RUNTIME_QUEUE_LEND_PLAIN_H

#include "reader.h"

/* Moves the cursor on to the first other entry, at most. Returns how many outputs. */
size_t mr_lend_plain(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                     size_t capacity);

#endif
