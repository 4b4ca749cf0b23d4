/* Clients: queues that the application's own kernels write and read. They follow the writers'
 * queues, and no reader sees them. */
#ifndef MILLRACE_RUNTIME_QUEUE_MAILBOX_H
#define MILLRACE_RUNTIME_QUEUE_MAILBOX_H

#include <runtime/pipeline/pipeline.h>

#include <millrace/detail/mailbox.h>

struct mr_client {
    mr_pipeline *pipeline;
    uint32_t max_bytes;
    atomic_bool is_attached;
    struct mr_lane lane;
    struct mr_mailbox_post *post;
    struct mr_mailbox *mailbox;
};

/* Makes their queues and mailboxes. Needs the kernels quiesced. */
int mr_clients_prepare(mr_pipeline *pipeline);

bool mr_clients_are_attached(const mr_pipeline *pipeline);

/* Whether some request awaits its answer. */
bool mr_clients_are_owed(const mr_pipeline *pipeline);

/* Refuses further requests. Returns whether all that got in have their answers. */
bool mr_clients_drain(mr_pipeline *pipeline);

/* Once the kernels have left: ends the clients' waits, and adds to the final tally. */
void mr_clients_seal(mr_pipeline *pipeline);

/* Both are safe in a signal handler. */
uint64_t mr_client_accepted(const mr_client *client);
uint64_t mr_client_delivered(const mr_client *client);

/* Adds the verdicts that it has collected so far. */
void mr_client_add_verdicts(const mr_client *client, struct mr_tally *sum);

#endif
