#include "loss.h"
#include "watch.h"

#include <stdio.h>
#include <stdlib.h>

#define LOOK_NS (100 * MR_MS)
#define PARKED_LOOK_NS (500 * MR_MS)

int mr_monitor_open(mr_pipeline *pipeline)
{
    struct mr_monitor *monitor = pipeline->monitor = calloc(1, sizeof *monitor);
    if (monitor) {
        pthread_mutex_init(&monitor->mutex, NULL);
        monitor->watch = calloc(1, sizeof *monitor->watch);
    }
    if (!monitor || !monitor->watch)
        return mr_fail(MR_ENOMEM, "no memory for a pipeline");
    pipeline->run.settings.log.budget = &monitor->log_budget;
    mr_find_bottleneck(pipeline, monitor->watch, &monitor->health);
    return 0;
}

void mr_monitor_close(mr_pipeline *pipeline)
{
    if (!pipeline->monitor)
        return;
    pthread_mutex_destroy(&pipeline->monitor->mutex);
    free(pipeline->monitor->watch);
    free(pipeline->monitor);
}

void mr_blame(struct mr_health *health, enum mr_bottleneck bottleneck, uint32_t index,
              const char *format, ...)
{
    health->bottleneck = bottleneck;
    health->index = index;
    MR_FORMAT(health->text, format);
}

static void take_pulses(mr_pipeline *pipeline, uint64_t elapsed_ns)
{
    for (uint32_t hop = 0; hop < pipeline->residency.hop_count; hop++) {
        struct mr_pulse *pulse = &pipeline->monitor->pulses[hop];
        uint64_t heartbeat = mr_hop_heartbeat(&pipeline->residency, hop);
        pulse->age_ns = heartbeat == pulse->heartbeat ? pulse->age_ns + elapsed_ns : 0;
        pulse->heartbeat = heartbeat;
    }
}

static void measure_queues(const mr_pipeline *pipeline, struct mr_watch *watch)
{
    watch->is_quiet = true;
    for (uint32_t i = 0; i < pipeline->path.writer_count; i++) {
        uint64_t released = watch->queues[i].released;
        watch->queues_before[i] = watch->queues[i];
        watch->queues[i] = mr_writer_occupancy(pipeline->path.writers[i]);
        watch->is_quiet &= watch->queues[i].accepted == released;
    }
}

uint64_t mr_monitor_look(mr_pipeline *pipeline, uint64_t now)
{
    struct mr_monitor *monitor = pipeline->monitor;
    struct mr_watch *watch = monitor->watch;
    uint64_t elapsed_ns = watch->looked_ns ? now - watch->looked_ns : 0;
    watch->looked_ns = now;
    /* A process that was stopped as a whole has not stalled. */
    watch->step_ns = mr_min(elapsed_ns, PARKED_LOOK_NS);
    take_pulses(pipeline, elapsed_ns);
    measure_queues(pipeline, watch);
    mr_losses_look(pipeline, now);

    watch->has_held = mr_in_flight_take(&pipeline->residency, watch->held);
    watch->wants_held = false;
    struct mr_health health = monitor->health;
    if (!mr_find_stall(pipeline, watch, &health))
        mr_find_bottleneck(pipeline, watch, &health);
    pthread_mutex_lock(&monitor->mutex);
    monitor->health = health;
    pthread_mutex_unlock(&monitor->mutex);
    if (watch->wants_held)
        mr_in_flight_ask(&pipeline->residency);

    monitor->logging_ns = now;
    if (*watch->note)
        mr_note_always(&pipeline->run.settings, "%s", watch->note);
    *watch->note = '\0';
    if (now - watch->caught_up_ns >= MR_SECOND) {
        watch->caught_up_ns = now;
        mr_log_catch_up(&pipeline->run.settings);
    }
    monitor->logging_ns = 0;
    return now + (watch->is_quiet && !mr_any_hop_is_resident(&pipeline->residency) ? PARKED_LOOK_NS
                                                                                   : LOOK_NS);
}

static enum mr_state state_now(const mr_pipeline *pipeline, bool is_stalled)
{
    if (pipeline->run.phase == MR_ENDED)
        return MR_STATE_ENDED;
    if (mr_run_is_paused(&pipeline->run))
        return MR_STATE_PAUSED;
    if (is_stalled)
        return MR_STATE_STALLED;
    if (pipeline->run.asked_phase >= MR_DRAINING)
        return MR_STATE_STOPPING;
    return pipeline->residency.is_parked ? MR_STATE_PARKED : MR_STATE_RUNNING;
}

int mr_pipeline_health(mr_pipeline *pipeline, struct mr_health *out)
{
    int rc = mr_run_require_started(&pipeline->run, "asking for its health");
    if (rc < 0)
        return rc;
    struct mr_monitor *monitor = pipeline->monitor;
    pthread_mutex_lock(&monitor->mutex);
    struct mr_health health = monitor->health;
    pthread_mutex_unlock(&monitor->mutex);
    health.heartbeat_age_ns = monitor->pulses[0].age_ns;
    uint64_t logging_ns = monitor->logging_ns;
    if (logging_ns && mr_clock_ns() - logging_ns > 2 * MR_STALL_NS) {
        health.state = MR_STATE_STALLED;
        mr_blame(&health, MR_AT_SOURCES, MR_ALL,
                 "the log has not taken a note, and that holds up the pipeline");
    }
    health.state = state_now(pipeline, health.state == MR_STATE_STALLED);
    mr_losses_judge(pipeline, &health);
    if (health.state == MR_STATE_PAUSED || health.state == MR_STATE_ENDED)
        mr_blame(&health, MR_AT_SOURCES, MR_ALL, "the pipeline %s",
                 health.state == MR_STATE_PAUSED ? "is paused" : "has ended");
    if (mr_run_failure(&pipeline->run) < 0) {
        health.state = MR_STATE_FAILED;
        mr_blame(&health, health.bottleneck, health.index, "%s", mr_last_error());
    }
    if (health.state != MR_STATE_STALLED)
        health.stalled_ns = 0;
    return mr_fill_sized(out, &health, sizeof health);
}
