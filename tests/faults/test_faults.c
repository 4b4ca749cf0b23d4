/* Runs each scenario again and again, and fails one more of its calls each time: that call alone,
 * and then all from it on. A run has to give the right result or a clear error, and leak nothing.
 */
#include "strike.h"
#include "suites.h"

#ifdef HAS_STAND_IN
#include "driver.h"
#endif

#include <runtime/error.h>

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#ifdef HAS_STAND_IN
#define DEALT_TO "all"
#else
#define DEALT_TO "0,1"
#endif

#define WRONG 1 /* a run's result, beside 0 and the errors */
#define UNEXPLAINED "nobody said why"

static void save(const char *path, const char *bytes, size_t size)
{
    FILE *file = fopen(path, "we");
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    fclose(file);
}

static bool holds(const char *path, const char *text)
{
    char found[256] = "";
    FILE *file = fopen(path, "re");
    size_t size = fread(found, 1, sizeof found - 1, file);
    fclose(file);
    return size == strlen(text) && strcmp(found, text) == 0;
}

/* Each spec starts with a mark: < for a source, | a stage, > a sink and = a server. */
static int add(mr_pipeline *pipeline, const char *const *specs)
{
    int rc = 0;
    for (; rc == 0 && *specs; specs++)
        rc = (**specs == '<'   ? mr_source_open
              : **specs == '|' ? mr_stage_add
              : **specs == '>' ? mr_sink_open
                               : mr_serve_open)(pipeline, *specs + 1);
    return rc;
}

static int run_to_end(mr_pipeline *pipeline, const char *const *specs)
{
    int rc = add(pipeline, specs);
    rc = rc < 0 ? rc : mr_pipeline_start(pipeline);
    rc = rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
    return rc;
}

static int start_and_abort(mr_pipeline *pipeline, const char *const *specs)
{
    int rc = add(pipeline, specs);
    rc = rc < 0 ? rc : mr_pipeline_start(pipeline);
    mr_pipeline_stop(pipeline, MR_ABORT);
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

static int embedded(mr_pipeline *pipeline)
{
    static const char large[5000] = "WARN";
    mr_writer *writer;
    mr_reader *reader;
    mr_client *client;
    struct mr_message result = {0};
    int rc = mr_writer_open(pipeline, &writer);
    rc = rc < 0 ? rc : mr_client_open(pipeline, 64, &client);
    rc = rc < 0 ? rc : mr_stage_add(pipeline, "match:patterns");
    rc = rc < 0 ? rc : mr_reader_open(pipeline, MR_READ_ON_DEVICE, &reader);
    rc = rc < 0 ? rc : mr_pipeline_start(pipeline);
    rc = rc < 0 ? rc : mr_stage_update(pipeline, 0, NULL);
    rc = rc < 0 ? rc : mr_writer_send(writer, large, sizeof large, WAIT_MS);
    rc = rc < 0 ? rc : mr_reader_borrow(reader, &result, 1, WAIT_MS);
    if (rc > 0 && (result.size != sizeof large || memcmp(result.data, large, sizeof large) != 0))
        return WRONG;
    rc = rc < 0 ? rc : mr_reader_release_after(reader, 1, NULL);
    mr_pipeline_stop(pipeline, MR_DRAIN);
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

/* The same block of the pool goes to each of two devices. */
static int dealt(mr_pipeline *pipeline)
{
    static const char large[5000] = "WARN";
    mr_writer *writer;
    mr_reader *reader;
    int rc = mr_writer_open(pipeline, &writer);
    rc = rc < 0 ? rc : mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader);
    rc = rc < 0 ? rc : mr_pipeline_start(pipeline);
    for (int i = 0; i < 2 && rc >= 0; i++) {
        struct mr_message result = {0};
        rc = mr_writer_send(writer, large, sizeof large, WAIT_MS);
        rc = rc < 0 ? rc : mr_reader_borrow(reader, &result, 1, WAIT_MS);
        if (rc > 0 && result.size != sizeof large)
            return WRONG;
        mr_reader_release(reader);
    }
    mr_pipeline_stop(pipeline, MR_DRAIN);
    return rc < 0 ? rc : mr_pipeline_wait(pipeline, WAIT_MS);
}

/* A server, and a pipeline that attaches to it and borrows on the device. */
static int shared(mr_pipeline *server)
{
    const struct mr_options options = {sizeof options, .attach = "shm:socket"};
    mr_pipeline *guest = NULL;
    mr_writer *writer;
    mr_reader *reader;
    struct mr_message result = {0};
    int rc = mr_serve_open(server, "shm:socket,max_message=100");
    rc = rc < 0 ? rc : mr_pipeline_start(server);
    rc = rc < 0 ? rc : mr_pipeline_create(&guest, &options);
    rc = rc < 0 ? rc : mr_writer_open(guest, &writer);
    rc = rc < 0 ? rc : mr_reader_open(guest, MR_READ_ON_DEVICE, &reader);
    rc = rc < 0 ? rc : mr_pipeline_start(guest);
    rc = rc < 0 ? rc : mr_writer_send(writer, "WARN", 4, WAIT_MS);
    rc = rc < 0 ? rc : mr_reader_borrow(reader, &result, 1, WAIT_MS);
    bool is_wrong = rc > 0 && (result.size != 4 || memcmp(result.data, "WARN", 4) != 0);
    char message[MR_ERROR_BYTES];
    snprintf(message, sizeof message, "%s", mr_last_error());
    mr_pipeline_destroy(guest);
    if (is_wrong || rc < 0)
        return is_wrong ? WRONG : mr_fail(rc, "%s", message);
    mr_pipeline_stop(server, MR_DRAIN);
    return mr_pipeline_wait(server, WAIT_MS);
}

static int text_files(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<lines:log", "|match:patterns", ">lines:out",
                                        ">record:recording", NULL};
    int rc = run_to_end(pipeline, specs);
    return rc == 0 && !holds("out", "WARN b\n") ? WRONG : rc;
}

