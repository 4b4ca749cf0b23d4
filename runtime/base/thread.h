/* Time, threads, and the way in which host threads wait for one another. */
#ifndef MILLRACE_RUNTIME_BASE_THREAD_H
#define MILLRACE_RUNTIME_BASE_THREAD_H

#include <millrace/device.h>

#include <pthread.h>
#include <stdatomic.h>

#define MR_US UINT64_C(1000)
#define MR_MS (1000 * MR_US)
#define MR_SECOND (1000 * MR_MS)
#define MR_NEVER UINT64_MAX

/* The mr_clock_ns() at which a time-out of the API ends. */
uint64_t mr_deadline_ns(int timeout_ms);

/* Waits for `events` on `fd`, or for `stop_fd` to be readable; either may be -1.
 * Returns whether `fd` is ready. It may return early. */
bool mr_poll_until(int fd, short events, int stop_fd, uint64_t deadline_ns);

/* Starts a thread that takes no signals, on `cpus` if that is not empty. */
int mr_thread_start(pthread_t *thread, const char *name, const cpu_set_t *cpus,
                    void *(*main)(void *), void *argument);

/* An eventfd for one sleeper. The sleeper arms it, checks its condition again and then sleeps; a
 * waker changes the condition and then calls mr_waker_wake(). Both the change and the check must be
 * sequentially consistent: with only release and acquire, each side can miss the other's store. */
struct mr_waker {
    atomic_bool is_armed;
    int fd;
};

int mr_waker_open(struct mr_waker *waker);
void mr_waker_close(struct mr_waker *waker);
void mr_waker_arm(struct mr_waker *waker);
void mr_waker_sleep(struct mr_waker *waker, uint64_t deadline_ns);

/* Makes the descriptor readable until the next arming. Safe in a signal handler. */
void mr_waker_ring(struct mr_waker *waker);

static inline void mr_waker_wake(struct mr_waker *waker)
{
    if (atomic_load(&waker->is_armed) && atomic_exchange(&waker->is_armed, false))
        mr_waker_ring(waker);
}

/* A yield to a thread that computes gives it a whole time slice, which is milliseconds, whereas a
 * thread that wakes from sleep gets the core back at once. So after a slow yield the caller's core
 * counts as crowded for a while. It then does not yield, and should sleep in place of spinning. */
void mr_yield(void);
bool mr_core_is_crowded(void);

/* The brief spin that comes before a sleep. Start it zeroed, but for shares_cores. */
struct mr_spin {
    bool shares_cores; /* what is awaited may need this core */
    uint32_t rounds;
    uint64_t started_ns;
};

/* Waits a moment. Returns false once it is time to sleep, which may be at the first call. */
bool mr_spin(struct mr_spin *spin);

#endif
