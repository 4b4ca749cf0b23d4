#include "strike.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_FUNCTIONS 256
#define MOST_PASSING 8
#define ERRORS 256

struct tally {
    const char *_Atomic name;
    atomic_long calls;
    atomic_bool is_passing;
};

static struct strike {
    const char *target; /* NULL while the calls are only tallied */
    long nth;
    bool persists;
    atomic_bool is_on;
    atomic_long calls; /* of the target */
    const char *_Atomic victim;
    atomic_bool has_given[ERRORS];
    struct tally tallies[MOST_FUNCTIONS];
} * strike; /* shared with forked children */

_Thread_local volatile bool is_spared;

/* ---- In the product's threads ---- */

static void tally(const char *name, bool is_passing)
{
    for (struct tally *each = strike->tallies; each < strike->tallies + MOST_FUNCTIONS; each++) {
        const char *found = NULL;
        if (atomic_compare_exchange_strong(&each->name, &found, name) || found == name) {
            each->calls++;
            each->is_passing = is_passing;
            return;
        }
    }
    abort();
}

static bool decide(const char *name, int error, bool is_passing)
{
    if (!strike || !strike->is_on || is_spared)
        return false;
    if (!strike->target)
        tally(name, is_passing);
    bool is_first = name == strike->target && ++strike->calls == strike->nth;
    if (!is_first && !(strike->victim && strike->persists && !is_passing))
        return false;
    strike->has_given[error] = true;
    if (is_first)
        strike->victim = name;
    return true;
}

bool strikes_with(const char *name, int error)
{
    return decide(name, error, false);
}

bool strikes_in_passing(const char *name, int error)
{
    return decide(name, error, true);
}

/* ---- In the test's ---- */

void spare_process(void)
{
    strike = NULL;
}

void strike_begin(void)
{
    strike->is_on = true;
}

void strike_end(void)
{
    strike->is_on = false;
}

const char *strike_victim(void)
{
    return strike->victim;
}

const char *strike_plan(void)
{
    static char text[128];
    if (!strike->victim)
        return "with no call failed";
    snprintf(text, sizeof text, "with call %ld of %s failed%s", strike->nth, strike->victim,
             strike->persists ? " and all after it" : "");
    return text;
}

bool strike_is_explained_by(const char *message)
{
    bool is_given = strike->has_given[ENOMEM] && strcasestr(message, "memory");
    for (int error = 0; error < ERRORS; error++)
        is_given |= strike->has_given[error] && strstr(message, error ? strerror(error) : "");
    return is_given;
}

static void aim(const char *target, long nth, bool persists)
{
    strike->target = target;
    strike->nth = nth;
    strike->persists = persists;
    strike->calls = 0;
    strike->victim = NULL;
    for (int error = 0; error < ERRORS; error++)
        strike->has_given[error] = false;
}

static bool is_listed(const char *name, const char *list)
{
    char word[128];
    snprintf(word, sizeof word, " %s ", name);
    return !list || strstr(list, word);
}

/* A call that timing brought about in the first run need not come again. */
static long sweep_function(const struct tally *function, void (*play)(const void *),
                           const void *context)
{
    long runs = 0, calls = function->calls;
    calls = function->is_passing && calls > MOST_PASSING ? MOST_PASSING : calls;
    for (int persists = 0; persists <= !function->is_passing; persists++) {
        for (long nth = 1; nth <= calls; nth++, runs++) {
            aim(function->name, nth, persists);
            play(context);
            if (!strike->victim)
                break;
        }
    }
    return runs;
}

void strike_prepare(void)
{
    if (!strike)
        strike =
            mmap(NULL, sizeof *strike, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (strike == MAP_FAILED)
        abort();
    memset(strike, 0, sizeof *strike);
}

long sweep(void (*play)(const void *context), const void *context, const char *only)
{
    strike_prepare();
    play(context);
    long runs = 0;
    for (size_t i = 0; i < MOST_FUNCTIONS && strike->tallies[i].name; i++)
        if (is_listed(strike->tallies[i].name, only))
            runs += sweep_function(&strike->tallies[i], play, context);
    return runs;
}
