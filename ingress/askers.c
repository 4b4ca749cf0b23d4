#include "askers.h"

#include <search.h>
#include <stdlib.h>

#define FULL_QUEUE_BYTES (16U << 20)
#define LEAST_SWEEP_COUNT 256

/* ---- Clients ---- */

static int compare_ids(const void *left, const void *right)
{
    const struct mr_part *a = left, *b = right;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    return memcmp(a->data, b->data, a->size);
}

static void remove_client(struct mr_askers *askers, struct mr_router_client **link)
{
    struct mr_router_client *client = *link;
    *link = client->next;
    askers->client_count--;
    tdelete(client, &askers->tree, compare_ids);
    mr_outbox_close(&client->outbox);
    free(client);
}

/* A ROUTER is not told when a client leaves, so the idle are forgotten when the list has doubled.
 */
static void sweep(struct mr_askers *askers)
{
    for (struct mr_router_client **link = &askers->clients; *link;) {
        struct mr_router_client *client = *link;
        mr_outbox_close(&client->outbox);
        if (client->waiting || mr_outbox_pending(&client->outbox) || client->outbox.bytes)
            link = &client->next;
        else
            remove_client(askers, link);
    }
    askers->sweep_count = 2 * askers->client_count;
}

static struct mr_router_client *add_client(struct mr_askers *askers, struct mr_part id)
{
    if (askers->client_count >= mr_max(askers->sweep_count, LEAST_SWEEP_COUNT))
        sweep(askers);
    struct mr_router_client *client = mr_allocate_lines(sizeof *client + id.size);
    if (!client)
        return NULL;
    client->id = (struct mr_part){memcpy(client + 1, id.data, id.size), id.size};
    client->outbox.tally = &askers->tally;
    if (!tsearch(client, &askers->tree, compare_ids)) {
        free(client);
        return NULL;
    }
    client->next = askers->clients;
    askers->clients = client;
    askers->client_count++;
    return client;
}

int mr_askers_find(struct mr_askers *askers, struct mr_part id, struct mr_router_client **out)
{
    struct mr_router_client **found = tfind(&id, &askers->tree, compare_ids);
    *out = found ? *found : add_client(askers, id);
    return *out ? 0 : mr_fail(MR_ENOMEM, "no memory for a client");
}

uint64_t mr_askers_unsent(const struct mr_askers *askers)
{
    uint64_t count = 0;
    for (struct mr_router_client *client = askers->clients; client; client = client->next)
        count += mr_outbox_pending(&client->outbox);
    return count;
}

void mr_askers_free(struct mr_askers *askers)
{
    while (askers->clients)
        remove_client(askers, &askers->clients);
    free(askers->queue);
}

/* ---- The queue: each asker, then the size and the bytes of each part of its envelope ---- */

static int make_room(struct mr_askers *askers, size_t bytes)
{
    if (askers->tail + bytes <= askers->capacity)
        return 0;
    size_t used = askers->tail - askers->head, capacity = 2 * (used + bytes);
    if (capacity > askers->capacity) {
        uint8_t *queue = realloc(askers->queue, capacity);
        if (!queue)
            return mr_fail(MR_ENOMEM, "no memory for a request's envelope");
        askers->queue = queue;
        askers->capacity = capacity;
    }
    memmove(askers->queue, askers->queue + askers->head, used);
    askers->head = 0;
    askers->tail = used;
    return 0;
}

static void put(struct mr_askers *askers, const void *data, size_t size)
{
    memcpy(askers->queue + askers->tail, data, size);
    askers->tail += size;
}

static const void *take(struct mr_askers *askers, size_t size)
{
    askers->head += size;
    return askers->queue + askers->head - size;
}

int mr_askers_push(struct mr_askers *askers, const struct mr_asker *asker)
{
    const struct mr_part *parts = asker->envelope;
    size_t bytes = sizeof *asker;
    for (uint32_t i = 0; i < asker->envelope_parts; i++)
        bytes += sizeof parts[i].size + parts[i].size;
    int rc = make_room(askers, bytes);
    if (rc < 0)
        return rc;
    put(askers, asker, sizeof *asker);
    for (uint32_t i = 0; i < asker->envelope_parts; i++) {
        put(askers, &parts[i].size, sizeof parts[i].size);
        put(askers, parts[i].data, parts[i].size);
    }
    asker->client->waiting++;
    return 0;
}

struct mr_asker mr_askers_pop(struct mr_askers *askers)
{
    struct mr_asker asker;
    memcpy(&asker, take(askers, sizeof asker), sizeof asker);
    for (uint32_t i = 0; i < asker.envelope_parts; i++) {
        struct mr_part *part = &askers->envelope[i];
        memcpy(&part->size, take(askers, sizeof part->size), sizeof part->size);
        part->data = take(askers, part->size);
    }
    asker.envelope = askers->envelope;
    asker.client->waiting--;
    return asker;
}

bool mr_askers_have_outcome(const struct mr_askers *askers)
{
    struct mr_asker first = {0};
    if (askers->head < askers->tail)
        memcpy(&first, askers->queue + askers->head, sizeof first);
    return first.outcome != NULL;
}

bool mr_askers_are_full(const struct mr_askers *askers)
{
    return askers->tail - askers->head >= FULL_QUEUE_BYTES;
}
