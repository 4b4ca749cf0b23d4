/* Free space holds a sentinel word, and each hop takes any other word there to have arrived. No
 * message may suffer for holding that word, wherever it is and whichever stage put it there. */
#include "support.h"

#include <kernels/layout.h>

#define MOST_WORDS 2050
#define MOST_IN_BURST 40

/* Places for the word, beside the indices of the message's own words. */
enum { IN_TAG = -1, IN_TIME = -2, EVERYWHERE = -3 };

struct chain {
    const char *stages;
    int add;      /* to each byte, by all its stages */
    int add_seen; /* by those before the hop that is to see the word */
    bool stamps;
};

static const struct chain chains[] = {
    {"", 0, 0, false},
    {"stamp", 0, 0, true},
    {"scramble", 1, 0, false},
    {"scramble", 1, 1, false},
    {"scramble pass scramble stamp", 2, 1, true},
    {"scramble sliced stamp", 2, 2, true},
    {"sliced", 1, 1, false},
};

/* Messages that are written in one call, and then read. */
struct burst {
    struct rig rig;
    struct chain chain;
    size_t limit, count;
    bool has_topic;
    uint64_t sent;
    struct mr_message messages[MOST_IN_BURST];
    struct mr_part parts[MOST_IN_BURST][2];
    uint64_t words[MOST_IN_BURST][MOST_WORDS];
};

static struct burst burst;

static void check_result(const struct mr_message *sent)
{
    struct mr_message result = borrow_one(burst.rig.reader);
    assert_int_equal(result.sequence, burst.sent++);
    assert_int_equal(result.tag, sent->tag);
    assert_int_equal(result.time_ns, sent->time_ns);
    assert_int_equal(result.part_count, sent->part_count);
    assert_int_equal(result.size, sent->size);
    if (burst.chain.stamps)
        assert_int_equal(result.word, (uint32_t)sent->tag);
    if (burst.has_topic)
        assert_memory_equal(result.parts->data, sent->parts->data, sent->parts->size);
    const uint8_t *got = result.data, *given = sent->data;
    uint8_t wrong = 0;
    for (size_t i = 0; i < sent->size; i++)
        wrong |= got[i] ^ (uint8_t)(given[i] + burst.chain.add);
    assert_int_equal(wrong, 0);
}

static void exchange(void)
{
    assert_int_equal(mr_writer_write(burst.rig.writer, burst.messages, burst.count, WAIT_MS),
                     burst.count);
    for (size_t i = 0; i < burst.count; i++)
        check_result(&burst.messages[i]);
    mr_reader_release(burst.rig.reader);
    burst.count = 0;
}

/* The bytes that the chain turns into `word` on the way. */
static uint64_t source_of(uint64_t word)
{
    uint8_t *bytes = (uint8_t *)&word;
    for (size_t i = 0; i < sizeof word; i++)
        bytes[i] = (uint8_t)(bytes[i] - burst.chain.add_seen);
    return word;
}

static void add_message(size_t size, int place, uint64_t word)
{
    static const uint64_t topic[] = {MR_SENTINEL, MR_SENTINEL};
    uint64_t number = burst.sent + burst.count, *words = burst.words[burst.count];
    fill_random(words, size, number);
    for (size_t i = 0; 8 * i < size; i++)
        if (place == EVERYWHERE || place == (int)i)
            words[i] = source_of(word);
    struct mr_part *parts = burst.parts[burst.count];
    parts[0] = (struct mr_part){topic, sizeof topic};
    parts[1] = (struct mr_part){words, size};
    burst.messages[burst.count++] = (struct mr_message){
        .data = words,
        .size = size,
        .parts = parts + !burst.has_topic,
        .part_count = 1 + burst.has_topic,
        .tag = place == IN_TAG || place == EVERYWHERE ? word : number,
        .time_ns = word && (place == IN_TIME || place == EVERYWHERE) ? word : 1 + number,
    };
    if (burst.count == burst.limit)
        exchange();
}

/* The longer sizes lie on both sides of what fits a submission slot, a slot of a device ring, and
 * a buffer of the eager ring. A prime step tries their words at every alignment. */
