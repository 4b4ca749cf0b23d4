/* `millrace check` records its input, and plays that through checked builds of the stages in
 * several ways. The library stops a run at a stage's mistake. This compares the runs that end. */
#include "recording.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define DEFAULT_LANES 8
#define DEFAULT_BLOCKS 3
#define SHORT_LEASE_US 200
#define MOST_INPUT_MIB 256
#define MOST_INPUT_MESSAGES 1000000
#define BURST 64
#define TEXT_BYTES 1024
#define LEAST_PATIENCE_S 10.0

/* As floats, the first is next to nothing and the second is huge. */
#define FILL "checked=165"
#define OTHER_FILL "checked=90"

/* One way to run the input. */
struct trial {
    char name[64];
    uint32_t lanes, blocks, lease_us;
    const char *option; /* for custom stages */
    const char *remedy; /* if its results differ from the first's */
};

static const struct trial plain = {.lanes = 1, .blocks = 1, .lease_us = MR_OFF, .option = FILL};

struct check {
    const struct request *request;
    unsigned source_count;
    struct recording input;
    bool is_one_at_a_time;
    atomic_bool shows_notes; /* each run would repeat them */
};

/* A pipeline, and what it has been given and has given so far. */
struct session {
    struct check *check;
    mr_pipeline *pipeline;
    mr_reader *reader;
    struct recording *results;
    mr_writer *writers[MOST_SOURCES];
    unsigned writer_count, source;
    size_t next; /* of that source's messages */
    uint64_t written;
};

static void on_note(void *context, const char *note)
{
    if (((struct check *)context)->shows_notes)
        say("%s", note);
}

/* A stage that has been stopped never leaves, so its pipeline cannot be freed. */
static enum status refuse(int rc)
{
    say("%s", mr_last_error());
    if (rc != MR_EDEVICE && rc != MR_EDEADLINE)
        return WRONG_CALL;
    say("not fit for a GPU");
    exit_past_stage(FAILED);
}

/* ---- Stages ---- */

static bool is_custom(const char *spec)
{
    return strncmp(spec, "custom:", strlen("custom:")) == 0;
}

static bool can_be_guarded(const char *spec)
{
    return is_custom(spec) && strncmp(spec + name_length(spec) - 3, ".so", 3) != 0;
}

/* `add_first` adds the first. Reports at a period would differ from run to run. */
static int add_stages(const struct session *session, const char *option,
                      int (*add_first)(mr_pipeline *, const char *))
{
    const struct request *request = session->check->request;
    int (*add)(mr_pipeline *, const char *) = add_first;
    for (const struct spec *spec = request->specs; spec < request->specs + request->spec_count;
         spec++) {
        if (spec->role != STAGE)
            continue;
        const char *extra = can_be_guarded(spec->text) ? option : "";
        if (strncmp(spec->text, "flows,", strlen("flows,")) == 0)
            extra = "interval=0s";
        char *text;
        if (asprintf(&text, "%s%s%s", spec->text, *extra ? "," : "", extra) < 0) {
            say("no memory");
            _exit(FAILED);
        }
        int rc = add(session->pipeline, text);
        free(text);
        if (rc < 0)
            return rc;
        add = mr_stage_add;
    }
    return 0;
}

static int create(struct session *session, const struct trial *trial)
{
    struct mr_options options = session->check->request->options;
    options.backend = MR_BACKEND_CPU;
    options.cpu_width = trial->lanes;
    options.blocks = trial->blocks;
    options.lease_us = trial->lease_us;
    options.log = on_note;
    options.log_context = session->check;
    return mr_pipeline_create(&session->pipeline, &options);
}

/* ---- Running ---- */

/* Sources take turns, so that their messages meet the stages in the same order in every run.
 * Returns whether it has written any. */
static bool feed(struct session *session)
{
    const struct recording *results = session->results;
    for (; session->source < session->writer_count; session->source++, session->next = 0) {
        const struct messages *input = &session->check->input.sources[session->source];
        mr_writer *writer = session->writers[session->source];
        bool is_busy = results->count - results->statuses[MR_OUTPUT] < session->written;
        if (is_busy && (session->check->is_one_at_a_time || session->next == input->count))
            return false;
        if (session->next < input->count) {
            size_t most = session->check->is_one_at_a_time ? 1 : BURST;
            int count = mr_writer_write(writer, input->list + session->next,
                                        MIN(input->count - session->next, most), 0);
            if (count < 0 && count != MR_EAGAIN && count != MR_ECLOSED) {
                say("%s", mr_last_error());
                _exit(WRONG_CALL);
            }
            session->next += (size_t)MAX(count, 0);
            session->written += (size_t)MAX(count, 0);
            return count > 0;
        }
        mr_writer_close(writer);
    }
    return false;
}

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* The library finds an endless loop in a checked build. This is for code that it cannot watch, such
 * as a module's. A stage that is only slow lets the pipeline pause. */
