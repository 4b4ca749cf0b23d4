/* Failing, clocks, settings and threads. */
#include "bench.h"

#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TURNS_PER_LOOK 4096

struct settings bench_settings;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("millrace-bench: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(1);
}

int must(int rc)
{
    if (rc < 0)
        die("%s", mr_last_error());
    return rc;
}

void *allocate_apart(size_t bytes)
{
    void *memory = aligned_alloc(APART, (bytes + APART - 1) / APART * APART);
    if (!memory)
        die("no memory");
    return memset(memory, 0, bytes);
}

double clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

double now_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

double process_cpu_ns(void)
{
    return clock_ns(CLOCK_PROCESS_CPUTIME_ID);
}

bool has_gpu(void)
{
    return bench_options.backend != MR_BACKEND_CPU;
}

bool skips_baseline(const char *what)
{
    if (has_gpu() && bench_settings.baselines != NO_BASELINES)
        return false;
    printf("  left out: %s\n", what);
    return true;
}

int runs_or(int usual)
{
    return bench_settings.runs ? bench_settings.runs : usual;
}

double seconds_or(double usual)
{
    return bench_settings.seconds > 0 ? bench_settings.seconds : usual;
}

void relax(void)
{
    atomic_signal_fence(memory_order_seq_cst); /* what the loop watches must be read again */
    if (!has_gpu())
        sched_yield();
}

void keep_polling(struct patience *patience, bool has_progressed)
{
    if (has_progressed) {
        patience->idle_turns = 0;
        return;
    }
    relax();
    if (++patience->idle_turns == TURNS_PER_LOOK)
        patience->deadline_ns = now_ns() + WAIT_MS * 1e6;
    else if (patience->idle_turns % TURNS_PER_LOOK == 0 && now_ns() > patience->deadline_ns)
        die("no right answer came in %d s", WAIT_MS / 1000);
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double percentile(double *values, size_t count, double percent)
{
    qsort(values, count, sizeof *values, ascending);
    return values[(size_t)((double)(count - 1) * percent / 100 + 0.5)];
}

pthread_t start_on(int cpu, void *(*main)(void *), void *argument)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, main, argument) != 0)
        die("cannot start a thread");
    cpu_set_t set;
    CPU_ZERO(&set);
    if (cpu >= 0) {
        CPU_SET(cpu, &set);
        pthread_setaffinity_np(thread, sizeof set, &set);
    }
    return thread;
}
