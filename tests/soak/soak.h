/* The soak is four processes. A supervisor forks the streamer, which runs the pipelines, and two
 * ZeroMQ peers, a sender and a receiver. They share the board. */
#ifndef MILLRACE_TESTS_SOAK_H
#define MILLRACE_TESTS_SOAK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define PATIENCE_S 60 /* a time limit, never a measure of speed */
#define MIB ((uint64_t)1 << 20)
#define SKIPPED 77
#define LIVES 1024    /* senders whose messages may be on their way at once */
#define PEER_HWM 64   /* keeps libzmq's queues small beside the allowance for growth */
#define MOST_RESTS 16 /* at which memory is measured */

struct plan {
    const char *backend;
    uint64_t seconds, seed, least_messages;
    char inlet[64], outlet[64]; /* ZeroMQ endpoints */
};

enum chaos {
    /* The streamer makes these. */
    WRITER_STALL,
    READER_STALL,
    TRICKLE,
    PAUSE,
    UPDATE,
    PARKING,
    /* The supervisor makes these. */
    FREEZE,
    SENDER_KILLED,
    SENDER_FINISHED,
    RECEIVER_KILLED,
    CHAOS_KINDS
};

struct memory {
    uint64_t resident_bytes, pinned_bytes;
};

struct board {
    _Atomic uint64_t chaos[CHAOS_KINDS];
    _Atomic uint64_t messages, bytes; /* checked so far, brought up to date after each chaos */
    atomic_bool has_failed;
    atomic_bool is_ready;            /* the streamer's sockets are bound */
    atomic_bool is_hushed;           /* nobody sends, so that the pipelines park */
    atomic_bool is_ending;           /* the streamer wants the last sender finished */
    atomic_bool has_sender_ended;    /* the supervisor's answer */
    atomic_bool should_sender_rest;  /* until it is killed */
    _Atomic uint64_t sender_end;     /* its answer: the id after that of its last message */
    _Atomic uint64_t arrived[LIVES]; /* for each sender, the id after the latest one checked */
    _Atomic uint64_t relayed[LIVES]; /* likewise at the receivers */
    _Atomic uint64_t received, received_version;

    /* The streamer's results, which are read once it has exited. */
    uint64_t filtered, from_peers, to_peers, launches, most_pinned_bytes;
    struct memory early, late;
};

extern struct plan plan;
extern struct board *board;

/* Prints the reason with the seed, and ends this process. The supervisor ends the rest. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Fails, with the library's message, if `rc` is an error. Else it is `rc`. */
int must(int rc, const char *what);

double now_s(void);
void nap_us(uint64_t microseconds);

/* One nap of a wait for `what`, which fails once that has taken too long. */
void keep_waiting(double began_s, const char *what);

static inline uint64_t hash(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static inline uint64_t random_below(uint64_t *state, uint64_t limit)
{
    return hash(*state += 0x9e3779b97f4a7c15) % limit;
}

/* One of the kinds from `first` up to `end`: any that has not happened yet, else a random one. */
enum chaos pick_chaos(uint64_t *random, enum chaos first, enum chaos end);
bool has_all_chaos_happened(void);

/* The processes. Each returns its exit status; the peers run until they are killed. */
int supervise(void);
int run_streamer(void);
int run_sender(uint64_t life);
int run_receiver(void);

void report_progress(double seconds);
void report_summary(double seconds);

#endif
