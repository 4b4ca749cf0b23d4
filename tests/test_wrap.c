/* Every free-running count starts just short of a power of two at which some part of it wraps. A
 * paused pipeline is moved there, as if that many messages, bytes, batches and launches had passed.
 */
#include "support.h"

#include <runtime/pipeline/pipeline.h>
#include <runtime/queue/reader.h>

/* Each is also a whole number of laps of every ring, and so flips the phase bits. */
static const uint64_t wraps[] = {UINT64_C(1) << 31, UINT64_C(1) << 32, UINT64_C(1) << 48};

struct age {
    uint64_t messages, position, slots, tickets, launches;
    uint32_t output_at, eager_at;
};

static struct age short_of(uint64_t wrap)
{
    return (struct age){.messages = wrap - 40,
                        .position = wrap - 4096,
                        .slots = wrap - 20,
                        .tickets = wrap - 10,
                        .launches = wrap - 4,
                        .output_at = (uint32_t)wrap - 8192,
                        .eager_at = (uint32_t)wrap - 20000};
}

/* ---- The host's side ---- */

static void age_queue(struct mr_queue *queue, struct age age)
{
    const struct mr_queue_view *view = &queue->view;
    queue->next = (struct mr_position){age.messages, (uint32_t)age.position, age.output_at};
    queue->freed = queue->next;
    queue->submitted = age.messages;
    queue->position = age.position;
    queue->rung_at = queue->next.at;
    queue->slots_filled = queue->slots_cleared = age.slots;
    for (uint64_t index = age.messages - view->entry_mask - 1; index < age.messages; index++) {
        uint64_t phase = (uint64_t)mr_phase_of(index, view->entry_mask) << 63;
        mr_post_vector(&view->completions[index & view->entry_mask],
                       (struct mr_vector){phase, phase});
    }
}

static void age_host(struct rig rig, struct age age)
{
    mr_writer *writer = rig.writer;
    for (uint32_t i = 0; i < writer->queue_count; i++)
        age_queue(&writer->queues[i], age);
    writer->reserved = writer->committed = writer->released = age.messages;
    writer->eager.at = age.eager_at;
    writer->eager_cleared = age.eager_at;

    struct mr_cursor *cursor = rig.reader->cursors;
    cursor->counts =
        (struct mr_counts){age.messages, {[MR_OUTPUT] = age.messages, [MR_PASSED] = age.messages}};
    cursor->eager_at = age.eager_at % MR_EAGER_RING_BYTES / sizeof(struct mr_vector);
    mr_post_write(rig.reader->posts, &cursor->counts, NULL);
    mr_reader_release(rig.reader);
    writer->header->accepted = age.messages;
}

/* ---- The device's side ---- */

static void poke(const struct mr_device_context *context, void *to, const void *from, size_t bytes)
{
    ok(context->device->ops->upload(context->device, to, from, bytes));
}

/* The half of the ring behind the next ticket has been read, and the half ahead is clear. */
static void age_ring(const struct mr_device_context *context, uint32_t hop, uint64_t tickets)
{
    const struct mr_launch *launch = context->launches;
    size_t vectors = (size_t)launch->ring_slots * MR_SLOT_VECTORS;
    uint64_t quarter = launch->ring_slots / 4;
    const struct mr_batch spent = {.vectors = 1, .phase = MR_SPENT};
    struct mr_vector *ring = calloc(vectors, sizeof *ring);
    for (uint64_t ticket = tickets - 2 * quarter; ticket < tickets; ticket++) {
        uint64_t *word = &ring[ticket % launch->ring_slots * MR_SLOT_VECTORS].low;
        memcpy(word, &spent, sizeof *word);
        *word ^= MR_SENTINEL;
    }
    poke(context, launch->rings + hop * vectors, ring, vectors * sizeof *ring);
    free(ring);

    struct mr_hop counts = {
        .head = tickets, .tail = tickets, .recycled = tickets - tickets % quarter};
    counts.cleared[tickets / quarter % 4] = tickets % quarter;
    poke(context, &launch->device->hops[hop], &counts, offsetof(struct mr_hop, ended));
}

