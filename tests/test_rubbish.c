/* A guest that keeps to no rule, beside one that does. */
#include "support.h"

#include <runtime/pipeline/pipeline.h>

#include <kernels/express.h>
#include <kernels/room.h>

#include <poll.h>
#include <unistd.h>

#define RING_BYTES 65536

/* It has no library behind it, only the socket and the memory. */
struct vandal {
    int fd, memory_fd;
    struct mr_reply welcome;
    struct mr_region region;
    struct mr_lane lane;
    uint64_t random, odds, sequence;
    uint32_t at, room_at, lap;
};

static int say_hello(struct vandal *vandal, struct mr_hello hello, size_t size)
{
    struct sockaddr_un address;
    int fds[MR_WIRE_FDS] = {-1, -1};
    ok(mr_wire_address(strchr(socket_spec(), '/'), &address));
    vandal->fd = ok(mr_wire_connect(&address, 60 * MR_SECOND));
    assert_true(mr_wire_send(vandal->fd, &hello, size, NULL));
    assert_true(mr_poll_until(vandal->fd, POLLIN, -1, mr_deadline_ns(WAIT_MS)));
    ok(mr_wire_receive(vandal->fd, &vandal->welcome, sizeof vandal->welcome, fds));
    vandal->memory_fd = fds[0];
    return vandal->welcome.failure;
}

static void break_in(struct vandal *vandal, uint64_t seed)
{
    const struct mr_hello hello = {{MR_WIRE_MAGIC, MR_LAYOUT_VERSION}, MR_WANTS_LANE, 1000};
    *vandal = (struct vandal){.random = seed, .odds = 8U << seed % 8};
    assert_int_equal(say_hello(vandal, hello, sizeof hello), 0);
    assert_int_equal(vandal->lane.ring_bytes = vandal->welcome.ring_bytes, RING_BYTES);
    struct mr_lane_sizes sizes = mr_lane_measure(RING_BYTES, &vandal->welcome.chain, false, 1);
    ok(mr_region_map(vandal->memory_fd, MR_PORCH_BYTES + sizes.host_bytes, &vandal->region));
    mr_lane_lay_out(&vandal->lane, sizes, (uint8_t *)vandal->region.memory + MR_PORCH_BYTES, NULL);
}

static void slip_out(struct vandal *vandal)
{
    mr_wire_hang_up(&vandal->fd);
    close(vandal->memory_fd);
    mr_region_unmap(&vandal->region);
}

/* Mostly the truth, so that the rubbish gets past the first checks. */
static uint64_t fib(struct vandal *vandal, uint64_t truth)
{
    uint64_t random = next_random(&vandal->random), lie = next_random(&vandal->random);
    const uint64_t lies[] = {lie, truth ^ UINT64_C(1) << lie % 64, truth + 16, truth - 16, 0};
    return random % vandal->odds ? truth : lies[random / vandal->odds % COUNT_OF(lies)];
}

static uint32_t take(uint32_t *at, uint64_t bytes)
{
    uint32_t start = *at % RING_BYTES + bytes > RING_BYTES ? (*at | (RING_BYTES - 1)) + 1 : *at;
    *at = start + (uint32_t)bytes;
    return start;
}

static void forge_express(struct vandal *vandal, const struct mr_descriptor *message)
{
    const struct mr_express express = {message->tag,  0,
                                       message->at,   message->room_at,
                                       message->size, {{0, message->size}, 0, 1, MR_PASS, 0}};
    uint64_t words[MR_BELL_WORDS];
    vandal->lap = mr_express_next_lap(vandal->lap);
    for (size_t i = 0; i < MR_BELL_WORDS; i++)
        words[i] = vandal->random << 8 | vandal->lap;
    mr_express_write_header(&express, vandal->lap, words);
    for (size_t i = 1; i < MR_BELL_WORDS; i++)
        mr_store_relaxed(&vandal->lane.host_bells->words[i],
                         i < MR_EXPRESS_FIRST_PAYLOAD ? fib(vandal, words[i]) : words[i]);
}

static void forge_message(struct vandal *vandal, bool is_express)
{
    const struct mr_lane *lane = &vandal->lane;
    uint32_t parts = is_express ? 1 : 1 + next_random(&vandal->random) % 3;
    uint32_t each = 16 * (next_random(&vandal->random) % 12), first = parts > 1 ? 8 * parts : 0;
    first = (uint32_t)mr_padded(first);
    uint32_t size = first + parts * each, at = take(&vandal->at, size);
    uint32_t room_at = take(&vandal->room_at, mr_room_bytes(&vandal->welcome.chain, size, parts));
    struct mr_span *table = (struct mr_span *)(lane->host_bytes + at % RING_BYTES);
    for (uint32_t i = 0; parts > 1 && i < parts; i++)
        table[i] =
            (struct mr_span){(uint32_t)fib(vandal, first + i * each),
                             (uint32_t)fib(vandal, each | (i + 1 < parts ? 0 : MR_LAST_PART))};
    struct mr_descriptor message = {.tag = vandal->random,
                                    .at = (uint32_t)fib(vandal, at),
                                    .size = (uint32_t)fib(vandal, size),
                                    .room_at = (uint32_t)fib(vandal, room_at),
                                    .parts = fib(vandal, parts) & 0x7ffffff,
                                    .large = fib(vandal, 0) & 1};
    lane->descriptors[vandal->sequence++ & lane->entry_mask] = message;
    if (is_express)
        forge_express(vandal, &message);
}

