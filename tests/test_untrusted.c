/* An shm client that keeps to no rule, beside one that does. */
#include "support.h"

#include <runtime/pipeline/pipeline.h>
#include <runtime/queue/queue.h>
#include <runtime/queue/sentinel.h>

#include <kernels/bound.h>

#include <errno.h>
#include <poll.h>
#include <unistd.h>

/* It has no library behind it, only the socket and the memory. */
struct forger {
    int fd, memory_fd;
    struct mr_reply reply;
    struct mr_region region;
    struct mr_source_header *header;
    struct mr_queue_view queue;
    struct mr_position next;
    uint32_t slot;
    uint64_t random;
    uint64_t odds; /* against a lie, or 0 for never */
};

static int say_hello(struct forger *forger, struct mr_hello hello, size_t size)
{
    struct sockaddr_un address;
    int fds[MR_WIRE_FDS] = {-1, -1};
    ok(mr_wire_address(strchr(socket_spec(), '/'), &address));
    forger->fd = ok(mr_wire_connect(&address, 60 * MR_SECOND));
    assert_true(mr_wire_send(forger->fd, &hello, size, NULL));
    assert_true(mr_poll_until(forger->fd, POLLIN, -1, mr_deadline_ns(WAIT_MS)));
    ok(mr_wire_receive(forger->fd, &forger->reply, sizeof forger->reply, fds));
    forger->memory_fd = fds[0];
    return forger->reply.failure;
}

static void forger_open(struct forger *forger, uint64_t seed, uint64_t odds)
{
    const struct mr_hello hello = {
        {MR_WIRE_MAGIC, MR_LAYOUT_VERSION}, .wants_queue = true, .max_bytes = 1000};
    *forger = (struct forger){.random = seed, .odds = odds};
    assert_int_equal(say_hello(forger, hello, sizeof hello), 0);
    struct mr_queue_shape shape =
        mr_queue_shape(forger->reply.ring_bytes, &forger->reply.chain, false);
    ok(mr_region_map(forger->memory_fd, MR_HEADER_BYTES + mr_queue_host_bytes(shape),
                     &forger->region));
    forger->header = forger->region.memory;
    mr_queue_lay_out_host(&forger->queue, shape, (uint8_t *)forger->header + MR_HEADER_BYTES);
    for (uint32_t i = 0; i < MR_SUBMISSION_SLOTS; i++)
        mr_submission_slot_clear(&forger->queue.slots[i], MR_INLINE_VECTORS);
}

static void forger_close(struct forger *forger)
{
    mr_wire_hang_up(&forger->fd);
    close(forger->memory_fd);
    mr_region_unmap(&forger->region);
}

/* Mostly the truth, so that the rubbish gets past the first checks. */
static uint64_t fib(struct forger *forger, uint64_t truth)
{
    uint64_t random = next_random(&forger->random), lie = next_random(&forger->random);
    const uint64_t lies[] = {
        lie, truth ^ UINT64_C(1) << lie % 64, truth + 16, truth - 16, 0, UINT64_MAX, MR_SENTINEL};
    if (!forger->odds || random % forger->odds)
        return truth;
    return lies[random / forger->odds % COUNT_OF(lies)];
}

static uint32_t take(uint32_t ring_bytes, uint32_t *at, uint64_t bytes)
{
    uint32_t start = *at % ring_bytes + bytes > ring_bytes ? (*at | (ring_bytes - 1)) + 1 : *at;
    *at = start + (uint32_t)bytes;
    return start;
}

static struct mr_descriptor *forge_message(struct forger *forger)
{
    const struct mr_queue_view *queue = &forger->queue;
    uint32_t parts = 1 + next_random(&forger->random) % 3;
    uint32_t each = 16 * (next_random(&forger->random) % 12);
    uint32_t first = parts > 1 ? (uint32_t)mr_padded(parts * sizeof(struct mr_span)) : 0;
    uint32_t size = first + parts * each, at = take(queue->ring_bytes, &forger->next.at, size);
    uint32_t output_at = take(queue->ring_bytes, &forger->next.output_at,
                              mr_output_bytes(&forger->reply.chain, size, parts, 0));
    struct mr_span *table = (struct mr_span *)(queue->host_bytes + at % queue->ring_bytes);
    for (uint32_t i = 0; parts > 1 && i < parts; i++) {
        table[i].at = (uint32_t)fib(forger, first + i * each);
        table[i].size = (uint32_t)fib(forger, each | (i + 1 < parts ? 0 : MR_LAST_PART));
    }
    struct mr_descriptor *message = &queue->descriptors[forger->next.index++ & queue->entry_mask];
    message->tag = fib(forger, 0);
    message->at = (uint32_t)fib(forger, at);
    message->size = (uint32_t)fib(forger, size);
    message->output_at = (uint32_t)fib(forger, output_at);
    message->parts = fib(forger, parts) & 0x1ffff;
    message->is_pooled = fib(forger, 0) & 1;
    message->eager_at = fib(forger, 0) & 0x3fff;
    return message;
}

