#include "mailbox.h"

#include "queue.h"

#include <kernels/bound.h>

#include <inttypes.h>
#include <stdlib.h>

#define LEAST_RING_BYTES 4096U
#define MOST_RING_BYTES (1U << 30)

int mr_mailbox_make(struct mr_path *path, size_t max_bytes, mr_client **out)
{
    uint64_t limit = mr_min(path->run->settings.max_message_bytes, MOST_RING_BYTES / 2);
    if (max_bytes > limit)
        return mr_fail(MR_EINVAL, "requests of %zu bytes are over the limit of %" PRIu64, max_bytes,
                       limit);
    if (path->mailbox_count == MR_MAX_QUEUES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d clients", MR_MAX_QUEUES);
    mr_client *client = calloc(1, sizeof *client);
    if (!client)
        return mr_fail(MR_ENOMEM, "no memory for a client");
    client->path = path;
    client->max_bytes = (uint32_t)max_bytes;
    *out = path->mailboxes[path->mailbox_count++] = client;
    return 0;
}

/* The kernels take the queue for any other, though its "host" rings are those on the device. */
int mr_mailbox_prepare(mr_client *client, struct mr_arena *arena)
{
    const struct mr_stages *stages = client->path->stages;
    const struct mr_device *device = client->path->devices->list;
    struct mr_queue_view *view = &client->view;
    if (stages->chain.reads_tags)
        return mr_fail(MR_EINVAL, "a client's buffer has a fixed size, and a stage takes the size "
                                  "of its output from each message's tag; use a writer");
    uint64_t output_bytes = mr_output_bytes(&stages->chain, client->max_bytes, 1, 0);
    if (output_bytes > MOST_RING_BYTES)
        return mr_fail(MR_EINVAL, "the stages could make over 1 GiB of a request of %u bytes",
                       client->max_bytes);
    struct mr_queue_shape shape = {
        .ring_bytes = LEAST_RING_BYTES, .entries = 1, .has_outputs = true};
    while (shape.ring_bytes < mr_max(client->max_bytes, output_bytes))
        shape.ring_bytes *= 2;
    int rc = mr_queue_allocate_device(view, shape, stages, arena, device);
    if (rc == 0)
        rc = mr_arena_add_zeros(arena, device, sizeof *client->post, &client->post);
    if (rc < 0)
        return rc;
    view->slots = (struct mr_submission_slot *)&client->post->slot;
    view->descriptors = &client->post->descriptor;
    view->completions = &client->post->completion;
    view->host_bytes = view->device_bytes;
    view->flags = MR_SKIPS_WRITE_BACK | MR_READS_ON_DEVICE;
    const struct mr_mailbox mailbox = {
        .layout_version = MR_MAILBOX_LAYOUT,
        .max_bytes = client->max_bytes,
        .post = client->post,
        .input = view->device_bytes,
        .output = view->device_bytes + shape.ring_bytes,
    };
    return mr_arena_upload(arena, device, &mailbox, sizeof mailbox, &client->mailbox);
}

int mr_client_attach_layout(mr_client *client, uint32_t layout_version, struct mr_mailbox **out)
{
    struct mr_path *path = client->path;
    int rc = mr_run_require_started(path->run, "attaching a client");
    if (rc == 0)
        rc = mr_check_layout("client", layout_version, MR_MAILBOX_LAYOUT);
    if (rc < 0)
        return rc;
    client->is_attached = true;
    path->wake_kernels(path->wake_context);
    *out = client->mailbox;
    return 0;
}

void mr_client_detach(mr_client *client)
{
    if (!mr_is_inherited(client->path->run))
        client->is_attached = false;
}

/* ---- Counts ---- */

struct mr_counts mr_mailbox_counts(const mr_client *client)
{
    struct mr_counts counts = {0};
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        counts.verdicts[i] = mr_load_acquire(&client->post->verdicts[i]);
    return counts;
}

/* Only the latest request can lack its answer. */
struct mr_progress mr_mailbox_progress(const mr_client *client)
{
    uint64_t accepted = mr_doorbell_count(mr_load_acquire(&client->post->slot.low));
    struct mr_vector words = mr_poll_vector(&client->post->completion);
    bool is_owed = accepted && !mr_completion_has_arrived(words, accepted - 1, 0);
    return (struct mr_progress){accepted, accepted - is_owed};
}

bool mr_mailboxes_are_attached(const struct mr_path *path)
{
    for (uint32_t i = 0; i < path->mailbox_count; i++)
        if (path->mailboxes[i]->is_attached)
            return true;
    return false;
}

bool mr_mailboxes_are_owed(const struct mr_path *path)
{
    for (uint32_t i = 0; i < path->mailbox_count; i++) {
        /* [intend] A request that this misses will see that the queue is closed, if it is. */
        uint64_t intended = mr_load_ordered_sys(&path->mailboxes[i]->post->intended);
        if (mr_mailbox_progress(path->mailboxes[i]).delivered < intended)
            return true;
    }
    return false;
}

/* ---- Stopping ---- */

bool mr_mailboxes_drain(struct mr_path *path)
{
    for (uint32_t i = 0; i < path->mailbox_count; i++)
        mr_store_fence_sys(&path->mailboxes[i]->post->is_closed, true);
    return !mr_mailboxes_are_owed(path);
}

struct mr_counts mr_mailboxes_seal(struct mr_path *path)
{
    struct mr_counts sum = {0};
    for (uint32_t i = 0; i < path->mailbox_count; i++) {
        const mr_client *client = path->mailboxes[i];
        struct mr_counts counts = mr_mailbox_counts(client);
        struct mr_progress progress = mr_mailbox_progress(client);
        if (progress.delivered > mr_verdict_count(&counts))
            counts.verdicts[mr_completion_of(mr_poll_vector(&client->post->completion)).status]++;
        counts.verdicts[MR_DROPPED] += progress.accepted - mr_verdict_count(&counts);
        mr_counts_add_verdicts(&sum, counts);
        sum.sequence += progress.accepted;
        /* [seal] Tells the client that no more answers come. */
        mr_store_release(&client->post->is_over, true);
    }
    return sum;
}