static void look_for_hang(const struct session *session, double *quiet_since)
{
    double timeout_s = session->check->request->options.stop_timeout_ms / 1e3;
    if (cpu_seconds() - *quiet_since < LEAST_PATIENCE_S + 3 * timeout_s)
        return;
    if (mr_pipeline_pause(session->pipeline) == MR_EDEADLINE)
        mr_pipeline_stop(session->pipeline, MR_ABORT);
    mr_pipeline_resume(session->pipeline);
    *quiet_since = cpu_seconds();
}

static bool is_past_limit(const struct recording *input)
{
    return input->bytes > (uint64_t)MOST_INPUT_MIB << 20 || input->count > MOST_INPUT_MESSAGES;
}

/* Feeds the writers and records the results, to the end of the stream. Says why if it fails. */
static enum status see_through(struct session *session)
{
    struct mr_message messages[BURST];
    double quiet_since = cpu_seconds();
    mr_reader_format(session->reader, &session->results->format);
    for (;;) {
        int count = mr_reader_borrow(session->reader, messages, BURST, feed(session) ? 0 : 10);
        if (count == MR_EAGAIN) {
            look_for_hang(session, &quiet_since);
            continue;
        }
        if (count < 0)
            break;
        for (int i = 0; i < count; i++) {
            if (!recording_add(session->results, &messages[i])) {
                say("no memory for the messages");
                return FAILED;
            }
        }
        mr_reader_release(session->reader);
        quiet_since = cpu_seconds();
        if (session->results == &session->check->input && is_past_limit(session->results)) {
            say("the input is over the limit of %d MiB or %d messages; check a sample of it",
                MOST_INPUT_MIB, MOST_INPUT_MESSAGES);
            return WRONG_CALL;
        }
    }
    int rc = mr_pipeline_wait(session->pipeline, MR_FOREVER);
    if (rc == MR_ELOST && session->check->shows_notes)
        say("%s", mr_last_error());
    if (rc == 0 || rc == MR_ELOST)
        return CLEAN;
    refuse(rc);
    return session->writer_count ? FAILED : WRONG_CALL;
}

/* ---- The input ---- */

/* Sources cut their bytes to suit the stages. So those are here too, in a branch that no message
 * reaches. */
static int assemble_recorder(struct session *session)
{
    const struct request *request = session->check->request;
    int rc = create(session, &plain);
    if (rc == 0)
        rc = mr_branch_add(session->pipeline, "pass");
    if (rc == 0)
        rc = mr_reader_open(session->pipeline, MR_READ_OUTPUTS, &session->reader);
    if (rc == 0)
        rc = add_stages(session, "checked_for_gpu", mr_branch_add);
    if (rc == 0)
        rc = mr_sink_open(session->pipeline, "record:/dev/null");
    for (size_t i = 0; rc == 0 && i < request->spec_count; i++) {
        if (request->specs[i].role != SOURCE)
            continue;
        rc = mr_source_open(session->pipeline, request->specs[i].text);
        session->check->source_count++;
    }
    return rc;
}

static enum status record_input(struct check *check)
{
    struct session session = {.check = check, .results = &check->input};
    check->shows_notes = true;
    int rc = assemble_recorder(&session);
    if (rc == 0) {
        stop_begin(session.pipeline, check->request);
        rc = mr_pipeline_start(session.pipeline);
    }
    if (rc == 0 && isatty(STDIN_FILENO))
        say("reading the input; end it with Ctrl-C");
    enum status status = rc < 0 ? refuse(rc) : see_through(&session);
    stop_end();
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    mr_pipeline_destroy(session.pipeline);
    return status;
}

/* ---- Trials ---- */

static int assemble_trial(struct session *session, const struct trial *trial)
{
    int rc = create(session, trial);
    if (rc == 0)
        rc = add_stages(session, trial->option, mr_stage_add);
    if (rc == 0)
        rc =
            mr_reader_open(session->pipeline, MR_READ_OUTPUTS | MR_READ_VERDICTS, &session->reader);
    while (rc == 0 && session->writer_count < session->check->source_count) {
        mr_writer **writer = &session->writers[session->writer_count++];
        rc = mr_writer_open(session->pipeline, writer);
        if (rc == 0)
            rc = mr_writer_set_format(*writer, &session->check->input.format);
    }
    return rc < 0 ? rc : mr_pipeline_start(session->pipeline);
}

static enum status run_trial(struct check *check, const struct trial *trial, bool is_first,
                             struct recording *results)
{
    struct session session = {.check = check, .results = results};
    check->shows_notes = false;
    int rc = assemble_trial(&session, trial);
    check->shows_notes = is_first;
    enum status status = rc < 0 ? refuse(rc) : see_through(&session);
    if (status == CLEAN && !recording_add_counters(results, session.pipeline)) {
        say("no memory");
        status = FAILED;
    }
    mr_pipeline_destroy(session.pipeline);
    return status;
}

