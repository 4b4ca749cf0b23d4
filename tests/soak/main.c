/* millrace-soak streams checked messages through seeded chaos. */
#include "content.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char usage[] =
    "usage: millrace-soak [--backend cpu|cuda] [--seconds N] [--seed N] [--least-messages N]\n"
    "\n"
    "Streams messages through stalls, pauses, updates, parking, killed peers and SIGSTOP. It "
    "fails\n"
    "if one is lost, damaged, doubled or out of order, or if memory grows. It goes on until it "
    "has\n"
    "had its seconds (10), its messages (0), and every kind of chaos. The seed (1) fixes the\n"
    "messages and the chaos, but not how they interleave. The default back end is that in\n"
    "MILLRACE_TEST_BACKEND, or cpu.\n";

static bool parse_count(const char *text, uint64_t *out)
{
    char *end;
    errno = 0;
    *out = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno;
}

static bool parse_flag(int flag, const char *value)
{
    switch (flag) {
    case 'b': plan.backend = value; return true;
    case 't': return parse_count(value, &plan.seconds);
    case 's': return parse_count(value, &plan.seed);
    case 'm': return parse_count(value, &plan.least_messages);
    case 'h': fputs(usage, stdout); exit(0);
    default: return false;
    }
}

static bool parse_plan(int argc, char **argv)
{
    static const struct option flags[] = {
        {"backend", required_argument, NULL, 'b'}, {"seconds", required_argument, NULL, 't'},
        {"seed", required_argument, NULL, 's'},    {"least-messages", required_argument, NULL, 'm'},
        {"help", no_argument, NULL, 'h'},          {0}};
    const char *backend = getenv("MILLRACE_TEST_BACKEND");
    plan =
        (struct plan){.backend = backend && *backend ? backend : "cpu", .seconds = 10, .seed = 1};
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;)
        if (!parse_flag(flag, optarg))
            return false;
    return optind == argc && (!strcmp(plan.backend, "cpu") || !strcmp(plan.backend, "cuda"));
}

int main(int argc, char **argv)
{
    if (!parse_plan(argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    /* Abstract names leave no file behind. Containers may share them, and process ids too. */
    unsigned long long name = hash((uint64_t)(now_s() * 1e9) + (uint64_t)getpid());
    snprintf(plan.inlet, sizeof plan.inlet, "ipc://@millrace-soak-%llx-in", name);
    snprintf(plan.outlet, sizeof plan.outlet, "ipc://@millrace-soak-%llx-out", name);
    void *shared =
        mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        fail("cannot map the board: %s", strerror(errno));
    board = shared;
    content_prepare();
    return supervise();
}
