/* The supervisor freezes the streamer and kills its peers. It has one thread, so it may fork. */
#include "content.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_GAP_US 300000
#define MOST_FREEZE_US 60000
#define PROGRESS_S 30

struct supervisor {
    pid_t streamer, sender, receiver;
    uint64_t life; /* the sender's author */
    uint64_t messages;
    double began_s, moved_s, reported_s;
};

/* A child dies with the supervisor, however that ends. */
static pid_t fork_child(void)
{
    pid_t parent = getpid(), child = fork();
    if (child < 0)
        fail("cannot fork: %s", strerror(errno));
    if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        _exit(1);
    return child;
}

static void start_sender(struct supervisor *supervisor)
{
    board->should_sender_rest = false;
    board->sender_end = 0;
    supervisor->life++;
    supervisor->sender = fork_child();
    if (supervisor->sender == 0)
        _exit(run_sender(supervisor->life));
}

static void start_receiver(struct supervisor *supervisor)
{
    supervisor->receiver = fork_child();
    if (supervisor->receiver == 0)
        _exit(run_receiver());
}

static _Noreturn void fail_for_child(const char *name, int status)
{
    if (board->has_failed) /* and has said why */
        _exit(1);
    if (WIFSIGNALED(status))
        fail("the %s died of signal %d", name, WTERMSIG(status));
    fail("the %s exited with status %d", name, WEXITSTATUS(status));
}

static void kill_peer(pid_t peer, const char *name)
{
    int status = 0;
    kill(peer, SIGKILL);
    waitpid(peer, &status, 0);
    if (board->has_failed || !WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        fail_for_child(name, status);
}

/* Returns whether the streamer has ended well. Any other end, or a hang, ends the supervisor. */
static bool look(struct supervisor *supervisor)
{
    int status = 0;
    double now = now_s();
    bool has_ended = waitpid(supervisor->streamer, &status, WNOHANG) > 0;
    if (has_ended && WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        _exit(SKIPPED);
    if (status || board->has_failed)
        fail_for_child("streamer", status);
    if (board->messages != supervisor->messages)
        supervisor->moved_s = now;
    supervisor->messages = board->messages;
    if (now - supervisor->moved_s > 2 * PATIENCE_S)
        fail("the streamer has hung: no message has come out for %d s", 2 * PATIENCE_S);
    if (now - supervisor->reported_s >= PROGRESS_S) {
        supervisor->reported_s += PROGRESS_S;
        report_progress(now - supervisor->began_s);
    }
    return has_ended;
}

static bool has_all_arrived(uint64_t life)
{
    uint64_t end = board->sender_end, arrived = board->arrived[life % LIVES];
    return end && content_next_passed(arrived > FIRST_ID(life) ? arrived : FIRST_ID(life)) >= end;
}

/* A sender that stays until it is done may lose nothing. */
static void finish_sender(struct supervisor *supervisor)
{
    board->should_sender_rest = true;
    for (double began_s = now_s(); !has_all_arrived(supervisor->life); look(supervisor))
        keep_waiting(began_s, "the last messages of a sender that is still there");
    kill_peer(supervisor->sender, "sender");
}

static void freeze(pid_t streamer, uint64_t freeze_us)
{
    siginfo_t news;
    kill(streamer, SIGSTOP);
    waitid(P_PID, (id_t)streamer, &news, WSTOPPED | WEXITED | WNOWAIT);
    nap_us(freeze_us);
    kill(streamer, SIGCONT);
}

static void disturb(struct supervisor *supervisor, uint64_t *random)
{
    enum chaos kind = pick_chaos(random, FREEZE, CHAOS_KINDS);
    if (kind == FREEZE) {
        freeze(supervisor->streamer, random_below(random, MOST_FREEZE_US));
    } else if (kind == RECEIVER_KILLED) {
        kill_peer(supervisor->receiver, "receiver");
        start_receiver(supervisor);
    } else {
        if (kind == SENDER_KILLED)
            kill_peer(supervisor->sender, "sender");
        else
            finish_sender(supervisor);
        start_sender(supervisor);
    }
    board->chaos[kind]++;
}

int supervise(void)
{
    struct supervisor supervisor = {.streamer = fork_child(), .life = WRITERS - 1};
    if (supervisor.streamer == 0)
        exit(run_streamer());
    for (supervisor.moved_s = supervisor.reported_s = now_s(); !board->is_ready; nap_us(1000)) {
        supervisor.reported_s = now_s();
        look(&supervisor);
    }
    supervisor.began_s = supervisor.reported_s;
    start_receiver(&supervisor);
    start_sender(&supervisor);
    for (uint64_t random = hash(plan.seed + 2); !board->is_ending; look(&supervisor)) {
        nap_us(random_below(&random, MOST_GAP_US));
        disturb(&supervisor, &random);
    }
    finish_sender(&supervisor);
    board->has_sender_ended = true;
    while (!look(&supervisor))
        nap_us(1000);
    kill_peer(supervisor.receiver, "receiver");
    report_summary(now_s() - supervisor.began_s);
    return 0;
}
