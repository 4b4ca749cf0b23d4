/* The signals of a crash. A stage's crash fails its pipeline, and any other ends the process. */
#include "cli.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sigaction earlier_actions[NSIG];

static void on_crash(int number, siginfo_t *info, void *context)
{
    static const char text[] =
        "millrace: crashed outside a stage's hooks, perhaps in its set-up; gdb shows where\n";
    (void)context;
    mr_catch_crash(info);
    bool is_own = info->si_code > 0 || info->si_pid == getpid();
    if (is_own)
        (void)!write(STDERR_FILENO, text, sizeof text - 1);
    /* A bad access happens again on return, so a core file or a sanitizer sees it as it was. */
    sigaction(number, &earlier_actions[number], NULL);
    if (info->si_code <= 0 || number == SIGTRAP)
        raise(number);
}

void crash_prepare(void)
{
    static const int numbers[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
    const struct sigaction action = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        sigaction(numbers[i], &action, &earlier_actions[numbers[i]]);
}

void exit_past_stage(enum status status)
{
#ifdef __SANITIZE_THREAD__
    syscall(SYS_exit_group, status); /* or TSan would report the threads that are not joined */
#endif
    _exit(status);
}