static void age_context(mr_pipeline *pipeline, struct mr_device_context *context, struct age age)
{
    const struct mr_queue_view *queue = context->plan.queues;
    const struct mr_queue_state state = {
        .doorbell = mr_doorbell_make(age.messages, age.slots % MR_SUBMISSION_SLOTS),
        .hint = mr_hint_make(age.position, 0),
        .claimed = age.messages,
        .claimed_position = age.position,
        .admitted = age.messages,
        .finished = age.messages,
        .verdicts[MR_PASS] = age.messages,
    };
    poke(context, queue->state, &state, sizeof state);
    uint64_t entries = queue->entry_mask + 1ULL, turn = 2 * age.messages;
    for (uint32_t i = 0; i < pipeline->stages.ordered_count; i++)
        poke(context, &queue->turns[i * entries + age.messages % entries], &turn, sizeof turn);
    if (queue->flags & MR_IS_UNTRUSTED) {
        mr_store_relaxed(&context->control->sessions->admitted, age.messages);
        mr_store_relaxed(&context->control->sessions->verdicts[MR_PASS], age.messages);
    }
    for (uint32_t hop = 0; hop < context->plan.hop_count; hop++)
        age_ring(context, hop, age.tickets);
    context->number = age.launches;
}

/* `pipeline` has the kernels, and the rig's queue is its only one. */
static void move_on(mr_pipeline *pipeline, struct rig rig, struct age age)
{
    struct mr_residency *residency = &pipeline->residency;
    ok(mr_pipeline_pause(pipeline));
    ok(mr_launcher_quiesce(residency));
    age_host(rig, age);
    for (uint32_t i = 0; i < residency->context_count; i++)
        age_context(pipeline, &residency->contexts[i], age);
    mr_launcher_resume(residency->launcher);
    mr_pipeline_resume(pipeline);
}

static struct rig aged_rig(struct mr_options options, const char *stages, uint64_t wrap)
{
    struct rig rig = rig_start(options, stages, 0);
    move_on(rig.pipeline, rig, short_of(wrap));
    return rig;
}

/* `count` messages have passed since the move. */
static void end_past(struct rig rig, uint64_t wrap, uint64_t count)
{
    for (uint32_t i = 0; i < rig.writer->queue_count; i++) {
        struct mr_position next = rig.writer->queues[i].next;
        assert_true(next.index > wrap);
        assert_in_range(next.at - (uint32_t)wrap, 1, INT32_MAX);
        assert_in_range(next.output_at - (uint32_t)wrap, 1, INT32_MAX);
    }
    assert_int_equal(rig_end(rig).passed, short_of(wrap).messages + count);
}

/* ---- The tests ---- */

static void send_lone_messages(struct rig rig, uint64_t count, int add)
{
    static const char text[] = "a message that is short enough to be copied into its slot, and "
                               "whose output goes into the eager ring, whatever its length is";
    for (uint64_t i = 0; i < count; i++)
        round_trip(rig, text + i % 50, add);
}

static void lone_messages_cross_the_wraps(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        struct rig rig =
            aged_rig((struct mr_options){.ring_bytes = 16384}, "scramble scramble", wraps[i]);
        send_lone_messages(rig, 400, 2);
        assert_in_range(rig.writer->eager_cleared - (uint32_t)wraps[i], 1, INT32_MAX);
        end_past(rig, wraps[i], 400);
    }
}

