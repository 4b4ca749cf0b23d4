/* Sweeps the command. A run has to give the right result, or a status and a note that names the
 * cause, and leak nothing. Only the children's calls are counted. */
#include "child.h"
#include "scratch.h"
#include "wrap.h"

#include <tests/support.h>

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define RUN "run --backend cpu --ring 4KiB "
#define METRICS "--metrics 127.0.0.1:0 "
#define PORT_NOTE "metrics are on port "
#define LOG "INFO aa\nWARN b\n"
#define OLD "what was there before\n"

struct use {
    const char *words;
    const char *(*check)(const struct child *child, int status); /* returns a fault, or NULL */
    const char *shows;                                           /* on standard output */
};

static int systemd_fd, fault_count;
static char systemd_name[64];
static struct child server; /* a run that lasts for a whole sweep */
static unsigned server_port;

static void report(const char *fault, const char *detail)
{
    if (fault || getenv("MILLRACE_TEST_VERBOSE"))
        print_error("%s, %s: %s\n", strike_plan(), fault ? fault : "all is well", detail);
    fault_count += fault != NULL;
}

static void sweep_cleanly(void (*play)(const void *), const void *context)
{
    fault_count = 0;
    assert_true(sweep(play, context, NULL) > 0);
    assert_int_equal(fault_count, 0);
}

/* ---- Whole commands ---- */

static const char *check_failure_of(const struct child *child)
{
    return !strike_victim()                       ? "the result is wrong"
           : strike_is_explained_by(child->notes) ? NULL
                                                  : "no error names the cause";
}

static bool was_systemd_told(const char *words)
{
    bool was_told = false;
    for (char text[512] = ""; recv(systemd_fd, text, sizeof text - 1, MSG_DONTWAIT) > 0;)
        was_told |= strstr(text, words) != NULL;
    return was_told;
}

/* The first run is the one in which nothing fails. */
static const char *check_run(const struct child *child, int status)
{
    static char summary[4096];
    if (!strike_victim())
        snprintf(summary, sizeof summary, "%s", text_of("summary"));
    bool was_told = was_systemd_told("READY=1") || strstr(child->notes, "report to systemd");
    if (status == 2 && strcmp(text_of("out"), OLD) != 0)
        return "an output was touched by a run that could not start";
    if (status != 0)
        return check_failure_of(child);
    if (!strike_victim() && !(strstr(child->notes, "100% of") && strstr(child->notes, "updated")))
        return "it has shown no progress, or has not reloaded";
    return strcmp(text_of("out"), "WARN b\n") != 0    ? "the output is wrong"
           : strcmp(text_of("summary"), summary) != 0 ? "the summary is wrong"
           : !strstr(child->notes, PORT_NOTE)         ? "the port is not named"
           : !was_told                                ? "systemd was not told"
                                                      : NULL;
}

static const char *check_refusal(const struct child *child, int status)
{
    if (status != 2 || strcmp(text_of("log"), LOG) != 0)
        return "an input was not kept safe";
    return strstr(child->notes, "is the same file") ? NULL : check_failure_of(child);
}

static void play_use(const void *context)
{
    const struct use *use = context;
    struct child child;
    int status;
    save_text("log", LOG);
    save_text("out", OLD);
    save_text("summary", OLD);
    was_systemd_told(""); /* or its queue would fill */
    strike_begin();
    setenv("NOTIFY_SOCKET", systemd_name, true);
    child_start(&child, use->words, true);
    if (use->check == check_run && child_says(&child, "ready on")) {
        kill(child.pid, SIGHUP);
        child_says(&child, "updated");
    }
    const char *fault = child_finish(&child, &status);
    strike_end();
    if (!fault && use->check)
        fault = use->check(&child, status);
    else if (!fault && status != 0)
        fault = check_failure_of(&child);
    else if (!fault && !strstr(text_of("stdout"), use->shows))
        fault = "the output is wrong";
    report(fault, child.notes);
}

static void each_failure_is_clean(void **state)
{
    sweep_cleanly(play_use, *state);
}

/* ---- Against a run that goes on ---- */

static void start_server(bool is_struck)
{
    strike_prepare();
    unsetenv("NOTIFY_SOCKET");
    child_start(&server, RUN METRICS "--out lines:served", is_struck);
    assert_true(child_says(&server, "ready on"));
    server_port = (unsigned)strtoul(strstr(server.notes, PORT_NOTE) + strlen(PORT_NOTE), NULL, 10);
}

static void stop_server(void)
{
    int status;
    const char *fault = child_finish(&server, &status);
    if (fault || status)
        fail_msg("the server has ended with %d, and %s: %s", status, fault, server.notes);
}

static void fetch(const char *path, char *page, size_t capacity)
{
    const struct sockaddr_in address = {
        AF_INET, htons((uint16_t)server_port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (const void *)&address, sizeof address), 0);
    dprintf(fd, "GET %s HTTP/1.0\r\n\r\n", path);
    size_t size = 0;
    for (ssize_t got; (got = read(fd, page + size, capacity - 1 - size)) > 0;)
        size += (size_t)got;
    page[size] = '\0';
    close(fd);
}

static int count_of(const char *text, const char *words)
{
    int count = 0;
    for (; (text = strstr(text, words)); text++)
        count++;
    return count;
}

