/* Makes calls fail, one after another. The linker sends the product's calls here: see wrap.h. */
#ifndef MILLRACE_TESTS_FAULTS_STRIKE_H
#define MILLRACE_TESTS_FAULTS_STRIKE_H

#include <stdbool.h>

/* Calls `play` once with no failure, and then twice for each call that it made: with that call
 * failing alone, and with every later one failing too. Each function's calls are counted apart, so
 * that the threads' timing hardly changes which one is meant. `only` is NULL, or the names to
 * fail, with a space before and after each. Returns the number of runs in which a call failed. */
long sweep(void (*play)(const void *context), const void *context, const char *only);

/* Forgets the sweep before. It must precede the fork of a child that outlives a run. */
void strike_prepare(void);

/* `play` puts these around the calls that count. They hold for forked children too. */
void strike_begin(void);
void strike_end(void);

/* The first call that has failed in this run, or NULL. */
const char *strike_victim(void);

/* Which calls fail in this run, in words. */
const char *strike_plan(void);

/* Whether `message` gives the reason for which some call has failed in this run. */
bool strike_is_explained_by(const char *message);

/* Called ahead of each call that can fail. `error` is the errno that the product will be given,
 * or 0 if the call has no way to give one. */
bool strikes_with(const char *name, int error);

static inline bool strikes(const char *name)
{
    return strikes_with(name, 0);
}

/* For a call that is repeated while a thread waits, and whose failures pass. It only ever fails
 * alone, and only the first few times are tried. */
bool strikes_in_passing(const char *name, int error);

/* While this is set, the thread's calls are not counted. Volatile, since compilers assume that
 * an allocator reads no variable of ours. */
extern _Thread_local volatile bool is_spared;

/* None of this process's calls is counted from here on. */
void spare_process(void);

#endif
