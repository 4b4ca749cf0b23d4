/* The ZeroMQ peers. They know nothing of being killed. */
#include "content.h"

#include <errno.h>
#include <unistd.h>
#include <zmq.h>

#define NAP_EVERY 256 /* messages; most of a small machine is left to the streamer */

static void *connect_to(const char *endpoint, int type)
{
    const int hwm = PEER_HWM;
    void *context = zmq_ctx_new(), *socket = context ? zmq_socket(context, type) : NULL;
    if (!socket || zmq_setsockopt(socket, ZMQ_SNDHWM, &hwm, sizeof hwm) < 0 ||
        zmq_setsockopt(socket, ZMQ_RCVHWM, &hwm, sizeof hwm) < 0 ||
        zmq_connect(socket, endpoint) < 0)
        fail("a peer cannot connect to %s: %s", endpoint, zmq_strerror(errno));
    return socket;
}

static void send_part(void *socket, struct mr_part part, bool has_more)
{
    while (zmq_send(socket, part.data, part.size, has_more ? ZMQ_SNDMORE : 0) < 0)
        if (errno != EINTR)
            fail("the sender cannot send: %s", zmq_strerror(errno));
}

static void send_message(void *socket, uint64_t id)
{
    struct content content;
    content_of(id, &content);
    send_part(socket, (struct mr_part){&id, sizeof id}, true);
    for (uint32_t i = 0; i < content.part_count; i++)
        send_part(socket, content.parts[i], i + 1 < content.part_count);
}

int run_sender(uint64_t life)
{
    void *socket = connect_to(plan.inlet, ZMQ_PUSH);
    uint64_t id = FIRST_ID(life);
    while (!board->should_sender_rest) {
        if (!board->is_hushed)
            send_message(socket, id++);
        if (board->is_hushed || id % NAP_EVERY == 0)
            nap_us(1000);
    }
    board->sender_end = id;
    for (;;)
        pause();
}

static uint32_t receive_message(void *socket, zmq_msg_t *frames, struct mr_part *parts)
{
    for (uint32_t i = 0; i <= MOST_PARTS; i++) {
        while (zmq_msg_recv(&frames[i], socket, 0) < 0)
            if (errno != EINTR)
                fail("the receiver cannot receive: %s", zmq_strerror(errno));
        parts[i] = (struct mr_part){zmq_msg_data(&frames[i]), zmq_msg_size(&frames[i])};
        if (!zmq_msg_more(&frames[i]))
            return i + 1;
    }
    fail("the receiver got a message of too many parts");
}

/* There may be gaps, since what was on its way to a killed receiver has gone with it. */
static void check_relayed(const struct mr_part *parts, uint32_t part_count)
{
    uint64_t id = content_id_in(parts, part_count);
    _Atomic uint64_t *least = &board->relayed[AUTHOR_OF(id) % LIVES];
    if (id < *least)
        fail("the receiver got " ID_FORMAT " twice or late", ID_WORDS(id));
    struct content content;
    content_of(id, &content);
    uint64_t version = content_check(id, &content, parts + 1, part_count - 1);
    if (version < board->received_version)
        fail("the receiver saw the version go back at " ID_FORMAT, ID_WORDS(id));
    *least = id + 1;
    board->received_version = version;
    board->received++;
}

int run_receiver(void)
{
    void *socket = connect_to(plan.outlet, ZMQ_PULL);
    zmq_msg_t frames[MOST_PARTS + 1];
    struct mr_part parts[MOST_PARTS + 1];
    for (int i = 0; i <= MOST_PARTS; i++)
        zmq_msg_init(&frames[i]);
    for (;;)
        check_relayed(parts, receive_message(socket, frames, parts));
}