static void a_stream_with_large_messages_and_steps_crosses_the_wraps(void **state)
{
    (void)state;
    const struct mr_options options = {.ring_bytes = 16384, .lease_us = 500, .blocks = 2};
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        struct rig rig = aged_rig(options, "sliced scramble", wraps[i]);
        stream_numbered(rig, 400, 6000, 2);
        ok(mr_writer_send(rig.writer, "", 0, WAIT_MS));
        assert_int_equal(borrow_one(rig.reader).sequence, short_of(wraps[i]).messages + 400);
        uint64_t sent = 401;
        for (; rig.pipeline->residency.contexts->number <= wraps[i]; sent++)
            round_trip(rig, "until the launches have wrapped", 2);
        end_past(rig, wraps[i], sent);
    }
}

/* Its batches lie on both sides of the wraps of the entries and of both rings. */
static void check_burst(uint64_t wrap, size_t size)
{
    static uint8_t bytes[512];
    struct mr_message burst[128];
    struct rig rig = aged_rig((struct mr_options){.ring_bytes = 131072}, "scramble ordinal", wrap);
    fill_random(bytes, sizeof bytes, 1);
    for (size_t i = 0; i < COUNT_OF(burst); i++)
        burst[i] = (struct mr_message){.data = bytes + i, .size = size};
    assert_int_equal(mr_writer_write(rig.writer, burst, COUNT_OF(burst), WAIT_MS), COUNT_OF(burst));
    for (uint64_t i = 0; i < COUNT_OF(burst); i++) {
        struct mr_message result = borrow_one(rig.reader);
        assert_int_equal(result.sequence, short_of(wrap).messages + i);
        assert_true(result.part_count == 2 && result.parts->size == size);
        assert_memory_equal(result.data, &i, sizeof i);
        for (size_t at = 0; at < size; at++)
            assert_int_equal(((const uint8_t *)result.parts->data)[at],
                             (uint8_t)(bytes[i + at] + 1));
    }
    end_past(rig, wrap, COUNT_OF(burst));
}

static void a_burst_lies_across_the_wraps_and_keeps_its_order(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        check_burst(wraps[i], 40);
        check_burst(wraps[i], 300);
    }
}

/* They have no output buffer, so one comes just as the output ring's position wraps. */
static void empty_messages_in_a_burst_cross_the_wraps(void **state)
{
    (void)state;
    static const uint8_t zeros[512];
    struct mr_message burst[64];
    for (size_t i = 0; i < COUNT_OF(burst); i++)
        burst[i] = (struct mr_message){.data = zeros, .size = i % 2 * sizeof zeros};
    for (size_t k = 0; k < COUNT_OF(wraps); k++) {
        struct rig rig = aged_rig((struct mr_options){.ring_bytes = 131072}, "scramble", wraps[k]);
        assert_int_equal(mr_writer_write(rig.writer, burst, COUNT_OF(burst), WAIT_MS),
                         COUNT_OF(burst));
        for (size_t i = 0; i < COUNT_OF(burst); i++) {
            struct mr_message result = borrow_one(rig.reader);
            assert_true(result.part_count == 1 && result.size == burst[i].size);
        }
        end_past(rig, wraps[k], COUNT_OF(burst));
    }
}

static void a_cancel_and_an_abort_count_rightly_across_the_wraps(void **state)
{
    (void)state;
    const struct mr_message endless = {.data = "x", .size = 1, .tag = 1};
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        struct rig rig = aged_rig((struct mr_options){.ring_bytes = 65536}, "endless", wraps[i]);
        for (int k = 0; k < 60; k++)
            ok(mr_writer_write(rig.writer, &endless, 1, WAIT_MS));
        mr_pipeline_cancel(rig.pipeline);
        round_trip(rig, "after", 0);
        for (int k = 0; k < 5; k++)
            ok(mr_writer_write(rig.writer, &endless, 1, WAIT_MS));
        mr_pipeline_stop(rig.pipeline, MR_ABORT);
        struct mr_counters counts = rig_end(rig);
        assert_int_equal(counts.passed, short_of(wraps[i]).messages + 1);
        assert_int_equal(counts.dropped, 65);
    }
}

