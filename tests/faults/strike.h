/* Makes the nth call that can fail do so. The linker sends the library's calls here: see wraps.c.
 */
#ifndef MILLRACE_TESTS_FAULTS_STRIKE_H
#define MILLRACE_TESTS_FAULTS_STRIKE_H

#include <stdbool.h>

/* Counts from 1, over all threads. If it `persists`, every later call fails too. */
void strike_at(long nth, bool persists);

/* Ends the strike, and returns the name of the first call that failed, or NULL. */
const char *strike_end(void);

/* Called ahead of each such call. */
bool strikes(const char *name);

/* While this is set, the thread's calls are not counted. Volatile, since compilers assume that
 * an allocator reads no variable of ours. */
extern _Thread_local volatile bool is_spared;

/* The library's allocations that have not been freed. */
int live_allocations(void);

#endif