/* The first run that gets far enough compiles it, and the later ones find it in the cache. */
static int custom(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<lines:log", "|custom:stage.c", ">lines:out", NULL};
    int rc = run_to_end(pipeline, specs);
    return rc == 0 && !holds("out", "WARN b\n") ? WRONG : rc;
}

static int dead_letters(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"|pass,part=1", ">lines:out", "<lines:log", NULL};
    int rc = mr_dead_letter_open(pipeline, "lines:dead");
    rc = rc < 0 ? rc : mr_branch_add(pipeline, "match:patterns");
    rc = rc < 0 ? rc : run_to_end(pipeline, specs);
    return rc == 0 && !holds("dead", "WARN b\n") ? WRONG : rc;
}

static int flows(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<pcap:capture", "|flows,max=64", ">lines:out", NULL};
    return run_to_end(pipeline, specs);
}

static int captures(mr_pipeline *pipeline)
{
    char filter[600]; /* a long one is compiled for a few link types, not for hundreds */
    snprintf(filter, sizeof filter, "|bpf:port 0x%0520x", 53);
    const char *const specs[] = {"<pcap:capture", filter, ">pcap:out.pcapng", NULL};
    return run_to_end(pipeline, specs);
}

static int samples(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<raw:log,size=8", "|fir:taps,format=cu8", "|spectrum:64",
                                        ">raw:out", NULL};
    return run_to_end(pipeline, specs);
}

static int zeromq(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<sub:ipc://a,topic=t", "=router:ipc://b,bind",
                                        ">push:ipc://c,bind", ">pub:ipc://d,bind", NULL};
    return start_and_abort(pipeline, specs);
}

static int sockets(mr_pipeline *pipeline)
{
    static const char *const specs[] = {"<udp:127.0.0.1:0", "<tcp:127.0.0.1:0,bind",
                                        ">tcp:127.0.0.1:0,bind", NULL};
    return start_and_abort(pipeline, specs);
}

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

struct scenario {
    int (*play)(mr_pipeline *pipeline);
    enum mr_backend backend;
};

