/* The source and the sink jetstream:, with a real server on loopback. */
#include "scenario.h"
#include "scratch.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef MR_HAS_NATS
#define HAS_NATS true
#else
#define HAS_NATS false
#endif

static pid_t server;
static struct sockaddr_in address;

static void stop_server(void)
{
    if (server > 0 && kill(server, SIGKILL) == 0)
        waitpid(server, NULL, 0);
}

/* Returns false if the server is not there yet. */
static bool ask(const char *subject, const char *request)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool is_there = connect(fd, (void *)&address, sizeof address) == 0;
    char reply[8192] = "";
    if (is_there)
        dprintf(fd, "CONNECT {\"verbose\":false}\r\nSUB reply 1\r\nPUB %s reply %zu\r\n%s\r\n",
                subject, strlen(request), request);
    while (is_there && !strstr(reply, "MSG reply"))
        assert_true(recv(fd, reply + strlen(reply), sizeof reply - strlen(reply) - 1, 0) > 0);
    close(fd);
    return is_there;
}

static void choose_port(void)
{
    address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(fd, (void *)&address, sizeof address), 0);
    assert_int_equal(getsockname(fd, (void *)&address, &(socklen_t){sizeof address}), 0);
    close(fd);
}

/* Returns false if there is no nats-server. */
static bool start_server(void)
{
    char port[8];
    choose_port();
    snprintf(port, sizeof port, "%u", ntohs(address.sin_port));
    remove_tree("nats");
    server = fork();
    assert_true(server >= 0);
    if (server == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execlp("nats-server", "nats-server", "-a", "127.0.0.1", "-p", port, "-js", "-sd", "nats",
               "-l", "nats.log", NULL);
        _exit(1);
    }
    for (int looks = 0; !ask("$JS.API.STREAM.CREATE.s", "{\"name\":\"s\"}"); looks++) {
        if (waitpid(server, NULL, WNOHANG) == server) {
            server = 0;
            return false;
        }
        nap_or_fail(looks);
    }
    atexit(stop_server);
    return true;
}

static bool has_server(void)
{
    if (!HAS_NATS || (!server && !start_server()))
        return false;
    peer_port = ntohs(address.sin_port);
    save_text("token", "unasked\n");
    save_text("two.txt", "one\ntwo\n");
    return true;
}

/* libnats would have the process ignore SIGPIPE. */
static int publish(mr_pipeline *pipeline, const struct scenario *scenario)
{
    struct sigaction before, after;
    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_DFL}, &before);
    int rc = run_to_end(pipeline, scenario);
    sigaction(SIGPIPE, &before, &after);
    return after.sa_handler == SIG_DFL ? rc : WRONG;
}

static int consume(mr_pipeline *pipeline, const struct scenario *scenario)
{
    is_spared = true;
    ask("$JS.API.CONSUMER.DELETE.s.c", "");
    ask("$JS.API.STREAM.PURGE.s", "");
    ask("s", "stored");
    is_spared = false;
    return run_to_end(pipeline, scenario);
}

const struct scenario jetstream_scenarios[] = {
    {"jetstream sink",
     publish,
     {"<lines:two.txt", ">jetstream:nats://127.0.0.1:PORT,subject=s,token_file=token"},
     .only = " pthread_create natsOptions_Create natsStatistics_Create natsInbox_Create "
             "natsConnection_Connect natsConnection_JetStream natsConnection_SubscribeSync "
             "natsMsg_Create natsMsgHeader_Set js_StreamNames js_GetStreamInfo ",
     .can_run = has_server},
    {"jetstream source",
     consume,
     {"<jetstream:nats://127.0.0.1:PORT,stream=s,consumer=c,until_empty", ">lines:out"},
     .output = "stored\n",
     .only = " calloc js_AddConsumer ",
     .can_run = has_server},
    {0},
};
