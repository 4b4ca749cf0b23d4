#include "child.h"

#include "wrap.h"

#include <tests/support.h>

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_WORDS 32

int __real_main(int argc, char **argv);

static void be_the_command(const char *words, const char **leak)
{
    char text[512], *argv[MOST_WORDS], *rest = text;
    int argc = 0;
    snprintf(text, sizeof text, "millrace %s", words);
    while ((argv[argc] = strsep(&rest, " ")))
        argc++;
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    for (size_t i = 0; SLOWNESS == 1 && i < COUNT_OF(crashes); i++)
        signal(crashes[i], SIG_DFL); /* or cmocka would go on with the tests in here */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(WAIT_MS / 1000);
    const struct resource_counts held = count_resources();
    is_spared = false;
    int status = __real_main(argc, argv);
    is_spared = true;
    *leak = leak_since(&held);
    _exit(status);
}

void child_start(struct child *child, const char *words, bool is_struck)
{
    int input[2], terminal, output = open("stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    *child = (struct child){.leak = mmap(NULL, sizeof *child->leak, PROT_READ | PROT_WRITE,
                                         MAP_SHARED | MAP_ANONYMOUS, -1, 0)};
    assert_true(output >= 0 && child->leak != MAP_FAILED);
    assert_int_equal(pipe(input), 0);
    assert_int_equal(openpty(&child->notes_fd, &terminal, NULL, NULL, NULL), 0);
    fflush(stdout);
    child->input_fd = input[1];
    child->pid = fork();
    assert_true(child->pid >= 0);
    if (child->pid == 0) {
        dup2(input[0], STDIN_FILENO);
        dup2(output, STDOUT_FILENO);
        dup2(terminal, STDERR_FILENO);
        close(input[1]);
        if (!is_struck)
            spare_process();
        be_the_command(words, child->leak);
    }
    close(input[0]);
    close(output);
    close(terminal);
}

/* Returns whether there may be more. */
static bool listen_to(struct child *child, int timeout_ms)
{
    if (poll(&(struct pollfd){child->notes_fd, POLLIN, 0}, 1, timeout_ms) <= 0)
        return true;
    ssize_t got =
        read(child->notes_fd, child->notes + child->size, sizeof child->notes - 1 - child->size);
    child->size += got > 0 ? (size_t)got : 0;
    return got > 0;
}

bool child_says(struct child *child, const char *text)
{
    while (!strstr(child->notes, text))
        if (strike_victim() || !listen_to(child, 1))
            return false;
    return true;
}

const char *child_finish(struct child *child, int *status)
{
    int ending;
    close(child->input_fd);
    while (listen_to(child, -1))
        continue;
    close(child->notes_fd);
    assert_int_equal(waitpid(child->pid, &ending, 0), child->pid);
    const char *leak = *child->leak;
    munmap(child->leak, sizeof *child->leak);
    *status = WEXITSTATUS(ending);
    bool has_report = strstr(child->notes, "Sanitizer") || strstr(child->notes, "runtime error");
    return !WIFEXITED(ending) || has_report ? "it has crashed or hung" : leak;
}
