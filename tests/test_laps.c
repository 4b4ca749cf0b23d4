/* Slots and rings are used again and again, and nothing of an earlier lap may pass for new. Each
 * message's bytes come from its number, and so do its size and whether it is filtered. */
#include "support.h"

#include <kernels/layout.h>

#define MOST_BYTES 20000
#define MOST_HELD 64
#define MOST_IN_BURST 24
#define MESSAGES ((uint64_t)(is_cuda() && !is_launch_blocking() ? 100000 : 4000 / SLOWNESS))

/* The stages filter a message whose tag is even. */
static uint64_t tag_of(uint64_t number)
{
    uint64_t random = next_random(&number);
    return random | (random % 7 != 0);
}

/* Runs of short messages follow runs of long ones, so they land on what those have left. */
static size_t size_of(uint64_t number)
{
    static const size_t limits[] = {16, 100, 100, 400, 2000, 2000, 6000, MOST_BYTES};
    uint64_t run = number / 50;
    return next_random(&number) / 8 % (limits[next_random(&run) % COUNT_OF(limits)] + 1);
}

/* ---- Reading ---- */

struct follower {
    mr_reader *reader;
    int add;
    uint64_t next; /* the number of the next message, filtered or not */
    uint64_t random;
    uint64_t wrong; /* results; another thread cannot fail the test itself */
    size_t held_count;
    struct mr_message held[MOST_HELD];
};

static bool is_right(const struct mr_message *result, int add)
{
    uint8_t wanted[MOST_BYTES], wrong = 0;
    if (result->size != size_of(result->sequence) || result->tag != tag_of(result->sequence))
        return false;
    fill_random(wanted, result->size, result->sequence);
    for (size_t i = 0; i < result->size; i++)
        wrong |= ((const uint8_t *)result->data)[i] ^ (uint8_t)(wanted[i] + add);
    return !wrong;
}

/* What is on loan must not have changed either. */
static void release(struct follower *follower)
{
    for (size_t i = 0; i < follower->held_count; i++)
        follower->wrong += !is_right(&follower->held[i], follower->add);
    follower->held_count = 0;
    mr_reader_release(follower->reader);
}

static void follow(struct follower *follower, uint64_t end)
{
    for (; follower->next < end && !follower->wrong; follower->next++) {
        if (tag_of(follower->next) % 2 == 0)
            continue;
        if (follower->held_count == MOST_HELD || next_random(&follower->random) % 8 == 0)
            release(follower);
        struct mr_message *result = &follower->held[follower->held_count];
        if (mr_reader_borrow(follower->reader, result, 1, WAIT_MS) == 1 &&
            result->sequence == follower->next && is_right(result, follower->add))
            follower->held_count++;
        else
            follower->wrong++;
    }
}

static void assert_unharmed(const struct follower *follower)
{
    if (follower->wrong)
        fail_msg("a result up to number %llu is wrong", (unsigned long long)follower->next);
}

/* ---- Writing ---- */

static void write_together(mr_writer *writer, uint64_t first, size_t count)
{
    static uint8_t bytes[MOST_IN_BURST][MOST_BYTES];
    struct mr_message messages[MOST_IN_BURST];
    for (size_t i = 0; i < count; i++) {
        messages[i] = (struct mr_message){bytes[i], size_of(first + i), .tag = tag_of(first + i)};
        fill_random(bytes[i], messages[i].size, first + i);
    }
    if (first % 2) {
        assert_int_equal(mr_writer_write(writer, messages, count, WAIT_MS), count);
        return;
    }
    /* Commits that follow one another closely are not copied into their slots. */
    for (size_t i = 0; i < count; i++)
        assert_int_equal(mr_writer_write(writer, &messages[i], 1, WAIT_MS), 1);
}

static void write_in_place(mr_writer *writer, uint64_t number)
{
    void *data;
    ok(mr_writer_reserve(writer, size_of(number), tag_of(number), &data, WAIT_MS));
    fill_random(data, size_of(number), number);
    assert_int_equal(mr_writer_commit(writer), 1);
}

/* Returns how many it has written. */
static uint64_t write_some(mr_writer *writer, uint64_t first, uint64_t end, uint64_t *random)
{
    uint64_t way = next_random(random) % 8, count = 1;
    if (way < 2)
        count = mr_min(1 + next_random(random) % (way ? 4 : MOST_IN_BURST), end - first);
    if (way == 2)
        write_in_place(writer, first);
    else
        write_together(writer, first, count);
    return count;
}

static void end_with(struct rig rig, uint64_t count)
{
    uint64_t passed = 0;
    for (uint64_t number = 0; number < count; number++)
        passed += tag_of(number) % 2;
    struct mr_counters counts = rig_end(rig);
    assert_int_equal(counts.passed, passed);
    assert_int_equal(counts.filtered, count - passed);
}

/* ---- The tests ---- */

/* Each reader in turn keeps up, or lags by a few messages, or by more than all the slots. */
static void stream_in_laps(struct rig rig, struct follower *followers, size_t count, uint64_t seed)
{
    static const uint64_t lags[] = {0, 0, 0, 3, 30, MR_SUBMISSION_SLOTS + 1, 200};
    for (uint64_t sent = 0; sent < MESSAGES;) {
        sent += write_some(rig.writer, sent, MESSAGES, &seed);
        for (size_t i = 0; i < count; i++) {
            uint64_t period = sent / 300 * count + i;
            uint64_t lag = sent < MESSAGES ? lags[next_random(&period) % COUNT_OF(lags)] : 0;
            follow(&followers[i], sent - mr_min(lag, sent));
            assert_unharmed(&followers[i]);
        }
    }
    for (size_t i = 0; i < count; i++) {
        release(&followers[i]);
        assert_unharmed(&followers[i]);
    }
    end_with(rig, MESSAGES);
}