static void add_every_place(void)
{
    static const int lengths[] = {1, 2, 3, 8, 23, 248, 250, 384, 400, 800, 2048, MOST_WORDS};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        int words = lengths[i];
        int step = words <= 23 || (words <= 248 && SLOWNESS == 1) ? 1 : 61;
        for (int place = EVERYWHERE; place < words; place++)
            if (place < 3 || place >= words - 3 || place % step == 0)
                add_message(8 * (size_t)words, place, MR_SENTINEL);
    }
}

/* A device ring stores words XOR the sentinel, and a reader first compares halves of words. A
 * message that ends within the word may be padded to it by what was there before. */
static void add_near_misses(void)
{
    const uint64_t words[] = {
        MR_SENTINEL,    0, (uint32_t)MR_SENTINEL, MR_SENTINEL >> 32, MR_SENTINEL >> 32 << 32,
        MR_SENTINEL ^ 1};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        for (size_t size = 0; size <= 33; size++)
            add_message(size, EVERYWHERE, words[i]);
}

static void check_rig(struct rig rig, struct chain chain, size_t limit, bool has_topic)
{
    burst.rig = rig;
    burst.chain = chain;
    burst.limit = limit;
    burst.has_topic = has_topic;
    burst.count = burst.sent = 0;
    add_every_place();
    add_near_misses();
    exchange();
    assert_int_equal(rig_end(rig).passed, burst.sent);
}

static void check_chains(size_t limit, bool has_topic)
{
    for (size_t i = 0; i < COUNT_OF(chains); i++)
        check_rig(rig_start((struct mr_options){0}, chains[i].stages, 0), chains[i], limit,
                  has_topic);
}

static void lone_messages_may_hold_the_sentinel_anywhere(void **state)
{
    (void)state;
    check_chains(1, false);
}

static void bursts_may_hold_the_sentinel_anywhere(void **state)
{
    (void)state;
    check_chains(3, false);
    check_chains(MOST_IN_BURST, false);
}

static void messages_of_several_parts_may_hold_the_sentinel(void **state)
{
    (void)state;
    check_chains(2, true);
}

static void an_shm_clients_messages_may_hold_the_sentinel(void **state)
{
    (void)state;
    const struct chain chain = {"scramble stamp", 1, 0, true}, seen_last = {"", 1, 1, true};
    mr_pipeline *server = server_start((struct mr_options){0}, chain.stages, "");
    check_rig(attach(0, 0), chain, 1, false);
    check_rig(attach(0, 0), seen_last, 1, false);
    check_rig(attach(0, 0), seen_last, MOST_IN_BURST, false);
    assert_int_equal(server_end(server).passed, 3 * burst.sent);
}

/* Its reader must tell an output that holds the sentinel from one that never came. */
static void outputs_of_the_sentinel_are_still_there_after_the_end(void **state)
{
    (void)state;
    const uint64_t words[] = {MR_SENTINEL, MR_SENTINEL, MR_SENTINEL};
    struct rig rig = rig_start((struct mr_options){0}, "stamp", MR_READ_OUTPUTS | MR_READ_VERDICTS);
    for (size_t size = 0; size <= sizeof words; size++)
        ok(mr_writer_send(rig.writer, words, size, WAIT_MS));
    mr_writer_close(rig.writer);
    ok(mr_pipeline_wait(rig.pipeline, WAIT_MS));
    for (size_t size = 0; size <= sizeof words; size++) {
        struct mr_message result = borrow_one(rig.reader);
        assert_true(result.status == MR_OUTPUT && result.size == size);
        assert_memory_equal(result.data, words, size);
        assert_int_equal(borrow_one(rig.reader).status, MR_PASSED);
    }
    assert_int_equal(rig_end(rig).passed, sizeof words + 1);
}

int test_sentinel_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lone_messages_may_hold_the_sentinel_anywhere),
        cmocka_unit_test(bursts_may_hold_the_sentinel_anywhere),
        cmocka_unit_test(messages_of_several_parts_may_hold_the_sentinel),
        cmocka_unit_test(an_shm_clients_messages_may_hold_the_sentinel),
        cmocka_unit_test(outputs_of_the_sentinel_are_still_there_after_the_end),
    };
    return run_on_backend(tests);
}
