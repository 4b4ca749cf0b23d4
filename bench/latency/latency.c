/* Round trips of one message at a time. */
#include "baselines/baselines.h"
#include "common/bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define ROUNDS (has_gpu() ? 100000U : 2000U)

struct trial {
    const char *name;
    uint32_t rounds;
    void (*round_trip)(void *trial, uint32_t round);
    void (*pause)(const struct trial *trial); /* before each round, or NULL */
    struct rig rig;
    size_t size;
    int epoll_fd;
    uint64_t message[128];
    struct mr_message answer;
    double p50_us;
};

/* Making and checking the message are not timed, as they are not the pipeline's work. */
static double time_round(struct trial *trial, uint32_t round)
{
    if (trial->size)
        message_fill(trial->message, trial->size, round);
    double start_ns = now_ns();
    trial->round_trip(trial, round);
    double spent_ns = now_ns() - start_ns;
    if (trial->size) {
        if (trial->answer.size != trial->size)
            die("an answer has %zu bytes", trial->answer.size);
        message_check(trial->answer.data, trial->size, round, FLIPPED);
        mr_reader_release(trial->rig.reader);
    }
    return spent_ns / 1e3;
}

/* Returns how many rounds it had made by the deadline, which is one at least. */
static uint32_t sample(struct trial *trial, double deadline_ns, double *times_us)
{
    uint32_t round = 0, random = 1;
    for (; round < trial->rounds && (round == 0 || now_ns() < deadline_ns); round++) {
        if (trial->pause)
            trial->pause(trial);
        /* Up to 2.5 us at random, so that sends do not lock onto the phase of the GPU's polls. */
        random = random * 1664525U + 1013904223U;
        for (double until_ns = now_ns() + (random >> 24) * 10.0; now_ns() < until_ns;)
            continue;
        times_us[round] = time_round(trial, round + 1);
    }
    return round;
}

double record_percentiles(const char *prefix, double *times_us, size_t count)
{
    static const double percents[] = {50, 99, 99.9};
    for (size_t i = 0; i < (count >= 5000 ? 3U : 1U); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s_p%g_us", prefix, percents[i]);
        record(name, percentile(times_us, count, percents[i]));
    }
    return percentile(times_us, count, 50);
}

static void *time_rounds(void *argument)
{
    struct trial *trial = argument;
    uint32_t warm_up = trial->rounds / 50;
    double *times_us = malloc(trial->rounds * sizeof *times_us);
    if (!times_us)
        die("no memory");
    sample(trial, INFINITY, times_us);
    trial->p50_us = record_percentiles(trial->name, times_us + warm_up, trial->rounds - warm_up);
    free(times_us);
    return NULL;
}

static double run(struct trial trial)
{
    pthread_join(start_on(READER_CPU, time_rounds, &trial), NULL);
    return trial.p50_us;
}

static void by_blocking(void *argument, uint32_t round)
{
    struct trial *trial = argument;
    (void)round;
    must(mr_writer_send(trial->rig.writer, trial->message, trial->size, WAIT_MS));
    must(mr_reader_borrow(trial->rig.reader, &trial->answer, 1, WAIT_MS));
}

static void by_epoll(void *argument, uint32_t round)
{
    struct trial *trial = argument;
    (void)round;
    must(mr_writer_send(trial->rig.writer, trial->message, trial->size, 0));
    int rc = MR_EAGAIN;
    for (struct epoll_event event; rc == MR_EAGAIN;) {
        if (epoll_wait(trial->epoll_fd, &event, 1, WAIT_MS) == 0)
            die("epoll saw no answer");
        rc = mr_reader_borrow(trial->rig.reader, &trial->answer, 1, 0);
    }
    must(rc);
}

/* Each round starts as an event loop's would, with nothing ready. */
static void empty_the_reader(const struct trial *trial)
{
    struct mr_message none;
    if (mr_reader_borrow(trial->rig.reader, &none, 1, 0) != MR_EAGAIN)
        die("an answer came twice");
}

static void await_parking(const struct trial *trial)
{
    struct mr_counters counters = {.struct_size = sizeof counters, .resident = 1};
    for (int looks = 0; counters.resident; looks++) {
        if (looks == 1000)
            die("the kernels did not park");
        usleep(10000);
        must(mr_pipeline_counters(trial->rig.pipeline, &counters));
    }
}

size_t sample_round_trips(const struct rig *rig, double seconds, double *times_us, size_t capacity)
{
    struct trial trial = {.rounds = (uint32_t)capacity, .round_trip = graph_round_trip};
    if (rig)
        trial = (struct trial){NULL, (uint32_t)capacity, by_blocking, .rig = *rig, .size = 64};
    return sample(&trial, now_ns() + seconds * 1e9, times_us);
}

double measure_floor(const char *name)
{
    if (skips_baseline("the floor"))
        return NAN;
    echo_begin(ROUNDS);
    double floor_us = run((struct trial){name, ROUNDS, .round_trip = echo_round_trip});
    baseline_end();
    return floor_us;
}

static double measure_graph(void)
{
    if (skips_baseline("a graph's round trip"))
        return NAN;
    graph_begin();
    double graph_us = run((struct trial){"graph", ROUNDS / 5, .round_trip = graph_round_trip});
    baseline_end();
    return graph_us;
}

void measure_latency(void)
{
    double floor_us = measure_floor("floor");
    double graph_us = measure_graph();

    struct rig rig = rig_start("flip");
    double rtt_us = run((struct trial){"rtt", ROUNDS, by_blocking, .rig = rig, .size = 64});
    run((struct trial){"rtt_1KiB", ROUNDS / 5, by_blocking, .rig = rig, .size = 1024});
    if (bench_options.idle_us != MR_OFF)
        run((struct trial){"rtt_parked", 15, by_blocking, await_parking, rig, .size = 64});
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN};
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, mr_reader_fd(rig.reader), &event) < 0)
        die("cannot watch the reader with epoll");
    run((struct trial){"rtt_epoll", ROUNDS / 5, by_epoll, empty_the_reader, rig, 64,
                       .epoll_fd = epoll_fd});
    close(epoll_fd);
    rig_end(rig);

    rig = rig_start(custom_flip());
    double custom_us =
        run((struct trial){"custom_rtt", ROUNDS, by_blocking, .rig = rig, .size = 64});
    rig_end(rig);

    headline("custom_rtt_over_floor", custom_us / floor_us);
    headline("rtt_over_floor", rtt_us / floor_us);
    headline("graph_over_rtt", graph_us / rtt_us);
}
