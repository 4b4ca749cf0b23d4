/* Takes the place of the baselines in a build without CUDA, which runs on the cpu back end alone
 * and so skips them. */
#include "baselines.h"
#include "common/bench.h"
#include "flipper.h"

static _Noreturn void refuse(void)
{
    die("this build has no CUDA; give --backend cpu");
}

void echo_begin(uint32_t rounds)
{
    (void)rounds;
    refuse();
}

void echo_round_trip(void *unused, uint32_t round)
{
    (void)unused;
    (void)round;
    refuse();
}

void graph_begin(void)
{
    refuse();
}

void graph_round_trip(void *unused, uint32_t round)
{
    (void)unused;
    (void)round;
    refuse();
}

void baseline_end(void)
{
    refuse();
}

double engines_gb_per_s(void)
{
    refuse();
}

unsigned count_free_sms(void)
{
    refuse();
}

struct flipper flipper_open(struct technique technique, size_t capacity)
{
    (void)technique;
    (void)capacity;
    refuse();
}

void flipper_close(struct flipper flipper)
{
    (void)flipper;
    refuse();
}

void flipper_submit(struct flipper flipper, size_t bytes)
{
    (void)flipper;
    (void)bytes;
    refuse();
}

void flipper_run(struct flipper flipper, size_t bytes)
{
    (void)flipper;
    (void)bytes;
    refuse();
}