static void ring(struct forger *forger, uint32_t slot, uint32_t vectors)
{
    struct mr_submission_slot *to = &forger->queue.slots[slot];
    forger->header->accepted = fib(forger, forger->next.index);
    mr_store_relaxed(&to->hint, fib(forger, mr_hint_make(forger->next.at, vectors)));
    mr_store_release(&to->doorbell,
                     fib(forger, mr_doorbell_make(forger->next.index, forger->slot)));
}

/* Its copy in the slot need not agree with the rings. */
static void forge_lone_message(struct forger *forger)
{
    const struct mr_descriptor *message = forge_message(forger);
    uint32_t slot = forger->slot, vectors = 2 + (uint32_t)mr_min(message->size / 16, 100);
    const struct mr_inline copy = {(uint8_t)vectors, 1, 0, (uint32_t)forger->next.index - 1};
    uint64_t words[2 + 2 * MR_INLINE_VECTORS] = {0};
    memcpy(words, &copy, sizeof copy);
    memcpy(words + 2, message, sizeof *message);
    uint64_t *to = (uint64_t *)&forger->queue.slots[slot].copy;
    for (uint32_t i = 0; i < 2 + 2 * vectors; i++)
        mr_store_relaxed(&to[i], fib(forger, words[i]));
    forger->slot = (slot + 1) % MR_SUBMISSION_SLOTS;
    ring(forger, slot, 2 + vectors);
}

static void forge_burst(struct forger *forger, uint64_t count)
{
    while (count--)
        forge_message(forger);
    ring(forger, forger->slot, 0);
}

/* It does not wait for space, and rewrites what it has already published. */
static void misbehave(struct forger *forger, uint64_t seed, int round)
{
    if (seed % 3 && round < 5)
        forge_lone_message(forger);
    else
        forge_burst(forger, 1 + next_random(&forger->random) % 40);
    if (round == 6 && seed % 2)
        fill_random(forger->region.memory, forger->region.bytes, forger->random);
}

static void check_rubbish_beside(struct mr_options options, uint64_t first_seed, uint64_t seeds)
{
    struct rig own = rig_make(options, "scramble ordinal scramble,part=0", 0);
    ok(mr_serve_open(own.pipeline, socket_spec()));
    ok(mr_pipeline_start(own.pipeline));
    struct rig steady = attach(100, 0);
    uint64_t sent = 0;
    for (uint64_t seed = first_seed; seed < first_seed + seeds; seed++) {
        struct forger forger;
        forger_open(&forger, seed, 8U << seed / 2 % 8);
        for (int round = 0; round < 8; round++, sent++) {
            misbehave(&forger, seed, round);
            ok(mr_writer_send(steady.writer, "HAL", 3, WAIT_MS));
            struct mr_message answer = borrow_one(steady.reader);
            assert_memory_equal(answer.parts[0].data, "JCN", 3);
            assert_memory_equal(answer.data, &sent, sizeof sent);
            mr_reader_release(steady.reader);
        }
        forger_close(&forger);
    }
    await_sessions(own.pipeline, 1);
    assert_int_equal(rig_end(steady).passed, sent);
    assert_true(rig_end(own).passed > sent); /* so some of the forgeries got in */
}

static void rubbish_harms_only_its_writer(void **state)
{
    (void)state;
    check_rubbish_beside((struct mr_options){.idle_us = MR_OFF}, 0, 64 / SLOWNESS);
    check_rubbish_beside((struct mr_options){.cpu_width = 4, .idle_us = MR_OFF}, 64, 16 / SLOWNESS);
}

/* Random words are never a sound batch, so the server's counts can be told to the message. */
static void rubbish_in_all_of_a_clients_memory_leaves_the_counts_exact(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){.idle_us = MR_OFF}, "scramble", "");
    struct rig steady = attach(300, 0);
    uint64_t sent = 0, forged = 0;
    for (uint64_t seed = 0; seed < 16 / SLOWNESS; seed++) {
        struct forger forger;
        forger_open(&forger, seed, 0);
        forge_burst(&forger, seed);
        forged += seed;
        AWAIT(counters_of(server).passed == sent + forged);
        for (int round = 0; round < 3; round++, sent += 20) {
            fill_random(forger.region.memory, forger.region.bytes, next_random(&forger.random));
            stream_numbered(steady, 20, 300, 1);
        }
        forger_close(&forger);
    }
    await_sessions(server, 1);
    assert_int_equal(rig_end(steady).passed, sent);
    struct mr_counters counts = server_end(server);
    assert_int_equal(counts.passed, sent + forged);
    assert_int_equal(counts.accepted, sent + forged);
}

