/* Reservations that shrink, or are given up. */
#include "support.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#define MOST 12

static void one_short_datagram_in_four_slots_is_one_short_message(void **state)
{
    (void)state;
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends), 0);
    struct rig rig = rig_start((struct mr_options){0}, "", 0);
    struct iovec buffers[4];
    struct mmsghdr headers[4] = {0};
    for (int i = 0; i < 4; i++) {
        buffers[i].iov_len = 2048;
        headers[i].msg_hdr = (struct msghdr){.msg_iov = &buffers[i], .msg_iovlen = 1};
        ok(mr_writer_reserve(rig.writer, 2048, 0, &buffers[i].iov_base, WAIT_MS));
    }
    assert_int_equal(send(ends[1], "short", 5, 0), 5);
    assert_int_equal(recvmmsg(ends[0], headers, 4, MSG_WAITFORONE, NULL), 1);
    const struct mr_message filled = {buffers->iov_base, headers->msg_len, .tag = 7, .time_ns = 9};
    assert_int_equal(mr_writer_commit_filled(rig.writer, &filled, 1), 1);
    struct mr_message got = borrow_one(rig.reader);
    assert_true(got.size == 5 && got.tag == 7 && got.time_ns == 9);
    assert_memory_equal(got.data, "short", 5);
    assert_int_equal(rig_end(rig).accepted, 1);
    close(ends[0]);
    close(ends[1]);
}

static void full_messages_stay_where_they_are(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "", 0);
    struct mr_message filled[MOST];
    for (int i = 0; i < MOST; i++) {
        void *data;
        ok(mr_writer_reserve(rig.writer, 2048, 0, &data, WAIT_MS));
        filled[i] = (struct mr_message){memset(data, i, 1500), 1500, .tag = 0};
    }
    assert_int_equal(mr_writer_commit_filled(rig.writer, filled, MOST), MOST);
    for (int i = 0; i < MOST; i++)
        assert_ptr_equal(borrow_one(rig.reader).data, filled[i].data);
    rig_end(rig);
}

static void a_message_that_is_no_reservation_is_refused_and_nothing_is_lost(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "", 0);
    void *first, *second;
    ok(mr_writer_reserve(rig.writer, 4, 0, &first, WAIT_MS));
    ok(mr_writer_reserve(rig.writer, 4, 0, &second, WAIT_MS));
    const struct mr_message both[] = {{memcpy(first, "abcd", 4), 4, .tag = 0},
                                      {memcpy(second, "efgh", 4), 4, .tag = 0}};
    const struct mr_message swapped[] = {both[1], both[0]}, grown = {first, 5, .tag = 0};
    assert_fails(mr_writer_commit_filled(rig.writer, swapped, 2), MR_EINVAL, "message 1 is not");
    assert_fails(mr_writer_commit_filled(rig.writer, &grown, 1), MR_EINVAL, "message 0 is not");
    assert_int_equal(mr_writer_commit_filled(rig.writer, both, 2), 2);
    assert_memory_equal(borrow_one(rig.reader).data, "abcd", 4);
    assert_memory_equal(borrow_one(rig.reader).data, "efgh", 4);
    ok(mr_writer_reserve(rig.writer, 4, 0, &first, WAIT_MS));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    assert_int_equal(mr_writer_commit_filled(rig.writer, NULL, 0), MR_ECLOSED);
    assert_int_equal(rig_end(rig).accepted, 2);
}

static void space_that_is_given_up_makes_the_descriptor_ready(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 4096}, "", 0);
    struct pollfd writer = {ok(mr_writer_fd(rig.writer)), POLLIN, 0};
    for (void *data; mr_writer_reserve(rig.writer, 500, 0, &data, 0) == 0;)
        continue;
    assert_int_equal(poll(&writer, 1, 0), 0);
    assert_int_equal(mr_writer_commit_filled(rig.writer, NULL, 0), 0);
    assert_int_equal(poll(&writer, 1, 0), 1);
    rig_end(rig);
}

/* Reserves several, and fills some of them in part. Returns how many. */
static size_t fill_some(mr_writer *writer, size_t most_bytes, uint64_t *random,
                        struct mr_message filled[MOST])
{
    size_t count = 0;
    for (uint64_t left = 1 + next_random(random) % MOST; left; left--) {
        uint64_t draw = next_random(random) >> 8;
        size_t size = draw / 8 % (draw % 8 ? 700 : most_bytes);
        void *data;
        int rc = mr_writer_reserve(writer, size, 0, &data, WAIT_MS);
        if (rc == MR_EAGAIN)
            break;
        ok(rc);
        draw = next_random(random) >> 8;
        if (draw % 4 == 0)
            continue;
        size -= draw % 4 == 1 ? 0 : draw / 4 % (size + 1);
        fill_random(data, size, draw);
        filled[count++] = (struct mr_message){data, size, .tag = draw};
    }
    return count;
}

static void check_random_commits(struct rig rig, size_t most_bytes, int add)
{
    uint8_t *expected = malloc(most_bytes);
    uint64_t random = 5, accepted = 0;
    for (int round = 0; round < 600 / SLOWNESS; round++) {
        struct mr_message filled[MOST];
        size_t count = fill_some(rig.writer, most_bytes, &random, filled);
        assert_int_equal(mr_writer_commit_filled(rig.writer, filled, count), count);
        for (size_t i = 0; i < count; i++) {
            struct mr_message got = borrow_one(rig.reader);
            assert_true(got.sequence == accepted++ && got.tag == filled[i].tag);
            assert_int_equal(got.size, filled[i].size);
            fill_random(expected, got.size, got.tag);
            for (size_t at = 0; at < got.size; at++)
                expected[at] = (uint8_t)(expected[at] + add);
            assert_true(memcmp(got.data, expected, got.size) == 0);
            mr_reader_release(rig.reader);
        }
    }
    assert_int_equal(rig_end(rig).passed, accepted);
    free(expected);
}

/* The pool is small, so that space which was not given back would soon stop the stream. */
static void any_mix_comes_back_whole_through_every_wrap_and_the_pool(void **state)
{
    (void)state;
    struct mr_options options = {.ring_bytes = 16384, .memory_bytes = 262144};
    check_random_commits(rig_start(options, "", 0), 20000, 0);
    check_random_commits(rig_start(options, "scramble", 0), 20000, 1);
    options.device = is_cuda() ? "0,0" : "0,1";
    check_random_commits(rig_start(options, "scramble", 0), 20000, 1);
}

static void an_attached_writer_can_do_the_same(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "scramble", "");
    check_random_commits(attach(20000, 0), 20000, 1);
    server_end(server);
}

int test_reservations_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_short_datagram_in_four_slots_is_one_short_message),
        cmocka_unit_test(full_messages_stay_where_they_are),
        cmocka_unit_test(a_message_that_is_no_reservation_is_refused_and_nothing_is_lost),
        cmocka_unit_test(space_that_is_given_up_makes_the_descriptor_ready),
        cmocka_unit_test(any_mix_comes_back_whole_through_every_wrap_and_the_pool),
        cmocka_unit_test(an_attached_writer_can_do_the_same),
    };
    return run_on_backend(tests);
}