/* Returns whether the nth call came. */
static bool play_with_strike(const struct scenario *scenario, long nth, bool persists)
{
    const struct mr_options options = {sizeof options, scenario->backend, .ring_bytes = 4096,
                                       .device = scenario->play == dealt ? DEALT_TO : NULL};
    int allocations = live_allocations(), descriptors = count_descriptors();
    char message[MR_ERROR_BYTES];
    mr_pipeline *pipeline;
#ifdef HAS_STAND_IN
    machine_reset(2);
#endif
    mr_name_failure(UNEXPLAINED);
    strike_at(nth, persists);
    int rc = mr_pipeline_create(&pipeline, &options);
    rc = rc < 0 ? rc : scenario->play(pipeline);
    snprintf(message, sizeof message, "%s", rc < 0 ? mr_last_error() : "");
    mr_pipeline_destroy(pipeline);
    const char *victim = strike_end(), *fault = NULL;
    if (getenv("MILLRACE_TEST_VERBOSE"))
        printf("%s: %s\n", victim ? victim : "nothing", message);
    if (rc == WRONG || (rc < 0 && !victim))
        fault = "the result is wrong";
    else if (rc == MR_EAGAIN || strstr(message, UNEXPLAINED) || strstr(message, "is stopping"))
        fault = "no error names the cause";
    else if (live_allocations() != allocations)
        fault = "memory has leaked";
    else if (count_descriptors() != descriptors)
        fault = "a descriptor has leaked";
#ifdef HAS_STAND_IN
    else if (stand_in.resources)
        fault = "something of the driver's has leaked";
#endif
    if (fault)
        fail_msg("with call %ld (%s) failed%s, %s: %s", nth, victim ? victim : "none",
                 persists ? " and all after it" : "", fault, message);
    return victim;
}

static void each_failure_is_clean(void **state)
{
    for (int persists = 0; persists < 2; persists++) {
        long nth = 1;
        while (play_with_strike(*state, nth, persists))
            nth++;
        assert_true(nth > 20);
    }
}

#define SCENARIO(play, backend)                                                                    \
    {                                                                                              \
#play " on " #backend, each_failure_is_clean, NULL, NULL, &(struct scenario)               \
        {                                                                                          \
            play, MR_BACKEND_##backend                                                             \
        }                                                                                          \
    }

static void save_inputs(void)
{
    static const char patterns[] = "\xff\xfeW\0A\0R\0N\0", log[] = "INFO aa\nWARN b\n\n";
    static const char capture[24] = "\xd4\xc3\xb2\xa1\2\0\4\0\0\0\0\0\0\0\0\0\xff\xff\0\0\1";
    save("patterns", patterns, sizeof patterns - 1);
    save("log", log, sizeof log - 1);
    save("capture", capture, sizeof capture);
    static const char stage[] = "#include <millrace/stage.h>\n#include \"size.h\"\n"
                                "MR_FN int mr_stage_run(struct mr_call *call)\n"
                                "{ return mr_input(call).size == SIZE ? MR_PASS : MR_FILTER; }\n";
    save("stage.c", stage, sizeof stage - 1);
    save("size.h", "#define SIZE 6\n", 15);
    setenv("MILLRACE_CACHE", "cache", true);
    save("taps", "0.5 0.5", 7);
}

/* It makes its files in the current folder. */
int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO(embedded, CPU),  SCENARIO(text_files, CPU),   SCENARIO(captures, CPU),
        SCENARIO(custom, CPU),    SCENARIO(dead_letters, CPU), SCENARIO(flows, CPU),
        SCENARIO(samples, CPU),   SCENARIO(zeromq, CPU),       SCENARIO(sockets, CPU),
#ifdef HAS_STAND_IN
        SCENARIO(embedded, CUDA), SCENARIO(dealt, CUDA),       SCENARIO(shared, CUDA),
#else
        SCENARIO(dealt, CPU),    SCENARIO(shared, CPU),
#endif
    };
    save_inputs();
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
#ifdef HAS_STAND_IN
    failures += test_manners() + test_choice();
#else
    puts("SKIPPED: the cuda back end's host code, since this build has none");
#endif
    return failures;
}
