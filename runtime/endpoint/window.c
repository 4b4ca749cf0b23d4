#include "window.h"

#include <runtime/base/thread.h>

#define FIRST_SIZE 16
#define OLD_NS (100 * MR_MS)

uint64_t mr_window_admit(struct mr_window *window, uint64_t entered, uint64_t waiting,
                         uint64_t wanted)
{
    uint64_t now = mr_clock_ns();
    bool has_left = entered - waiting >= window->timed, is_old = now > window->timed_ns + OLD_NS;
    if (!window->size)
        window->size = FIRST_SIZE;
    else if (!has_left && is_old)
        window->size = 1;
    else if (has_left && !is_old && window->was_short)
        window->size *= 2;

    uint64_t admitted = mr_min(wanted, window->size - mr_min(window->size, waiting));
    if (has_left) {
        window->timed = entered + admitted;
        window->timed_ns = now;
        window->was_short = false;
    }
    window->was_short |= admitted < wanted;
    return admitted;
}
