/* The primitives of device.h on host threads. They need nothing from the library, so a compiled
 * stage stands alone. */
#ifndef MILLRACE_DETAIL_DEVICE_CPU_H
#define MILLRACE_DETAIL_DEVICE_CPU_H

#include <sched.h>
#include <time.h>

#define MR_CPU_MAX_WIDTH 32

/* The threads that stand in for one block. */
struct mr_team {
    uint64_t arrivals; /* at barriers, ever */
    uint64_t cells[MR_CPU_MAX_WIDTH];
};

MR_FN uint64_t mr_load_relaxed(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

MR_FN uint64_t mr_load_acquire(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

MR_FN void mr_store_relaxed(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

MR_FN void mr_store_release(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

MR_FN void mr_store_fence_sys(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

MR_FN uint64_t mr_load_ordered_sys(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

#define mr_load_relaxed_sys mr_load_relaxed
#define mr_load_acquire_sys mr_load_acquire
#define mr_store_relaxed_sys mr_store_relaxed
#define mr_store_release_sys mr_store_release

MR_FN uint64_t mr_atomic_add(uint64_t *word, uint64_t value)
{
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `type` is one */
#define MR_DEFINE_ADD(name, type)                                                                  \
    MR_FN type name(type *number, type value)                                                      \
    {                                                                                              \
        type old, sum;                                                                             \
        __atomic_load(number, &old, __ATOMIC_RELAXED);                                             \
        do                                                                                         \
            sum = old + value;                                                                     \
        while (!__atomic_compare_exchange(number, &old, &sum, true, __ATOMIC_RELAXED,              \
                                          __ATOMIC_RELAXED));                                      \
        return old;                                                                                \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

MR_DEFINE_ADD(mr_atomic_add_u32, uint32_t)
MR_DEFINE_ADD(mr_atomic_add_float, float)
MR_DEFINE_ADD(mr_atomic_add_double, double)

MR_FN uint64_t mr_atomic_arrive(uint64_t *word)
{
    return __atomic_fetch_add(word, 1, __ATOMIC_ACQ_REL);
}

MR_FN uint64_t mr_atomic_add_ordered(uint64_t *word, uint64_t value)
{
    return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL);
}

MR_FN uint64_t mr_atomic_swap(uint64_t *word, uint64_t value)
{
    return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL);
}

MR_FN bool mr_atomic_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

MR_FN uint64_t mr_atomic_max(uint64_t *word, uint64_t value)
{
    uint64_t old = mr_load_relaxed(word);
    while (old < value && !mr_atomic_swap_if(word, old, value))
        old = mr_load_relaxed(word);
    return old;
}

MR_FN struct mr_vector mr_load_fresh(const struct mr_vector *from)
{
    return *from;
}

__attribute__((no_sanitize("thread"))) MR_FN struct mr_vector
mr_peek_vector(const struct mr_vector *from)
{
    return *from;
}

#define mr_poll_word mr_load_acquire
#define mr_post_word mr_store_release
#define mr_poll_vector_sys mr_poll_vector
#define mr_post_vector_sys mr_post_vector
#define mr_fetch_add mr_atomic_add
#define mr_fetch_max mr_atomic_max
#define mr_post_add mr_atomic_add
#define mr_post_max mr_atomic_max
#define mr_log2(value) (31U - (uint32_t)__builtin_clz(value))
#define mr_ticks() ((uint32_t)mr_clock_ns())

MR_FN uint64_t mr_fetch_swap_if(uint64_t *word, uint64_t expected, uint64_t value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return expected;
}

MR_FN void mr_fence(void)
{
}

MR_FN void mr_fence_sys(void)
{
}

MR_FN struct mr_vector mr_poll_vector(const struct mr_vector *from)
{
    struct mr_vector value;
    value.low = mr_poll_word(&from->low);
    value.high = mr_poll_word(&from->high);
    return value;
}

MR_FN void mr_post_vector(struct mr_vector *to, struct mr_vector value)
{
    mr_post_word(&to->high, value.high);
    mr_post_word(&to->low, value.low);
}

MR_FN uint64_t mr_clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

#ifdef MR_CHECKED
#include "checked.h"
#undef MR_FN
#define MR_FN MR_UNCHECKED_FN /* until checked_calls.h */
#endif

/* There may be more threads than cores, so every wait gives its core away. */
MR_FN void mr_pause(uint32_t spins)
{
#ifdef MR_CHECKED
    mr_checker->pause(spins, MR_FRAME);
#else
    const struct timespec nap = {0, 50000};
    if (spins < 200)
        sched_yield();
    else
        nanosleep(&nap, NULL);
#endif
}

MR_FN struct mr_group mr_group_within(struct mr_group block, uint32_t kind)
{
    struct mr_group thread = {MR_THREAD, 0, 1, NULL};
    return kind == MR_THREAD ? thread : block;
}

MR_FN void mr_group_sync(struct mr_group group)
{
    if (group.width == 1)
        return;
#ifdef MR_CHECKED
    mr_checker->sync(MR_FRAME);
#else
    uint64_t all = (mr_atomic_arrive(&group.team->arrivals) / group.width + 1) * group.width;
    for (uint32_t spins = 0; mr_load_acquire(&group.team->arrivals) < all; spins++)
        mr_pause(spins);
#endif
}

MR_FN uint64_t mr_group_reduce(struct mr_group group, enum mr_reduction how, uint64_t value)
{
    if (group.width == 1)
        return value;
    group.team->cells[group.lane] = value;
    mr_group_sync(group);
    value = group.team->cells[0];
    for (uint32_t lane = 1; lane < group.width; lane++)
        value = mr_combine(how, value, group.team->cells[lane]);
    mr_group_sync(group);
    return value;
}

MR_FN bool mr_group_any(struct mr_group group, bool flag)
{
    return mr_group_reduce(group, MR_MAX, flag) != 0;
}

MR_FN uint64_t mr_group_share(struct mr_group group, uint64_t value)
{
    return mr_group_reduce(group, MR_MAX, group.lane == 0 ? value : 0);
}

#endif