/* It does not wait for space, and rewrites what it has already published. */
static void vandalise(struct vandal *vandal, bool is_express)
{
    for (uint64_t i = is_express ? 0 : next_random(&vandal->random) % 40; i + 1; i--)
        forge_message(vandal, is_express);
    mr_store_release(&vandal->lane.host_bells->words[0],
                     fib(vandal, mr_head_make(vandal->lap, 0, vandal->sequence, vandal->at)));
    ((struct mr_porch *)vandal->region.memory)->accepted = fib(vandal, vandal->sequence);
    if (fib(vandal, 0))
        fill_random(vandal->region.memory, vandal->region.bytes, vandal->random);
}

static void rubbish_harms_only_its_writer(void **state)
{
    (void)state;
    for (uint32_t width = 1; width <= 4; width *= 4) {
        struct mr_options options = {.cpu_width = width, .idle_us = MR_OFF};
        struct rig own = rig_make(options, "scramble ordinal scramble,part=0", 0);
        ok(mr_serve_open(own.pipeline, socket_spec()));
        ok(mr_pipeline_start(own.pipeline));
        struct rig steady = guest_start(100, 0);
        uint64_t sent = 0, seeds = 64 / width / SLOWNESS;
        for (uint64_t seed = 0; seed < seeds; seed++) {
            struct vandal vandal;
            break_in(&vandal, seed);
            for (int round = 0; round < 8; round++, sent++) {
                vandalise(&vandal, seed % 3 && round < 5);
                ok(mr_writer_send(steady.writer, "HAL", 3, WAIT_MS));
                struct mr_message answer = borrow_one(steady.reader);
                assert_memory_equal(answer.parts[0].data, "JCN", 3);
                assert_memory_equal(answer.data, &sent, sizeof sent);
                mr_reader_release(steady.reader);
            }
            slip_out(&vandal);
        }
        await_guests(own.pipeline, 1);
        assert_int_equal(rig_end(steady).passed, sent);
        assert_true(rig_end(own).passed > sent); /* so some of the forgeries got in */
    }
}

static void a_guest_that_is_barred_is_told_and_cut_off(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "scramble", "");
    struct vandal vandal;
    struct mr_notice notice;
    break_in(&vandal, 0);
    assert_int_equal(ftruncate(vandal.memory_fd, 4096), -1);
    vandal.lane.descriptors[0] = (struct mr_descriptor){.size = 2 * RING_BYTES, .parts = 1};
    mr_store_release(&vandal.lane.host_bells->words[0], mr_head_make(0, 0, 1, 16));
    ((struct mr_porch *)vandal.region.memory)->accepted = 1;
    assert_true(mr_poll_until(vandal.fd, POLLIN, -1, mr_deadline_ns(WAIT_MS)));
    ok(mr_wire_receive(vandal.fd, &notice, sizeof notice, NULL));
    assert_non_null(strstr(notice.text, "rubbish"));
    await_guests(server, 0);
    slip_out(&vandal);
    assert_int_equal(rig_end((struct rig){.pipeline = server}).accepted, 0);
}

static void a_false_claim_does_not_fail_the_drain(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){.stop_timeout_ms = 3000}, "pass", "");
    struct vandal vandal;
    break_in(&vandal, 0);
    ((struct mr_porch *)vandal.region.memory)->accepted = UINT64_C(1) << 40;
    mr_pipeline_stop(server, MR_DRAIN);
    while (mr_pipeline_wait(server, 1) == MR_EAGAIN) { /* it ignores the close, too */
        uint64_t answered = mr_load_acquire(vandal.lane.host_bells[1].words);
        vandal.sequence += mr_head_messages_past(answered, vandal.sequence) == 0;
        vandal.lane.descriptors[(vandal.sequence - 1) & vandal.lane.entry_mask].parts = 1;
        mr_store_release(vandal.lane.host_bells->words, mr_head_make(0, 0, vandal.sequence, 0));
    }
    struct mr_counters counts = rig_end((struct rig){.pipeline = server});
    assert_true(counts.passed > 0 && counts.passed == counts.accepted);
    slip_out(&vandal);
}

static void strangers_are_refused_and_silent_ones_keep_nobody_out(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "pass", "");
    const struct mr_hello hellos[] = {{{MR_WIRE_MAGIC, MR_LAYOUT_VERSION + 1}, MR_WANTS_LANE, 0},
                                      {{0, MR_LAYOUT_VERSION}, MR_WANTS_LANE, 0}};
    for (size_t i = 0; i < COUNT_OF(hellos); i++) {
        struct vandal vandal = {0};
        assert_int_equal(say_hello(&vandal, hellos[i], sizeof *hellos - 8 * i), MR_EINVAL);
        assert_non_null(strstr(vandal.welcome.text, i ? "protocol" : "rebuild"));
        assert_int_equal(vandal.memory_fd, -1);
        mr_wire_hang_up(&vandal.fd);
    }
    struct sockaddr_un address;
    int silent[200];
    ok(mr_wire_address(strchr(socket_spec(), '/'), &address));
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = ok(mr_wire_connect(&address, 60 * MR_SECOND));
    struct rig guest = guest_start(100, 0);
    round_trip(guest, "in", 0);
    rig_end(guest);
    rig_end((struct rig){.pipeline = server});
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        close(silent[i]);
}

int test_rubbish_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rubbish_harms_only_its_writer),
        cmocka_unit_test(a_guest_that_is_barred_is_told_and_cut_off),
        cmocka_unit_test(a_false_claim_does_not_fail_the_drain),
        cmocka_unit_test(strangers_are_refused_and_silent_ones_keep_nobody_out),
    };
    return run_on_backend(tests);
}
