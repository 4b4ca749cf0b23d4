#include "mailbox.h"

#include <runtime/launch/launcher.h>
#include <runtime/launch/process.h>

#include <kernels/room.h>

#include <inttypes.h>
#include <stdlib.h>

#define LEAST_RING_BYTES 4096U
#define MOST_RING_BYTES (1U << 30)

struct mapped_part {
    struct mr_bell bells[2];
    struct mr_mailbox_post post;
    struct mr_result result MR_ALIGNED(128);
};

int mr_client_open(mr_pipeline *pipeline, size_t max_bytes, mr_client **out)
{
    int rc = mr_pipeline_require_unstarted(pipeline, "a client");
    rc = rc < 0 ? rc : mr_shm_client_forbid(pipeline, "a client's mailbox");
    if (rc < 0)
        return rc;
    uint64_t limit = mr_min(pipeline->settings.max_message_bytes, MOST_RING_BYTES / 2);
    if (max_bytes > limit)
        return mr_fail(MR_EINVAL, "requests of %zu bytes are over the limit of %" PRIu64, max_bytes,
                       limit);
    if (pipeline->client_count == MR_MAX_QUEUES)
        return mr_fail(MR_EINVAL, "a pipeline takes at most %d clients", MR_MAX_QUEUES);
    mr_client *client = calloc(1, sizeof *client);
    if (!client)
        return mr_fail(MR_ENOMEM, "no memory for a client");
    client->pipeline = pipeline;
    client->max_bytes = (uint32_t)max_bytes;
    *out = pipeline->clients[pipeline->client_count++] = client;
    return 0;
}

static int size_ring(mr_client *client)
{
    uint64_t room = mr_room_bytes(&client->pipeline->chain, client->max_bytes, 1);
    if (room > MOST_RING_BYTES)
        return mr_fail(MR_EINVAL, "the stages could make over 1 GiB of a request of %u bytes",
                       client->max_bytes);
    client->lane.ring_bytes = LEAST_RING_BYTES;
    while (client->lane.ring_bytes < mr_max(2 * mr_padded(client->max_bytes), room))
        client->lane.ring_bytes *= 2;
    return 0;
}

/* The kernels take the queue for any other, though its "host" rings are on the device too. */
static int prepare(mr_client *client)
{
    struct mr_arena *arena = &client->pipeline->arena;
    const struct mr_device *device = &client->pipeline->device;
    struct mr_lane *lane = &client->lane;
    struct mapped_part *mapped = NULL;
    int rc = size_ring(client);
    size_t side_bytes = (size_t)2 * lane->ring_bytes;
    if (rc == 0)
        rc = mr_arena_upload(arena, device, NULL, 2 * side_bytes + sizeof *lane->items,
                             &lane->host_bytes);
    rc = rc < 0 ? rc : mr_arena_add(arena, device, MR_MAPPED, sizeof *mapped, &mapped);
    if (rc < 0)
        return rc;
    memset(mapped, 0, sizeof *mapped);
    client->post = &mapped->post;
    lane->host_bells = mapped->bells;
    lane->results = &mapped->result;
    lane->device_bytes = lane->host_bytes + side_bytes;
    lane->items = (struct mr_item *)(lane->device_bytes + side_bytes);
    const struct mr_mailbox mailbox = {
        .layout_version = MR_MAILBOX_LAYOUT,
        .max_bytes = client->max_bytes,
        .ring_bytes = lane->ring_bytes,
        .post = client->post,
        .head_in = mapped->bells[0].words,
        .head_out = mapped->bells[1].words,
        .result = lane->results,
        .ring = lane->host_bytes,
        .mirror = lane->device_bytes,
    };
    rc = mr_arena_upload(arena, device, &mailbox, sizeof mailbox, &client->mailbox);
    if (rc == 0)
        lane->descriptors = &client->mailbox->descriptor;
    return rc;
}

int mr_clients_prepare(mr_pipeline *pipeline)
{
    if (pipeline->writer_count + pipeline->client_count > MR_MAX_QUEUES)
        return mr_fail(MR_EINVAL, "%u sources and %u clients are over the limit of %d together",
                       pipeline->writer_count, pipeline->client_count, MR_MAX_QUEUES);
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < pipeline->client_count; i++)
        rc = prepare(pipeline->clients[i]);
    return rc;
}

int mr_client_attach_layout(mr_client *client, uint32_t layout_version, struct mr_mailbox **out)
{
    int rc = mr_pipeline_require_started(client->pipeline, "attaching a client");
    rc = rc < 0 ? rc : mr_check_layout("client", layout_version, MR_MAILBOX_LAYOUT);
    if (rc < 0)
        return rc;
    client->is_attached = true;
    mr_launcher_wake(client->pipeline->launcher);
    *out = client->mailbox;
    return 0;
}

void mr_client_detach(mr_client *client)
{
    if (!mr_is_inherited(client->pipeline))
        client->is_attached = false;
}

/* ---- Counts ---- */

void mr_client_add_verdicts(const mr_client *client, struct mr_tally *sum)
{
    for (unsigned i = MR_PASSED; i <= MR_DROPPED; i++)
        sum->verdicts[i] += mr_load_acquire(&client->post->verdicts[i]);
}

/* A head has few bits, so it is read as a distance from the verdicts collected before. */
static uint64_t messages_below(const mr_client *client, unsigned bell)
{
    struct mr_tally collected = {0};
    mr_client_add_verdicts(client, &collected);
    uint64_t head = mr_load_acquire(client->lane.host_bells[bell].words);
    return mr_verdict_count(&collected) + mr_head_messages_past(head, mr_verdict_count(&collected));
}

uint64_t mr_client_accepted(const mr_client *client)
{
    return messages_below(client, 0);
}

uint64_t mr_client_delivered(const mr_client *client)
{
    return messages_below(client, 1);
}

static bool is_owed(const mr_client *client)
{
    /* [intend] A request that this misses will see that the queue is closed, if it is. */
    uint64_t intended = mr_load_ordered_sys(&client->post->intended);
    return mr_client_delivered(client) < intended;
}

bool mr_clients_are_attached(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->client_count; i++)
        if (pipeline->clients[i]->is_attached)
            return true;
    return false;
}

bool mr_clients_are_owed(const mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->client_count; i++)
        if (is_owed(pipeline->clients[i]))
            return true;
    return false;
}

/* ---- Stopping ---- */

bool mr_clients_drain(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->client_count; i++)
        mr_store_fence_sys(&pipeline->clients[i]->post->is_closed, true);
    return !mr_clients_are_owed(pipeline);
}

void mr_clients_seal(mr_pipeline *pipeline)
{
    for (uint32_t i = 0; i < pipeline->client_count; i++) {
        const mr_client *client = pipeline->clients[i];
        struct mr_tally tally = {0};
        mr_client_add_verdicts(client, &tally);
        if (mr_client_delivered(client) > mr_verdict_count(&tally))
            tally.verdicts[client->lane.results->status]++;
        uint64_t accepted = mr_client_accepted(client);
        tally.verdicts[MR_DROPPED] += accepted - mr_verdict_count(&tally);
        for (unsigned status = MR_PASSED; status <= MR_DROPPED; status++)
            pipeline->final_tally.verdicts[status] += tally.verdicts[status];
        pipeline->final_requests += accepted;
        /* [seal] Tells the client that no more answers come. */
        mr_store_release(&client->post->is_over, true);
    }
}
