/* What the suites share. MILLRACE_TEST_BACKEND picks the back end (default: cpu).
 * Asking for cuda where it cannot start is a failure, unless MILLRACE_TEST_MAY_SKIP is set. */
#ifndef MILLRACE_TESTS_SUPPORT_H
#define MILLRACE_TESTS_SUPPORT_H

#include <millrace/millrace.h>

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define WAIT_MS 120000 /* a time limit, never a measure of speed */
#define MIB ((size_t)1 << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* ThreadSanitizer is some twenty times slower, and finds races in short runs too. */
#ifdef __SANITIZE_THREAD__
#define SLOWNESS 4
#elif defined __SANITIZE_ADDRESS__
#define SLOWNESS 2
#else
#define SLOWNESS 1
#endif

#define AWAIT(condition)                                                                           \
    for (int looks = 0; !(condition); looks++, nap_us(1000))                                       \
    assert_true(looks < WAIT_MS)

/* Fails the test, with the library's message, if `rc` is an error. Else it is `rc`. */
#define ok(rc) checked(rc, __FILE__, __LINE__)
int checked(int rc, const char *file, int line);

/* Checks the code, and that the message holds `words`. */
#define assert_fails(rc, code, words) check_failure(rc, code, words, __FILE__, __LINE__)
void check_failure(int rc, int code, const char *words, const char *file, int line);

#define run_on_backend(tests) (backend_is_usable() ? cmocka_run_group_tests(tests, NULL, NULL) : 77)
bool backend_is_usable(void);
bool is_cuda(void);
bool is_launch_blocking(void);

struct rig {
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
};

/* The back end and the struct's size are filled in, and a drain has WAIT_MS by default. `stages`
 * are specs joined by spaces, and may name those in stages/. `what` is the reader's. */
mr_pipeline *pipeline_of(struct mr_options options, const char *stages);
struct rig rig_make(struct mr_options options, const char *stages, unsigned what);
struct rig rig_start(struct mr_options options, const char *stages, unsigned what);

/* Waits for a clean end, but for messages that failed. */
void await_end(mr_pipeline *pipeline);

/* Drains, checks that the counts add up, destroys, and returns the counts. */
struct mr_counters rig_end(struct rig rig);

struct mr_counters counters_of(const mr_pipeline *pipeline);
void await_parking(const mr_pipeline *pipeline);
void await_launches(const mr_pipeline *pipeline, uint64_t more);
void nap_us(unsigned microseconds);

/* A launch that was on its way at a stop may arrive after the wait. It then leaves at once. */
void await_departure(const mr_pipeline *pipeline);

struct mr_message borrow_one(mr_reader *reader);

/* Sends `text`, and checks that it comes back with `add` added to every byte. */
void round_trip(struct rig rig, const char *text, int add);

/* Streams `count` numbered messages of varied sizes up to `max_size` through stages that add `add`
 * to every byte, and checks that each comes back once, whole and in order. */
void stream_numbered(struct rig rig, uint64_t count, size_t max_size, int add);

/* Checks device memory, whose bytes have had `add` added. */
void assert_holds(const void *on_device, const void *wanted, size_t size, int add);

/* An shm server at socket_spec(), with `words` as its options, and a pipeline attached to it. */
const char *socket_spec(void);
mr_pipeline *server_start(struct mr_options options, const char *stages, const char *words);
struct mr_counters server_end(mr_pipeline *server);
struct rig attach(size_t max_bytes, unsigned what);
void await_sessions(const mr_pipeline *server, uint64_t count);

/* A log that keeps its notes. The context is one of these. */
struct notes {
    pthread_mutex_t mutex;
    char text[16384];
};

void keep_note(void *context, const char *note);
bool has_note(struct notes *notes, const char *words);

uint64_t next_random(uint64_t *state);
void fill_random(void *data, size_t size, uint64_t seed);

/* A temporary file. The path is valid until the next call, which removes the file. */
const char *file_of(const void *contents, size_t size);

#endif
