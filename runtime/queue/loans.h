/* What a reader on the device has lent. The application's streams may go on reading a loan after it
 * is returned, so its space is freed only when they pass a mark, and the oldest first. */
#ifndef MILLRACE_RUNTIME_QUEUE_LOANS_H
#define MILLRACE_RUNTIME_QUEUE_LOANS_H

#include <runtime/backend/backend.h>

struct mr_loans {
    pthread_mutex_t mutex; /* the reader's thread and the launcher share all of this */
    struct mr_loan *oldest, *newest;
    struct mr_loan *first_held; /* those before it are returned, and wait for their marks */
    struct mr_loan *spare;
    unsigned held;
    size_t next_part; /* where the next loan's lists of parts begin */
};

/* Before a borrow: finds room for its parts, and sees that mr_loans_note() cannot fail. */
int mr_loans_prepare(mr_reader *reader);

/* Called when the reader's cursors have moved, with or without lending anything. */
void mr_loans_note(mr_reader *reader, bool has_lent);

/* Returns the oldest `count` loans, or MR_ALL: after `*stream`, or at once if `stream` is NULL. */
int mr_loans_return(mr_reader *reader, unsigned count, void *const *stream);

/* Frees the space of loans whose marks have passed. Returns whether any still waits. Any thread. */
bool mr_loans_collect(mr_reader *reader);

/* Waits for every mark. */
void mr_loans_close(mr_reader *reader);

#endif
