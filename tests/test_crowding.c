/* A thread that shares its core with one that computes. Each yield there costs a time slice. */
#include "support.h"

#include <runtime/base/thread.h>

#include <sys/syscall.h>
#include <unistd.h>

#define TIME_SLICE_US 3000
#define WAITS 200
#define TRIPS 20

static _Thread_local bool has_busy_neighbour;
static _Thread_local unsigned slices_lost;

/* Takes the place of the C library's, in every suite. */
int sched_yield(void)
{
    if (has_busy_neighbour) {
        slices_lost++;
        nap_us(TIME_SLICE_US);
    }
    return (int)syscall(SYS_sched_yield);
}

static int start_beside_a_neighbour(void **state)
{
    static struct rig rig;
    rig = rig_start((struct mr_options){0}, "pass", MR_READ_OUTPUTS);
    *state = &rig;
    has_busy_neighbour = true;
    slices_lost = 0;
    return 0;
}

static int end_the_rig(void **state)
{
    has_busy_neighbour = false;
    rig_end(*(struct rig *)*state);
    return 0;
}

/* A slower machine only makes the bound looser. */
static void a_waiting_reader_seldom_gives_its_core_away(void **state)
{
    const struct rig *rig = *state;
    struct mr_message none;
    uint64_t start_ns = mr_clock_ns();
    for (int i = 0; i < WAITS; i++)
        assert_int_equal(mr_reader_borrow(rig->reader, &none, 1, 1), MR_EAGAIN);
    assert_in_range(slices_lost, 1, 5 + (mr_clock_ns() - start_ns) / MR_SECOND);
}

static bool makes_trips_with_no_yield(struct rig rig)
{
    unsigned before = slices_lost;
    for (int i = 0; i < TRIPS; i++)
        round_trip(rig, "crowded", 0);
    return slices_lost == before;
}

static void a_reader_that_does_not_yield_still_gets_its_answers(void **state)
{
    AWAIT(makes_trips_with_no_yield(*(struct rig *)*state));
}

int test_crowding_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_waiting_reader_seldom_gives_its_core_away,
                                        start_beside_a_neighbour, end_the_rig),
        cmocka_unit_test_setup_teardown(a_reader_that_does_not_yield_still_gets_its_answers,
                                        start_beside_a_neighbour, end_the_rig),
    };
    return run_on_backend(tests);
}
