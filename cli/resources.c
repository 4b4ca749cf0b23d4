/* What the system allows the process. */
#include "cli.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* The soft limit is low only for the sake of select(), which nothing here calls. */
void raise_descriptor_limit(void)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &limit) < 0)
        say("cannot raise the limit of open files: %s", strerror(errno));
}

bool check_cpus(const char *list)
{
    cpu_set_t allowed;
    if (!list)
        return true;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0) {
        say("--cpus: cannot tell which are allowed: %s", strerror(errno));
        return false;
    }
    for (char *end;; list = end + 1) {
        unsigned long cpu = strtoul(list, &end, 10), last = cpu;
        if (*end == '-')
            last = strtoul(end + 1, &end, 10);
        while (cpu <= last && CPU_ISSET(cpu, &allowed))
            cpu++;
        if (cpu <= last) {
            say("--cpus: CPU %lu is outside the set that this process was given; see taskset(1)",
                cpu);
            return false;
        }
        if (*end != ',')
            return true;
    }
}
