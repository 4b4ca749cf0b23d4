/* The limits of docs/limits.md that only the API can reach. */
#include "support.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define MOST_PARTS 65536
#define GIB (1024 * MIB)
#define HEADROOM_BYTES (128 * MIB)

static struct rlimit uncapped;

static bool can_cap(void)
{
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
    return false;
#else
    return !is_cuda();
#endif
}

/* Leaves the process little more address space than it has, until the test ends. */
static void cap_memory(void)
{
    if (!can_cap())
        return;
    char text[128];
    FILE *file = fopen("/proc/self/statm", "re");
    assert_true(file && fgets(text, sizeof text, file));
    fclose(file);
    struct rlimit cap = uncapped;
    cap.rlim_cur = strtoull(text, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE) + HEADROOM_BYTES;
    assert_int_equal(setrlimit(RLIMIT_AS, &cap), 0);
}

static int lift_cap(void **state)
{
    (void)state;
    return setrlimit(RLIMIT_AS, &uncapped);
}

/* Sanitizers and CUDA need the address space, so with them the other tests run uncapped. */
static void the_memory_cap_is_in_force(void **state)
{
    (void)state;
    if (!can_cap())
        skip();
    struct rig rig = rig_make((struct mr_options){.ring_bytes = 2 * HEADROOM_BYTES}, "", 0);
    cap_memory();
    assert_fails(mr_pipeline_start(rig.pipeline), MR_ENOMEM, "no memory");
    mr_pipeline_destroy(rig.pipeline);
}

static void a_message_past_the_largest_limit_is_refused_unread(void **state)
{
    (void)state;
    struct rig rig =
        rig_start((struct mr_options){.max_message_bytes = GIB, .ring_bytes = 4096}, "", 0);
    void *unreadable = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *place;
    cap_memory();
    static const size_t sizes[] = {GIB + 1, 4 * GIB, 4 * GIB + 1, SIZE_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const struct mr_part parts[] = {{unreadable, sizes[i] - 1}, {unreadable, 1}};
        const struct mr_message cut = {.parts = parts, .part_count = COUNT_OF(parts)};
        const char *words = "over the limit of 1073741824";
        assert_fails(mr_writer_send(rig.writer, unreadable, sizes[i], 0), MR_ETOOBIG, words);
        assert_fails(mr_writer_reserve(rig.writer, sizes[i], 0, &place, 0), MR_ETOOBIG, words);
        assert_fails(mr_writer_write(rig.writer, &cut, 1, 0), MR_ETOOBIG, words);
    }
    lift_cap(NULL);
    munmap(unreadable, 1);
    round_trip(rig, "and on", 0);
    assert_int_equal(rig_end(rig).refused, 3 * COUNT_OF(sizes));
}

static void a_message_may_have_the_most_parts_and_no_more(void **state)
{
    (void)state;
    static struct mr_part parts[MOST_PARTS + 1];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        parts[i] = (struct mr_part){"abc", i % 4};
    struct rig rig = rig_start((struct mr_options){.ring_bytes = 4096}, "", 0);
    struct mr_message message = {.parts = parts, .part_count = MOST_PARTS + 1};
    cap_memory();
    assert_fails(mr_writer_write(rig.writer, &message, 1, 0), MR_ETOOBIG, "limit of 65536");
    lift_cap(NULL);
    message.part_count = MOST_PARTS;
    ok(mr_writer_write(rig.writer, &message, 1, WAIT_MS));
    message = borrow_one(rig.reader);
    assert_int_equal(message.part_count, MOST_PARTS);
    for (size_t i = 0; i < MOST_PARTS; i++) {
        assert_int_equal(message.parts[i].size, i % 4);
        assert_memory_equal(message.parts[i].data, "abc", i % 4);
    }
    assert_int_equal(rig_end(rig).refused, 1);
}

static void clients_past_a_limit_are_refused_before_any_ring_is_made(void **state)
{
    (void)state;
    mr_client *client;
    struct rig rig =
        rig_make((struct mr_options){.max_message_bytes = GIB, .ring_bytes = 4096}, "", 0);
    cap_memory();
    assert_fails(mr_client_open(rig.pipeline, GIB / 2 + 1, &client), MR_EINVAL,
                 "limit of 536870912");
    for (int i = 0; i < 64; i++)
        ok(mr_client_open(rig.pipeline, GIB / 2, &client));
    assert_fails(mr_client_open(rig.pipeline, 1, &client), MR_EINVAL, "at most 64 clients");
    assert_fails(mr_pipeline_start(rig.pipeline), MR_EINVAL, "limit of 64 together");
    mr_pipeline_destroy(rig.pipeline);
}

int test_limits_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(the_memory_cap_is_in_force, lift_cap),
        cmocka_unit_test_teardown(a_message_past_the_largest_limit_is_refused_unread, lift_cap),
        cmocka_unit_test_teardown(a_message_may_have_the_most_parts_and_no_more, lift_cap),
        cmocka_unit_test_teardown(clients_past_a_limit_are_refused_before_any_ring_is_made,
                                  lift_cap),
    };
    getrlimit(RLIMIT_AS, &uncapped);
    return run_on_backend(tests);
}