/* As the stage `keyed` has them. The table's last only counts the keys. */
struct key_cell {
    uint64_t key, drawn, served;
    uint64_t state[2] MR_ALIGNED(16);
};

static void age_keys(mr_pipeline *pipeline, uint64_t turns)
{
    struct mr_residency *residency = &pipeline->residency;
    struct key_cell cells[83];
    assert_int_equal(sizeof cells, pipeline->stages.instances[0]->stage->info->key_table_bytes);
    for (size_t i = 0; i < COUNT_OF(cells); i++)
        cells[i] = (struct key_cell){.drawn = turns, .served = turns};
    ok(mr_launcher_quiesce(residency));
    poke(residency->contexts, residency->contexts->launches[1].keys, cells,
         sizeof cells - sizeof *cells);
    mr_launcher_resume(residency->launcher);
}

static void the_turns_of_keys_cross_the_wraps(void **state)
{
    (void)state;
    uint64_t values[200];
    struct mr_message burst[COUNT_OF(values)];
    for (uint64_t i = 0; i < COUNT_OF(values); i++) {
        values[i] = i << 32 | i % 3;
        burst[i] = (struct mr_message){.data = &values[i], .size = sizeof *values};
    }
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        struct rig rig = aged_rig((struct mr_options){.blocks = 3}, "keyed", wraps[i]);
        uint64_t hashes[3] = {0};
        age_keys(rig.pipeline, wraps[i] - 20);
        assert_int_equal(mr_writer_write(rig.writer, burst, COUNT_OF(burst), WAIT_MS),
                         COUNT_OF(burst));
        for (size_t k = 0; k < COUNT_OF(values); k++) {
            hashes[k % 3] = hashes[k % 3] * 1000003 + values[k];
            assert_memory_equal(borrow_one(rig.reader).data, &hashes[k % 3], sizeof *hashes);
        }
        assert_int_equal(rig_end(rig).passed, short_of(wraps[i]).messages + COUNT_OF(burst));
    }
}

static void several_devices_cross_the_wraps(void **state)
{
    (void)state;
    const struct mr_options options = {.ring_bytes = 16384, .device = is_cuda() ? "0,0" : "0,1"};
    for (size_t i = 0; i < COUNT_OF(wraps); i++) {
        struct rig rig = aged_rig(options, "scramble", wraps[i]);
        stream_numbered(rig, 60, 1000, 1);
        send_lone_messages(rig, 300, 1);
        end_past(rig, wraps[i], 360);
    }
}

static void an_shm_client_is_admitted_and_counted_across_the_wraps(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(wraps); i++) {
        uint64_t wrap = wraps[i / 2], lone = i % 2 ? 200 : 0;
        mr_pipeline *server = server_start((struct mr_options){0}, "scramble", "");
        struct rig client = attach(1000, 0);
        move_on(server, client, short_of(wrap));
        send_lone_messages(client, lone, 1);
        stream_numbered(client, 600, 1000, 1);
        end_past(client, wrap, lone + 600);
        assert_int_equal(server_end(server).passed, short_of(wrap).messages + lone + 600);
    }
}

int test_wrap_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lone_messages_cross_the_wraps),
        cmocka_unit_test(a_stream_with_large_messages_and_steps_crosses_the_wraps),
        cmocka_unit_test(a_burst_lies_across_the_wraps_and_keeps_its_order),
        cmocka_unit_test(empty_messages_in_a_burst_cross_the_wraps),
        cmocka_unit_test(a_cancel_and_an_abort_count_rightly_across_the_wraps),
        cmocka_unit_test(the_turns_of_keys_cross_the_wraps),
        cmocka_unit_test(several_devices_cross_the_wraps),
        cmocka_unit_test(an_shm_client_is_admitted_and_counted_across_the_wraps),
    };
    return run_on_backend(tests);
}
