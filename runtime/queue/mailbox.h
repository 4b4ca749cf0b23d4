/* Mailboxes: queues that the application's own kernels write and read. No reader sees them. */
#ifndef MILLRACE_RUNTIME_QUEUE_MAILBOX_H
#define MILLRACE_RUNTIME_QUEUE_MAILBOX_H

#include "counts.h"
#include "path.h"

#include <millrace/detail/mailbox.h>

struct mr_client {
    struct mr_path *path;
    uint32_t max_bytes;
    atomic_bool is_attached;
    struct mr_queue_view view;
    struct mr_mailbox_post *post;
    struct mr_mailbox *mailbox;
};

/* Adds one to the path, before the start. */
int mr_mailbox_make(struct mr_path *path, size_t max_bytes, mr_client **out);

/* Makes its queue. Needs the kernels quiesced. */
int mr_mailbox_prepare(mr_client *client, struct mr_arena *arena);

/* Safe in a signal handler. */
struct mr_progress mr_mailbox_progress(const mr_client *client);

/* The verdicts that it has collected so far. */
struct mr_counts mr_mailbox_counts(const mr_client *client);

bool mr_mailboxes_are_attached(const struct mr_path *path);

/* Whether some request awaits its answer. */
bool mr_mailboxes_are_owed(const struct mr_path *path);

/* Refuses further requests. Returns whether all that got in have their answers. */
bool mr_mailboxes_drain(struct mr_path *path);

/* Once the kernels have left: ends the clients' waits, and returns their final counts, whose
 * sequence is the requests that were accepted. */
struct mr_counts mr_mailboxes_seal(struct mr_path *path);

#endif