/* Gives what it finds in *likeness, and a difference in `text`. */
static enum status compare_trial(struct check *check, const struct trial *trial,
                                 const struct recording *first, enum likeness *likeness,
                                 char text[TEXT_BYTES])
{
    struct recording results = {0};
    enum status status = run_trial(check, trial, false, &results);
    *likeness = status == CLEAN ? compare_results(first, &results, text, TEXT_BYTES) : SAME;
    recording_free(&results);
    return status;
}

/* Even one block may run messages out of order. So before the trial gets the blame, both runs are
 * repeated with one message at a time. */
static void explain_difference(struct check *check, const struct trial *trial, const char *text)
{
    struct recording first = {0};
    char lasting[TEXT_BYTES];
    enum likeness likeness = SAME;
    check->is_one_at_a_time = true;
    if (run_trial(check, &plain, false, &first) == CLEAN)
        compare_trial(check, trial, &first, &likeness, lasting);
    recording_free(&first);
    if (likeness == DIFFERENT)
        say("the results differ with %s, from those with one lane and one block:\n%s\n%s",
            trial->name, lasting, trial->remedy);
    else
        say("the results differ with the order in which messages run:\n%s\nMessages run at once "
            "and finish in any order. What depends on earlier messages belongs in a step, or in "
            "the state of a key.",
            text);
    say("not fit for a GPU");
}

static enum status run_trials(struct check *check, const struct recording *first)
{
    const struct mr_options *options = &check->request->options;
    uint32_t lanes = options->cpu_width ? options->cpu_width : DEFAULT_LANES;
    uint32_t blocks =
        options->blocks && options->blocks != MR_ALL ? options->blocks : DEFAULT_BLOCKS;
    struct trial trials[] = {
        {"other bytes in new memory", 1, 1, MR_OFF, OTHER_FILL,
         "Outputs, the scratch, the workspace and the task memory are not cleared. Fill all of "
         "each output, and write before you read. Results must not depend on a clock either."},
        {"", lanes, 1, MR_OFF, FILL,
         "A GPU has 32 lanes in a warp, and more in a block. Go from mr_lane() in steps of "
         "mr_width(), and combine the lanes' results with mr_reduce() or mr_sum(). If the outputs "
         "are floats, declare setup->output.element."},
        {"", 1, blocks, MR_OFF, FILL,
         "The slices of a message, and the tasks of a phase, run at once and in any order."},
        {"short leases", MIN(lanes, 2), MIN(blocks, 2), SHORT_LEASE_US, FILL,
         "After a yield, the hook starts again at its top. Go on from mr_progress(), find outputs "
         "with mr_rewritten(), and keep the rest in mr_scratch(), since the workspace is lost."},
    };
    snprintf(trials[1].name, sizeof trials[1].name, "%u lanes", lanes);
    snprintf(trials[2].name, sizeof trials[2].name, "%u blocks", blocks);
    bool assumes_floats = false;
    for (size_t i = 0; i < sizeof trials / sizeof *trials; i++) {
        char text[TEXT_BYTES];
        enum likeness likeness;
        enum status status = compare_trial(check, &trials[i], first, &likeness, text);
        if (status != CLEAN)
            return status;
        if (likeness == DIFFERENT) {
            explain_difference(check, &trials[i], text);
            return FAILED;
        }
        assumes_floats |= likeness == SAME_IF_FLOATS;
    }
    if (assumes_floats)
        say("the outputs have no type, and were taken for floats that may differ in their last "
            "bits; a set-up can declare that in setup->output.element");
    say("%" PRIu64 " messages: passed %" PRIu64 ", filtered %" PRIu64 ", failed %" PRIu64,
        check->input.count, first->statuses[MR_PASSED], first->statuses[MR_FILTERED],
        first->statuses[MR_FAILED]);
    if (first->statuses[MR_FAILED] == check->input.count) {
        say("every message failed, so this shows little; mend the stage, or give it other input");
        return FAILED;
    }
    say("fit for a GPU: the same results with 1 and %u lanes, 1 and %u blocks, and short leases",
        lanes, blocks);
    return CLEAN;
}

static enum status check_input(struct check *check)
{
    if (!check->input.count) {
        say("the input has no messages, so the stages were compiled and not run");
        return CLEAN;
    }
    struct recording first = {0};
    enum status status = run_trial(check, &plain, true, &first);
    if (status == CLEAN)
        status = run_trials(check, &first);
    recording_free(&first);
    return status;
}

enum status check_stages(const struct request *request)
{
    bool has_stage = false;
    for (const struct spec *spec = request->specs; spec < request->specs + request->spec_count;
         spec++) {
        has_stage |= spec->role == STAGE;
        if (spec->role == STAGE && is_custom(spec->text) && !can_be_guarded(spec->text))
            say("%.*s is compiled already, so only its results are compared; give its source to "
                "have it guarded",
                name_length(spec->text), spec->text);
    }
    if (!has_stage) {
        say("check needs a stage, as in --stage custom:FILE");
        return WRONG_CALL;
    }
    crash_prepare();
    struct check check = {.request = request};
    enum status status = record_input(&check);
    if (status == CLEAN)
        status = check_input(&check);
    recording_free(&check.input);
    return status;
}