/* A page is whole, or an error, or the connection is closed. Its figures change, its lines not. */
static void play_page(const void *path)
{
    static char page[32768];
    static int lines;
    strike_begin();
    fetch(path, page, sizeof page);
    strike_end();
    lines = strike_victim() ? lines : count_of(page, "\n");
    bool is_whole = strstr(page, " 200 OK\r\n") && count_of(page, "\n") == lines &&
                    !strstr(page, "=\"\"") && !strstr(page, "ok: \n");
    bool is_refused = !*page || (strstr(page, " 500 ") && strstr(page, "no memory"));
    report(is_whole || (is_refused && strike_victim()) ? NULL : "the page is wrong",
           is_whole ? "" : page);
}

/* Until then the launcher may launch, and a call that failed there would end the run. */
static void await_parked_server(void)
{
    char page[1024] = "";
    for (int looks = 0; !strstr(page, "ok: parked"); looks++) {
        assert_true(looks < WAIT_MS / 10);
        usleep(10000);
        fetch("/healthz", page, sizeof page);
    }
}

static void a_page_is_whole_or_an_error(void **state)
{
    start_server(true);
    await_parked_server();
    fault_count = 0;
    long runs = sweep(play_page, *state, NULL);
    stop_server();
    assert_true(runs > 20);
    assert_int_equal(fault_count, 0);
}

static void each_failure_of_top_is_clean(void **state)
{
    char words[64];
    (void)state;
    start_server(false);
    snprintf(words, sizeof words, "top 127.0.0.1:%u --once", server_port);
    sweep_cleanly(play_use, &(struct use){words, .shows = "lines:served"});
    stop_server();
}

static const char *check_stranger(const struct child *child, int status)
{
    if (status == 0)
        return "a stranger's answer is taken for a status";
    return strstr(child->notes, "is not a millrace run") ? NULL : check_failure_of(child);
}

static _Noreturn void answer_with_a_long_number(int listener)
{
    static const char answer[] = "HTTP/1.0 200 OK\r\n\r\n[0.12345678901234567890]";
    char request[64];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
        if (read(fd, request, sizeof request) > 0)
            send(fd, answer, sizeof answer - 1, MSG_NOSIGNAL);
    _exit(0);
}

/* jansson aborts if its buffer cannot grow inside a number. A real status seldom has it do so. */
static void top_may_run_out_of_memory_inside_a_number(void **state)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    char words[64];
    (void)state;
    assert_int_equal(bind(listener, (void *)&address, sizeof address), 0);
    assert_int_equal(getsockname(listener, (void *)&address, &(socklen_t){sizeof address}), 0);
    assert_int_equal(listen(listener, 8), 0);
    pid_t stranger = fork();
    if (stranger == 0)
        answer_with_a_long_number(listener);
    snprintf(words, sizeof words, "top 127.0.0.1:%u --once", ntohs(address.sin_port));
    sweep_cleanly(play_use, &(struct use){words, .check = check_stranger});
    shutdown(listener, SHUT_RDWR);
    assert_int_equal(waitpid(stranger, NULL, 0), stranger);
    close(listener);
}

static int prepare(void **state)
{
    struct sockaddr_un address = {AF_UNIX, ""};
    (void)state;
    size_t length = (size_t)snprintf(systemd_name, sizeof systemd_name, "@millrace-%d", getpid());
    memcpy(address.sun_path + 1, systemd_name + 1, length - 1);
    socklen_t size = (socklen_t)(sizeof address.sun_family + length);
    systemd_fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    assert_int_equal(bind(systemd_fd, (const void *)&address, size), 0);
    setenv("TERM", "xterm", true);
    save_text("patterns", "WARN\n");
    save_text("log", LOG);
    assert_int_equal(link("log", "alias"), 0);
    return 0;
}

#define USE(name, ...)                                                                             \
    {                                                                                              \
        name, each_failure_is_clean, NULL, NULL, &(struct use)                                     \
        {                                                                                          \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

/* It works in a folder under the current one. An argument is a pattern for the tests' names. */
WRAP(main, int, (int argc, char **argv))
{
    const struct CMUnitTest tests[] = {
        USE("run",
            RUN METRICS "--summary summary --in lines:log --in lines:- --stage match:patterns "
                        "--out lines:out",
            .check = check_run),
        USE("a summary over an input", RUN "--in lines:log --summary alias",
            .check = check_refusal),
        USE("a sink over a stage's file", RUN "--stage match:log --out lines:alias",
            .check = check_refusal),
        USE("list", "list", .shows = "Servers"),
        USE("devices", "devices", .shows = "No GPU"),
        USE("help", "--help", .shows = "--summary"),
        USE("version", "--version", .shows = "millrace"),
        {"/metrics", a_page_is_whole_or_an_error, NULL, NULL, "/metrics"},
        {"/status", a_page_is_whole_or_an_error, NULL, NULL, "/status"},
        {"/healthz", a_page_is_whole_or_an_error, NULL, NULL, "/healthz"},
        cmocka_unit_test(each_failure_of_top_is_clean),
        cmocka_unit_test(top_may_run_out_of_memory_inside_a_number),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    enter_scratch("command.scratch");
    is_spared = true;
    return cmocka_run_group_tests(tests, prepare, NULL);
}