static void expect_to_be_barred(mr_pipeline *server, struct forger *forger)
{
    struct mr_notice notice;
    ring(forger, 0, 0);
    assert_true(mr_wire_send(forger->fd, &(struct mr_notice){.kind = MR_NOTICE_WAKE},
                             offsetof(struct mr_notice, text), NULL) ||
                errno == EPIPE);
    assert_true(mr_poll_until(forger->fd, POLLIN, -1, mr_deadline_ns(WAIT_MS)));
    AWAIT(mr_wire_receive(forger->fd, &notice, sizeof notice, NULL) > 0);
    assert_non_null(strstr(notice.text, "invalid entries"));
    await_sessions(server, 0);
    forger_close(forger);
    assert_int_equal(server_end(server).accepted, 0);
}

static void a_client_that_is_barred_is_told_and_cut_off(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "scramble", "");
    struct forger forger;
    forger_open(&forger, 0, 0);
    assert_int_equal(ftruncate(forger.memory_fd, 4096), -1);
    forge_message(&forger)->size = 2 * forger.queue.ring_bytes;
    expect_to_be_barred(server, &forger);
}

static void a_client_of_filters_cannot_name_an_output_buffer(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "pass", "");
    struct forger forger;
    forger_open(&forger, 0, 0);
    forge_message(&forger)->output_at = 4096;
    expect_to_be_barred(server, &forger);
}

static bool is_answered(const struct forger *forger)
{
    uint64_t last = forger->next.index - 1;
    const struct mr_queue_view *queue = &forger->queue;
    struct mr_vector words = mr_poll_vector(&queue->completions[last & queue->entry_mask]);
    return mr_completion_has_arrived(words, last, queue->entry_mask);
}

static void a_false_claim_does_not_fail_the_drain(void **state)
{
    (void)state;
    const struct mr_options options = {.stop_timeout_ms = 3000, .idle_us = MR_OFF};
    mr_pipeline *server = server_start(options, "pass", "");
    struct forger forger;
    forger_open(&forger, 0, 0);
    forge_burst(&forger, 1);
    AWAIT(is_answered(&forger));
    forger.header->accepted = UINT64_C(1) << 40;
    mr_pipeline_stop(server, MR_DRAIN);
    while (mr_pipeline_wait(server, 1) == MR_EAGAIN) { /* it ignores the close, too */
        if (!is_answered(&forger))
            continue;
        forge_message(&forger);
        mr_store_release(&forger.queue.slots->doorbell, mr_doorbell_make(forger.next.index, 0));
    }
    struct mr_counters counts = server_end(server);
    assert_true(counts.passed > 0 && counts.passed == counts.accepted);
    forger_close(&forger);
}

static void strangers_are_refused_and_silent_ones_keep_nobody_out(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "pass", "");
    const struct mr_hello hellos[] = {{{MR_WIRE_MAGIC, MR_LAYOUT_VERSION + 1}, .wants_queue = true},
                                      {{0, MR_LAYOUT_VERSION}, .wants_queue = true}};
    for (size_t i = 0; i < COUNT_OF(hellos); i++) {
        struct forger forger = {0};
        assert_int_equal(say_hello(&forger, hellos[i], sizeof *hellos - 8 * i), MR_EINVAL);
        assert_non_null(strstr(forger.reply.text, i ? "protocol" : "rebuild"));
        assert_int_equal(forger.memory_fd, -1);
        mr_wire_hang_up(&forger.fd);
    }
    struct sockaddr_un address;
    int silent[200];
    ok(mr_wire_address(strchr(socket_spec(), '/'), &address));
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = ok(mr_wire_connect(&address, 60 * MR_SECOND));
    struct rig client = attach(100, 0);
    round_trip(client, "in", 0);
    rig_end(client);
    server_end(server);
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        close(silent[i]);
}

int test_untrusted_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rubbish_harms_only_its_writer),
        cmocka_unit_test(rubbish_in_all_of_a_clients_memory_leaves_the_counts_exact),
        cmocka_unit_test(a_client_that_is_barred_is_told_and_cut_off),
        cmocka_unit_test(a_client_of_filters_cannot_name_an_output_buffer),
        cmocka_unit_test(a_false_claim_does_not_fail_the_drain),
        cmocka_unit_test(strangers_are_refused_and_silent_ones_keep_nobody_out),
    };
    return run_on_backend(tests);
}
