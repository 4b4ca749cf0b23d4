/* Sweeps the library: each call of each scenario fails in turn. A run has to give the right result
 * or an error that names the cause, and leak nothing. */
#include "scenario.h"
#include "scratch.h"
#include "suites.h"

#ifdef HAS_MOCK
#include "driver.h"
#endif

#include <runtime/endpoint/kinds.h>
#include <runtime/stage/match.h>
#include <runtime/stage/stages.h>

#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define UNEXPLAINED "nobody said why"
#define MOST_TESTS 64

static const struct scenario *const lists[] = {embedded_scenarios, file_scenarios, log_scenarios,
                                               socket_scenarios, jetstream_scenarios};
static bool has_own_network;
static int fault_count;
static pthread_mutex_t notes_mutex = PTHREAD_MUTEX_INITIALIZER;
static char notes[8192];

static void on_note(void *context, const char *note)
{
    static const char words[] = "listening on port ";
    const char *found = strstr(note, words);
    (void)context;
    pthread_mutex_lock(&notes_mutex);
    snprintf(notes + strlen(notes), sizeof notes - strlen(notes), "%s\n", note);
    pthread_mutex_unlock(&notes_mutex);
    if (found)
        noted_port = (unsigned)strtoul(found + strlen(words), NULL, 10);
}

static const char *judge(const struct scenario *scenario, int rc, const char *message)
{
    if (scenario->refusal && rc < 0 && strstr(message, scenario->refusal))
        return NULL;
    if (strstr(message, "damaged") || strstr(message, "not a Millrace server"))
        return "something sound is blamed";
    if (rc == WRONG || (rc < 0 && !strike_victim()) || (rc == 0 && scenario->refusal) ||
        (rc == 0 && scenario->output && strcmp(text_of("out"), scenario->output) != 0))
        return "the result is wrong";
    /* A client learns only that its server has gone, and the server notes why. */
    bool is_explained = strike_is_explained_by(message) ||
                        (strstr(message, "the server") && strike_is_explained_by(notes));
    if (rc == MR_EAGAIN || strstr(message, UNEXPLAINED) || strstr(message, "is stopping") ||
        (rc < 0 && !is_explained))
        return "no error names the cause";
    return NULL;
}

static void play(const void *context)
{
    const struct scenario *scenario = context;
    struct mr_options options = scenario->options;
    options.struct_size = sizeof options;
    options.backend = options.backend ? options.backend : MR_BACKEND_CPU;
    options.ring_bytes = 4096;
    options.log = on_note;
    noted_port = 0;
    *notes = '\0';
    remove_tree("out");
#ifdef HAS_MOCK
    machine_reset(2);
    mock_driver.offence = NULL;
#endif
    const struct resource_counts held = count_resources();
    char message[MR_ERROR_BYTES];
    mr_pipeline *pipeline;
    mr_name_failure(UNEXPLAINED);
    strike_begin();
    int rc = mr_pipeline_create(&pipeline, &options);
    if (rc >= 0)
        rc = scenario->play(pipeline, scenario);
    snprintf(message, sizeof message, "%s", rc < 0 ? mr_last_error() : "");
    mr_pipeline_destroy(pipeline);
    strike_end();
    const char *fault = judge(scenario, rc, message);
    fault = fault ? fault : leak_since(&held);
#ifdef HAS_MOCK
    if (!fault && mock_driver.resources)
        fault = "something of the driver's has leaked";
    if (!fault)
        fault = mock_driver.offence;
#endif
    if (fault || getenv("MILLRACE_TEST_VERBOSE"))
        print_error("%s, %s: %s\n", strike_plan(), fault ? fault : "all is well", message);
    fault_count += fault != NULL;
}

/* Moves the calling thread to a network that holds only a loopback. */
static bool enter_new_network(int flags)
{
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = unshare(CLONE_NEWNET | flags) < 0 ? -1 : socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_up = fd >= 0 && ioctl(fd, SIOCSIFFLAGS, &loopback) == 0;
    close(fd);
    return is_up;
}

static void each_failure_is_clean(void **state)
{
    const struct scenario *scenario = *state;
    if (scenario->needs_own_network && !has_own_network)
        skip();
    if (scenario->can_run && !scenario->can_run())
        skip();
    /* A capture would see late packets of the scenarios before, such as IGMP's. */
    if (scenario->needs_own_network)
        assert_true(enter_new_network(0));
    lacks_uring = scenario->lacks_uring;
    fault_count = 0;
    long runs = sweep(play, scenario, scenario->only);
    lacks_uring = false;
    assert_int_equal(fault_count, 0);
    assert_true(runs > (scenario->only ? 0 : 20));
}

static void require_scenario(char mark, const char *kind)
{
    size_t size = strlen(kind);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct scenario *each = lists[i]; each->name; each++)
            for (const char *const *spec = each->specs; *spec; spec++)
                if (**spec == mark && strcspn(*spec + 1, ":,") == size &&
                    strncmp(*spec + 1, kind, size) == 0)
                    return;
    fail_msg("no scenario has %c%s", mark, kind);
}

static void every_kind_is_in_a_scenario(void **state)
{
    const struct mr_kind *const *const kinds[] = {mr_source_kinds, mr_sink_kinds, mr_server_kinds};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        for (const struct mr_kind *const *kind = kinds[i]; *kind; kind++)
            require_scenario("<>="[i], (*kind) -> name);
    for (const struct mr_stage *const *stage = mr_built_in_stages; *stage; stage++)
        if (*stage != &mr_stage_match_ids)
            require_scenario('|', (*stage)->name);
}

/* Captures and multicast get a network that holds only a loopback. This must precede any thread. */
static bool enter_own_network(void)
{
    char user[32], group[32];
    snprintf(user, sizeof user, "0 %u 1", geteuid());
    snprintf(group, sizeof group, "0 %u 1", getegid());
    /* A system may grant the namespaces and withhold all rights in them, so a child tries first. */
    int status = -1;
    pid_t child = fork();
    if (child > 0 && (waitpid(child, &status, 0) < 0 || status != 0))
        return false;
    bool is_up = child >= 0 && enter_new_network(CLONE_NEWUSER);
    if (is_up) {
        save_text("/proc/self/setgroups", "deny");
        save_text("/proc/self/uid_map", user);
        save_text("/proc/self/gid_map", group);
    }
    if (child == 0)
        _exit(!is_up);
    return is_up;
}

static int prepare(void **state)
{
    (void)state;
    prepare_files();
    prepare_sockets();
    return 0;
}

/* It works in a folder under the current one. An argument is a pattern for the tests' names. */
int main(int argc, char **argv)
{
    struct CMUnitTest tests[MOST_TESTS] = {cmocka_unit_test(every_kind_is_in_a_scenario)};
    size_t count = 1;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct scenario *each = lists[i]; each->name; each++) {
            assert_true(count < MOST_TESTS);
            tests[count++] =
                (struct CMUnitTest){each->name, each_failure_is_clean, NULL, NULL, (void *)each};
        }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    enter_scratch("library.scratch");
    has_own_network = enter_own_network();
    int failures = _cmocka_run_group_tests("sweeps", tests, count, prepare, NULL);
#ifdef HAS_MOCK
    failures += test_manners() + test_choice() + test_versions();
#else
    puts("SKIPPED: the cuda back end's host code, since this build has none");
#endif
    return failures;
}
