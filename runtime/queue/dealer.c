#include "dealer.h"

#include <stdlib.h>

#define HAND_BYTES (128U << 10) /* a hand ends with the message that takes it past this */
#define MESSAGE_COST 256U       /* in bytes, for the work that does not depend on the size */

struct hand {
    uint32_t end; /* the low bits of the count of messages */
    uint32_t cost;
};

/* A device's unfinished hands, oldest first. There is room for one for each entry of the queue. */
struct backlog {
    uint32_t first, end;
    uint64_t cost;
};

struct mr_dealer {
    uint32_t turn;
    uint32_t page_at; /* where the latest page to be marked starts */
    struct backlog backlogs[MR_MAX_DEVICES];
    struct hand hands[];
};

int mr_dealer_make(struct mr_host_lane *lane)
{
    size_t hands = ((size_t)lane->shared.entry_mask + 1) * lane->device_count;
    lane->dealer = calloc(1, sizeof *lane->dealer + hands * sizeof(struct hand));
    return lane->dealer ? 0 : mr_fail(MR_ENOMEM, "no memory to deal a source's messages");
}

static struct hand *hand_at(const struct mr_host_lane *lane, uint32_t seat, uint32_t number)
{
    size_t mask = lane->shared.entry_mask;
    return &lane->dealer->hands[seat * (mask + 1) + (number & mask)];
}

static void forget_finished(const mr_writer *writer)
{
    const struct mr_host_lane *lane = &writer->lane;
    for (uint32_t seat = 0; seat < lane->device_count; seat++) {
        struct backlog *backlog = &lane->dealer->backlogs[seat];
        if (backlog->first == backlog->end)
            continue;
        uint32_t done = (uint32_t)mr_head_count(mr_lane_seat_head(lane, seat), writer->committed);
        for (; backlog->first != backlog->end; backlog->first++) {
            const struct hand *hand = hand_at(lane, seat, backlog->first);
            if ((int32_t)(done - hand->end) < 0)
                break;
            backlog->cost -= hand->cost;
        }
    }
}

/* Each queue starts its round at another device. */
static uint32_t least_loaded(const mr_writer *writer)
{
    const struct mr_dealer *dealer = writer->lane.dealer;
    uint32_t count = writer->lane.device_count, best = (dealer->turn + writer->index) % count;
    for (uint32_t i = 1, seat = best; i < count; i++) {
        seat = seat + 1 == count ? 0 : seat + 1;
        if (dealer->backlogs[seat].cost < dealer->backlogs[best].cost)
            best = seat;
    }
    return best;
}

static void charge(const mr_writer *writer, uint32_t seat, uint32_t cost)
{
    uint32_t count = writer->lane.device_count;
    writer->lane.dealer->backlogs[seat].cost += cost;
    writer->lane.dealer->turn = seat + 1 + count - writer->index % count;
}

uint32_t mr_dealer_propose(mr_writer *writer)
{
    forget_finished(writer);
    return least_loaded(writer);
}

void mr_dealer_confirm(mr_writer *writer, const struct mr_large *large)
{
    charge(writer, large->seat, large->size + MESSAGE_COST);
}

/* A producer may be reading the word of a page that is partly filled, so bits are only added to
 * that one. The [submit] that follows publishes them. */
static void mark_pages(const struct mr_host_lane *lane, uint32_t seat, uint32_t from, uint32_t to)
{
    for (uint32_t at = from - from % MR_PAGE_BYTES; (int32_t)(to - at) > 0; at += MR_PAGE_BYTES) {
        uint64_t *page = mr_lane_page(&lane->shared, at);
        uint64_t others = at == lane->dealer->page_at ? mr_load_relaxed(page) : 0;
        mr_store_relaxed(page, others | UINT64_C(1) << seat);
        lane->dealer->page_at = at;
    }
}

/* Stamps messages of the ring, from `first` to `limit` at most. */
static struct hand deal_from_ring(const mr_writer *writer, uint32_t seat, uint64_t first,
                                  uint64_t limit)
{
    uint32_t from = mr_writer_descriptor(writer, first)->at, to = from, cost = 0;
    uint64_t end = first;
    for (; end < limit && to - from < HAND_BYTES; end++) {
        struct mr_descriptor *message = mr_writer_descriptor(writer, end);
        if (message->large)
            break;
        message->seat = seat % MR_MAX_DEVICES;
        to = message->at + (uint32_t)mr_padded(message->size);
        cost += message->size + MESSAGE_COST;
    }
    mark_pages(&writer->lane, seat, from, to);
    charge(writer, seat, cost);
    return (struct hand){(uint32_t)end, cost};
}

/* Returns where the next hand starts. */
static uint64_t deal_hand(const mr_writer *writer, uint64_t first, uint64_t limit)
{
    const struct mr_host_lane *lane = &writer->lane;
    struct mr_descriptor *message = mr_writer_descriptor(writer, first);
    uint32_t seat =
        message->large ? lane->shared.larges[message->room_at].seat : least_loaded(writer);
    struct hand hand = {(uint32_t)first + 1, message->size + MESSAGE_COST};
    message->seat = seat % MR_MAX_DEVICES;
    if (!message->large)
        hand = deal_from_ring(writer, seat, first, limit);
    *hand_at(lane, seat, lane->dealer->backlogs[seat].end++) = hand;
    return first + (hand.end - (uint32_t)first);
}

/* Nothing tells how long a small message will take, so even a short burst is shared out. */
void mr_deal(mr_writer *writer)
{
    uint64_t end = writer->next.sequence;
    uint64_t share = mr_max((end - writer->committed) / writer->lane.device_count, 1);
    forget_finished(writer);
    for (uint64_t first = writer->committed; first < end;)
        first = deal_hand(writer, first, mr_min(first + share, end));
}
