/* What all of the soak's processes share. */
#include "soak.h"

#include <millrace/millrace.h>

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

struct plan plan;
struct board *board;

void fail(const char *format, ...)
{
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "soak: FAILED with seed %" PRIu64 ": %s\n", plan.seed, reason);
    if (board)
        board->has_failed = true;
    _exit(1);
}

int must(int rc, const char *what)
{
    if (rc < 0)
        fail("cannot %s: %s", what, mr_last_error());
    return rc;
}

double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void nap_us(uint64_t microseconds)
{
    const struct timespec nap = {(time_t)(microseconds / 1000000),
                                 (long)(microseconds % 1000000 * 1000)};
    nanosleep(&nap, NULL);
}

void keep_waiting(double began_s, const char *what)
{
    if (now_s() - began_s > PATIENCE_S)
        fail("waited %d s for %s", PATIENCE_S, what);
    nap_us(200);
}

enum chaos pick_chaos(uint64_t *random, enum chaos first, enum chaos end)
{
    for (enum chaos kind = first; kind < end; kind++)
        if (!board->chaos[kind])
            return kind;
    return (enum chaos)(first + random_below(random, end - first));
}

bool has_all_chaos_happened(void)
{
    for (enum chaos kind = 0; kind < CHAOS_KINDS; kind++)
        if (!board->chaos[kind])
            return false;
    return true;
}
