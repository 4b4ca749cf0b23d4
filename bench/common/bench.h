/* What the parts of millrace-bench share. Any failure or wrong message ends the program. */
#ifndef MILLRACE_BENCH_BENCH_H
#define MILLRACE_BENCH_BENCH_H

#include "message.h"

#include <millrace/millrace.h>

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

#define WAIT_MS 20000
#define RUNS 5 /* a rate is the median of this many */
#define MOST_RUNS 99
#define MOST_SECONDS 60 /* of a run */
#define WRITER_CPU 4
#define READER_CPU 2
#define APART 128 /* bytes between what different threads write */
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Defaults, unless the command line changes them. */
extern struct mr_options bench_options;

enum baselines { USUAL_BASELINES, NO_BASELINES, ALL_BASELINES };

/* What else the command line asks for. Zero is the default of each. */
extern struct settings {
    int runs;
    double seconds;     /* of each run of load, chain, processes and crowding */
    const char *points; /* of load */
    enum baselines baselines;
    bool is_bytewise; /* load and chain use custom_flip() */
} bench_settings;

int runs_or(int usual);
double seconds_or(double usual);

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
int must(int rc);
/* Zeroed, and aligned to APART. Free it with free(). */
void *allocate_apart(size_t bytes);
double clock_ns(clockid_t clock);
double now_ns(void);
double process_cpu_ns(void);
double percentile(double *values, size_t count, double percent);

/* `cpu` is a wish: a machine without it runs the thread anywhere. */
pthread_t start_on(int cpu, void *(*main)(void *), void *argument);

bool has_gpu(void);
/* Whether the CUDA baseline `what` is left out, as on the cpu back end. If so, it says so. */
bool skips_baseline(const char *what);

/* For a loop with nothing to do. It yields only to the cpu back end, which needs the cores. */
void relax(void);

/* For each turn of a polling loop. It ends the program after WAIT_MS with no progress. */
struct patience {
    uint64_t idle_turns;
    double deadline_ns;
};
void keep_polling(struct patience *patience, bool has_progressed);

/* Both print the figure and keep it for the JSON, unless it is NAN. */
double record(const char *name, double value);
void headline(const char *name, double value);

/* Likewise for the next point of a curve, given as {"name", value} pairs. A NAN is left out. */
struct field {
    const char *name;
    double value;
};
void record_point(const char *curve, const struct field *fields);
#define RECORD_POINT(curve, ...) record_point(curve, (struct field[]){__VA_ARGS__, {NULL, 0}})

struct rig {
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
};

/* A pipeline that has the stage, but no ends. */
mr_pipeline *pipeline_with(const char *stage);
/* The spec of a stage like flip, compiled at run time from a temporary file. */
const char *custom_flip(void);

struct rig rig_start(const char *stage);
struct rig rig_start_chain(const char *stage, unsigned copies);
void rig_end(struct rig rig);
/* Sends 64 B, blocks for the answer, and checks it. */
double round_trip_us(struct rig rig);

/* Both record under that name, and return the p50. A floor that is left out is NAN. */
double record_percentiles(const char *prefix, double *times_us, size_t count);
double measure_floor(const char *name);

/* Times round trips of 64 B for a while, and returns how many. With no rig they are the graph's. */
size_t sample_round_trips(const struct rig *rig, double seconds, double *times_us, size_t capacity);

/* What the program does when measure_processes() runs it with CHILD_FLAG. */
#define CHILD_FLAG "--child"
int run_as_child(const char *way, int index, double seconds);

void measure_latency(void);
void measure_load(void);
void measure_chain(void);
void measure_sizes(void);
void measure_scaling(void);
void measure_resources(void);
void measure_processes(void);
void measure_throughput(void);
void measure_sockets(void);
void measure_crowding(void);
void measure_datagrams(void);
void measure_detector(void);
void measure_frames(void);
void measure_idleness(void);
void measure_signal(void);
void measure_peers(void);
void measure_registered(void);

#endif
