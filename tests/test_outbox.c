/* What an outbox counts. The test is the peer, so it decides when libzmq is
 * done with each. */
#include "support.h"

#include <transport/zeromq/outbox.h>

#include <stdlib.h>

#define SHORT_BYTES 100
#define MESSAGES 1024

struct pair {
    struct mr_socket socket;
    struct mr_outbox outbox;
    void *peer;
};

static uint8_t pattern[8192];

/* The socket does not say that it is inproc, so frames are lent as they are to tcp. */
static struct pair *pair_open(void)
{
    struct pair *pair = mr_allocate_lines(sizeof *pair);
    pair->socket.context = zmq_ctx_new();
    pair->socket.handle = zmq_socket(pair->socket.context, ZMQ_PUSH);
    pair->peer = zmq_socket(pair->socket.context, ZMQ_PULL);
    ok(mr_socket_set_int(&pair->socket, ZMQ_SNDHWM, 0));
    assert_int_equal(zmq_bind(pair->socket.handle, "inproc://pair"), 0);
    return pair;
}

static void pair_close(struct pair *pair)
{
    zmq_close(pair->peer);
    mr_socket_close(&pair->socket, 0);
    mr_outbox_close(&pair->outbox);
    assert_int_equal(pair->outbox.bytes, 0);
    free(pair);
}

static struct pair *connected_pair(void)
{
    struct pair *pair = pair_open();
    assert_int_equal(zmq_connect(pair->peer, "inproc://pair"), 0);
    assert_true(mr_socket_events(&pair->socket) & ZMQ_POLLOUT);
    return pair;
}

static int send_one(struct pair *pair, size_t number, size_t size)
{
    const struct mr_part part = {pattern + number, size};
    return mr_outbox_send(&pair->outbox, &pair->socket, &part, 1, true);
}

static void receive_one(struct pair *pair, size_t number, size_t size)
{
    uint8_t body[sizeof pattern];
    assert_int_equal(zmq_recv(pair->peer, body, sizeof body, 0), size);
    assert_memory_equal(body, pattern + number, size);
}

static void the_count_is_exact_however_far_the_peer_is_behind(void **state)
{
    (void)state;
    const size_t count = 3 * (size_t)MESSAGES;
    for (size_t behind = 0; behind < count; behind = 7 * behind + 1) {
        struct pair *pair = connected_pair();
        for (size_t i = 0; i < count; i++) {
            assert_int_equal(send_one(pair, i, SHORT_BYTES), 1);
            if (i >= behind)
                receive_one(pair, i - behind, SHORT_BYTES);
        }
        assert_int_equal(mr_outbox_pending(&pair->outbox), behind);
        pair_close(pair);
    }
}

static void a_refused_message_is_never_on_its_way(void **state)
{
    (void)state;
    struct pair *pair = pair_open();
    assert_int_equal(send_one(pair, 0, SHORT_BYTES), 0);
    assert_int_equal(mr_outbox_pending(&pair->outbox), 0);
    pair_close(pair);
}

static void short_messages_keep_no_memory_of_longer_ones(void **state)
{
    (void)state;
    struct pair *pair = connected_pair();
    for (size_t i = 0; i < MESSAGES; i++) {
        size_t size = i % 2 ? SHORT_BYTES : sizeof pattern / 2;
        assert_int_equal(send_one(pair, i, size), 1);
        receive_one(pair, i, size);
        assert_true(pair->outbox.bytes < MIB / 4);
    }
    pair_close(pair);
}

int test_outbox_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_count_is_exact_however_far_the_peer_is_behind),
        cmocka_unit_test(a_refused_message_is_never_on_its_way),
        cmocka_unit_test(short_messages_keep_no_memory_of_longer_ones),
    };
    fill_random(pattern, sizeof pattern, 1);
    return run_on_backend(tests);
}
