/* systemd's readiness, status line and watchdog. */
#include "cli.h"
#include "status.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>
#include <systemd/sd-daemon.h>

#define LONGEST_PERIOD_MS 1000

static pthread_t thread;
static bool is_running;

/* A restart cannot empty a full sink, and would lose what waits for it. */
static bool is_alive(const struct mr_health *health)
{
    return health->state != MR_STATE_STALLED || health->bottleneck == MR_AT_SINK;
}

static void report(mr_pipeline *pipeline, bool has_watchdog)
{
    struct mr_health health = {.struct_size = sizeof health};
    mr_pipeline_health(pipeline, &health);
    bool has_cause = health.state == MR_STATE_STALLED || health.state == MR_STATE_FAILED ||
                     health.state == MR_STATE_DEGRADED;
    for (char *c = health.text; *c; c++)
        if (!isprint((unsigned char)*c)) /* a newline would begin another of systemd's fields */
            *c = '?';
    sd_notifyf(0, "%s%sSTATUS=%s%s%s", has_watchdog && is_alive(&health) ? "WATCHDOG=1\n" : "",
               health.state == MR_STATE_STOPPING ? "STOPPING=1\n" : "", state_names[health.state],
               has_cause ? ": " : "", has_cause ? health.text : "");
}

static void *report_until_the_end(void *pipeline)
{
    uint64_t limit_us = 0;
    bool has_watchdog = sd_watchdog_enabled(0, &limit_us) > 0;
    uint64_t period_ms = has_watchdog ? limit_us / 4000 + 1 : LONGEST_PERIOD_MS;
    period_ms = period_ms < LONGEST_PERIOD_MS ? period_ms : LONGEST_PERIOD_MS;
    do
        report(pipeline, has_watchdog);
    while (mr_pipeline_wait(pipeline, (int)period_ms) == MR_EAGAIN);
    sd_notify(0, "STOPPING=1");
    return NULL;
}

void service_begin(mr_pipeline *pipeline)
{
    int rc = sd_notify(0, "READY=1");
    if (rc > 0) {
        rc = -pthread_create(&thread, NULL, report_until_the_end, pipeline);
        is_running = rc == 0;
    }
    if (rc < 0)
        say("cannot report to systemd: %s", strerror(-rc));
}

void service_end(void)
{
    if (is_running)
        pthread_join(thread, NULL);
}
