#include "strike.h"

#include <stdatomic.h>
#include <stddef.h>

_Thread_local volatile bool is_spared;

static atomic_long countdown;
static atomic_bool is_on, goes_on;
static const char *_Atomic victim;

void strike_at(long nth, bool persists)
{
    victim = NULL;
    countdown = nth;
    goes_on = persists;
    is_on = true;
}

const char *strike_end(void)
{
    is_on = false;
    return victim;
}

bool strikes(const char *name)
{
    if (!is_on || is_spared)
        return false;
    long left = --countdown;
    if (left == 0)
        victim = name;
    return left == 0 || (left < 0 && goes_on);
}