static void check_laps(struct mr_options options, const char *stages, int add, size_t readers)
{
    options.ring_bytes = 8 * MIB;
    struct rig rig = rig_make(options, stages, 0);
    struct follower followers[2] = {{rig.reader, add, .random = 1}, {NULL, add, .random = 2}};
    if (readers == 2)
        ok(mr_reader_open(rig.pipeline, 0, &followers[1].reader));
    ok(mr_pipeline_start(rig.pipeline));
    stream_in_laps(rig, followers, readers, strlen(stages));
}

static void a_reader_sees_nothing_stale_whether_it_keeps_up_or_lags(void **state)
{
    (void)state;
    check_laps((struct mr_options){0}, "has_bit", 0, 1);
    check_laps((struct mr_options){0}, "scramble has_bit", 1, 1);
}

static void two_readers_see_nothing_stale_whichever_is_ahead(void **state)
{
    (void)state;
    check_laps((struct mr_options){.blocks = 3}, "has_bit scramble stamp", 1, 2);
}

static void kernels_that_come_and_go_take_nothing_stale(void **state)
{
    (void)state;
    check_laps((struct mr_options){.lease_us = 300, .idle_us = 50}, "has_bit scramble", 1, 1);
}

static void several_devices_share_the_laps(void **state)
{
    (void)state;
    check_laps((struct mr_options){.device = is_cuda() ? "0,0" : "0,1"}, "has_bit scramble", 1, 2);
}

static void an_shm_client_sees_nothing_stale(void **state)
{
    (void)state;
    mr_pipeline *server = server_start((struct mr_options){0}, "has_bit scramble", "");
    struct rig client = attach(0, 0);
    stream_in_laps(client, &(struct follower){client.reader, .add = 1}, 1, 1);
    end_with((struct rig){.pipeline = server}, MESSAGES);
}

/* The kernels come back to slots that have been rung any number of times since they looked. */
static void commits_made_during_a_pause_arrive_however_many_slots_they_took(void **state)
{
    (void)state;
    struct rig rig = rig_start((struct mr_options){0}, "has_bit scramble", 0);
    struct follower follower = {rig.reader, .add = 1};
    uint64_t sent = 0;
    for (uint64_t count = 1; count < 3 * MR_SUBMISSION_SLOTS; count += 1 + count / 72 * 6) {
        ok(mr_pipeline_pause(rig.pipeline));
        for (uint64_t i = 0; i < count; i++)
            write_in_place(rig.writer, sent++);
        mr_pipeline_resume(rig.pipeline);
        follow(&follower, sent);
        release(&follower);
        assert_unharmed(&follower);
    }
    end_with(rig, sent);
}

/* One that has found a fault still empties the ring, so that the writer can finish. */
static void *follow_to_the_end(void *argument)
{
    struct follower *follower = argument;
    follow(follower, MESSAGES);
    do
        release(follower);
    while (mr_reader_borrow(follower->reader, follower->held, 1, WAIT_MS) == 1);
    return NULL;
}

static void readers_on_threads_of_their_own_see_nothing_stale(void **state)
{
    (void)state;
    struct rig rig = rig_make((struct mr_options){.ring_bytes = 8 * MIB}, "has_bit scramble", 0);
    static struct follower followers[2];
    pthread_t threads[2];
    followers[0].reader = rig.reader;
    ok(mr_reader_open(rig.pipeline, 0, &followers[1].reader));
    ok(mr_pipeline_start(rig.pipeline));
    for (size_t i = 0; i < 2; i++) {
        followers[i] = (struct follower){followers[i].reader, .add = 1, .random = i};
        assert_int_equal(pthread_create(&threads[i], NULL, follow_to_the_end, &followers[i]), 0);
    }
    for (uint64_t sent = 0, random = 1; sent < MESSAGES;) {
        sent += write_some(rig.writer, sent, MESSAGES, &random);
        if (next_random(&random) % 16 == 0) /* without a backlog, outputs use the eager ring */
            AWAIT(counters_of(rig.pipeline).passed + counters_of(rig.pipeline).filtered == sent);
    }
    mr_writer_close(rig.writer);
    for (size_t i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (size_t i = 0; i < 2; i++)
        assert_unharmed(&followers[i]);
    end_with(rig, MESSAGES);
}

int test_laps_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reader_sees_nothing_stale_whether_it_keeps_up_or_lags),
        cmocka_unit_test(two_readers_see_nothing_stale_whichever_is_ahead),
        cmocka_unit_test(kernels_that_come_and_go_take_nothing_stale),
        cmocka_unit_test(several_devices_share_the_laps),
        cmocka_unit_test(an_shm_client_sees_nothing_stale),
        cmocka_unit_test(commits_made_during_a_pause_arrive_however_many_slots_they_took),
        cmocka_unit_test(readers_on_threads_of_their_own_see_nothing_stale),
    };
    return run_on_backend(tests);
}
