/* The parts of the command. */
#ifndef MILLRACE_CLI_CLI_H
#define MILLRACE_CLI_CLI_H

#include <millrace/millrace.h>

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum status { CLEAN, FAILED, WRONG_CALL };

enum role { SOURCE, STAGE, BRANCH, TEE, SERVER, SINK, DEAD_LETTERS };

struct spec {
    enum role role;
    const char *text;
};

static inline bool is_stage(struct spec spec)
{
    return spec.role == STAGE || spec.role == BRANCH;
}

static inline bool begins_branch(struct spec spec)
{
    return spec.role == BRANCH || spec.role == TEE;
}

static inline bool takes_messages_in(struct spec spec)
{
    return spec.role == SOURCE || spec.role == SERVER;
}

static inline bool is_sink(struct spec spec)
{
    return spec.role == SINK || spec.role == DEAD_LETTERS;
}

static inline bool is_of_kind(const char *spec, const char *kind)
{
    return strcspn(spec, ":,") == strlen(kind) && strncmp(spec, kind, strlen(kind)) == 0;
}

struct request {
    struct mr_options options;
    struct spec *specs; /* the caller frees it */
    size_t spec_count;
    const char *summary_path;
    const char *metrics_address;
    bool wants_help;
};

/* A figure and its unit, for people to read. */
struct words {
    char text[32];
};

/* Writes up to `size` bytes of users' text, with its control characters shown and not obeyed. */
void write_safely(FILE *to, const char *text, size_t size);

/* Writes one line to standard error. Control characters in users' text are shown, not obeyed. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The length of a spec's kind and argument. Options may be secret, so notes and pages have none. */
int name_length(const char *spec);

/* Says why if what has been printed cannot be written. */
enum status flush_output(void);

void print_help(FILE *to);
enum status print_help_on(const char *kind);

double clock_seconds(clockid_t clock);

/* `argv` starts at "top". */
enum status top(int argc, char **argv);

/* `argv` starts at "run" or "check". */
bool parse_request(int argc, char **argv, struct request *request);
enum status run(const struct request *request);
enum status check_stages(const struct request *request);

/* Checks, touching nothing, that the summary can be written and that no output replaces an input.
 */
bool check_files(const struct request *request);

/* Each says why it refuses. The list of CPUs may be NULL, and the library has read it already. */
bool check_order(const struct request *request);
bool check_cpus(const char *list);

void raise_descriptor_limit(void);

/* Between the two, SIGINT and SIGTERM stop the pipeline. A second signal bounds the process's life,
 * even after the end. */
void stop_begin(mr_pipeline *pipeline, const struct request *request);
void stop_end(void);

/* From here on, a stage that crashes on the cpu fails its pipeline. */
void crash_prepare(void);

/* Ends the process, whose pipeline cannot be freed since a stage will never leave. */
_Noreturn void exit_past_stage(enum status status);

/* Prepare before any thread starts, and end before the pipeline is destroyed. */
void reload_prepare(void);
void reload_begin(mr_pipeline *pipeline, const struct request *request);
void reload_end(void);

/* Has the reloading thread take SIGINT and SIGTERM in the caller's place, or give them back. */
void reload_take_stop_signals(bool takes);

/* Tells systemd, if it started this process, how the pipeline is. End once the pipeline has. */
void service_begin(mr_pipeline *pipeline);
void service_end(void);

/* Replaces an earlier run's summary, which would speak for this one if it were killed. */
void summary_begin(mr_pipeline *pipeline, const char *path);

/* Reports on a pipeline that has ended. `failure` is its error, or NULL. */
enum status summarise(mr_pipeline *pipeline, const char *failure, const char *path);

#endif
