/* The control thread takes a look now and then, for stalls and for the bottleneck, and
 * mr_pipeline_health() gives out what it found. */
#include "pipeline.h"

#include <runtime/queue/occupancy.h>
#include <runtime/queue/registered.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define LOOK_NS (100 * MR_MS)
#define PARKED_LOOK_NS (500 * MR_MS)
#define NAME_BYTES 300 /* so that the cause is never cut off */
#define VOTE 256
#define SURE (3 * VOTE) /* about five votes in a row */
#define TIGHT_FILL 0.5  /* a ring that is fuller may have no space for the next message */

/* How long something with work to do has stood still. */
struct standstill {
    uint64_t position, still_ns;
};

/* What the in-flight table last showed, while `queue` stood at `position`. */
struct holder {
    uint32_t hop; /* or 0 */
    struct mr_held held;
    uint32_t queue;
    uint64_t position;
};

/* What the monitor remembers from look to look. */
struct mr_watch {
    uint64_t looked_ns, caught_up_ns;
    uint64_t step_ns; /* since the look before */
    struct mr_occupancy queues[MR_MAX_QUEUES], queues_before[MR_MAX_QUEUES];
    bool is_quiet; /* no message is in a queue, or has been since the look before */

    /* The in-flight table is asked for at one look, and is there by the next if at all. */
    bool wants_held, has_held;
    struct mr_held held[MR_MAX_HOPS];

    /* For stalls: */
    uint64_t asked_ns; /* for the in-flight table */
    struct standstill in_stages[MR_MAX_QUEUES], in_sinks[MR_MAX_READERS], on_device;
    uint64_t next_note_ns[MR_AT_DEVICE + 1];
    struct holder holder;
    bool has_noted;
    char note[600]; /* for the log, once the finding is out */

    /* For the bottleneck, votes that fade: */
    uint64_t voted_ns; /* when it last asked for the in-flight table */
    uint32_t for_sources, for_stages, for_sink[MR_MAX_READERS], for_stage[MR_MAX_STAGES];
};

static MR_PRINTF(4) void blame(struct mr_health *health, enum mr_bottleneck bottleneck,
                               uint32_t index, const char *format, ...)
{
    health->bottleneck = bottleneck;
    health->index = index;
    MR_FORMAT(health->text, format);
}

/* ---- Where messages have stopped moving, and why ---- */

/* The one that has stood still for longest. */
struct worst {
    uint64_t still_ns;
    uint32_t index;
};

static void follow(const struct mr_watch *watch, struct standstill *standstill, bool has_work,
                   uint64_t position)
{
    bool is_still = has_work && position == standstill->position;
    *standstill =
        (struct standstill){position, is_still ? standstill->still_ns + watch->step_ns : 0};
}

static struct worst worse(struct worst worst, struct standstill standstill, uint32_t index)
{
    return standstill.still_ns > worst.still_ns ? (struct worst){standstill.still_ns, index}
                                                : worst;
}

/* Its index is a queue's. */
static struct worst follow_stages(const mr_pipeline *pipeline, struct mr_watch *watch)
{
    struct worst worst = {0};
    bool may_run = !mr_run_is_paused(&pipeline->run);
    for (uint32_t i = 0; i < mr_queue_count(&pipeline->path); i++) {
        struct mr_progress queue = mr_queue_progress(&pipeline->path, i);
        follow(watch, &watch->in_stages[i], may_run && queue.delivered < queue.accepted,
               queue.delivered);
        worst = worse(worst, watch->in_stages[i], i);
    }
    return worst;
}

/* The application may leave results unread for as long as that holds no source back. */
static bool is_in_the_way(const mr_reader *reader, const struct mr_watch *watch)
{
    if (reader->sink)
        return (reader->sink->is_stalled && reader->sink->full == MR_FULL_BLOCK) ||
               mr_reader_backlog(reader);
    for (uint32_t i = 0; i < reader->path->writer_count; i++) {
        const struct mr_occupancy *queue = &watch->queues[i];
        if (queue->fill >= TIGHT_FILL && queue->released < queue->delivered &&
            reader->posts[i].released == queue->released &&
            queue->released < mr_verdicts_end(reader, reader->path->writers[i]))
            return true;
    }
    return false;
}

static struct worst follow_sinks(const mr_pipeline *pipeline, struct mr_watch *watch)
{
    struct worst worst = {0};
    for (uint32_t i = 0; i < pipeline->path.reader_count; i++) {
        const mr_reader *reader = pipeline->path.readers[i];
        const struct mr_endpoint *endpoint = reader->sink;
        bool has_work = !mr_run_is_paused(&pipeline->run) && !(endpoint && endpoint->is_done);
        /* A sink that drops what it cannot send goes on releasing, and holds nothing up. */
        uint64_t position = mr_reader_released(reader) + (endpoint ? endpoint->recoveries : 0);
        follow(watch, &watch->in_sinks[i], has_work && is_in_the_way(reader, watch), position);
        worst = worse(worst, watch->in_sinks[i], i);
    }
    return worst;
}

static void blame_sink(const mr_pipeline *pipeline, uint32_t index, struct mr_health *health)
{
    const struct mr_endpoint *endpoint = pipeline->path.readers[index]->sink;
    if (!endpoint)
        blame(health, MR_AT_SINK, index, "reader %u is full: the program is not releasing it",
              index);
    else
        blame(health, MR_AT_SINK, index, "the sink %.*s is full: %s", NAME_BYTES, endpoint->name,
              !endpoint->is_stalled  ? "a call to its file or socket has not returned"
              : endpoint->lacks_peer ? "it has no peer"
                                     : "its reader is not keeping up");
}

static void blame_device(const mr_pipeline *pipeline, struct mr_health *health)
{
    blame(health, MR_AT_DEVICE, MR_ALL, "the %s is not scheduling the kernels, which %s",
          strcmp(mr_pipeline_backend(pipeline), "cpu") == 0 ? "host" : "GPU",
          mr_any_hop_is_resident(&pipeline->residency) ? "have started but give no heartbeat"
                                                       : "are waiting to start");
}

/* Of the stages that work on the stalled queue, the one with its oldest message; or else any. */
static uint32_t find_holder(const mr_pipeline *pipeline, const struct mr_held *held, uint32_t queue)
{
    uint32_t holder = 0;
    for (uint32_t hop = 1; hop <= pipeline->stages.chain.count; hop++)
        if (held[hop].count && (!holder || held[holder].queue != queue ||
                                (held[hop].queue == queue && held[hop].first < held[holder].first)))
            holder = hop;
    return holder;
}

/* A batch has many messages, and no verdict comes until its end. So while verdicts are overdue, the
 * in-flight table tells whether a stage has gone on to another message. */
static bool has_stage_moved(mr_pipeline *pipeline, struct mr_watch *watch, struct worst stages)
{
    const struct mr_held *held = watch->held;
    uint64_t position = watch->in_stages[stages.index].position;
    if (stages.still_ns < MR_STALL_NS / 2)
        return false;
    if (watch->looked_ns - watch->asked_ns >= MR_STALL_NS / 8) {
        watch->asked_ns = watch->looked_ns;
        watch->wants_held = true;
    }
    if (!watch->has_held)
        return false;
    uint32_t hop = find_holder(pipeline, held, stages.index);
    struct holder before = watch->holder, now = {hop, held[hop], stages.index, position};
    bool is_same_wait = before.hop && before.queue == now.queue && before.position == position;
    if (hop || !is_same_wait) /* between two launches, nobody holds anything */
        watch->holder = now;
    return hop && is_same_wait &&
           (hop != before.hop || now.held.queue != before.held.queue ||
            now.held.first > before.held.first);
}

static void blame_stages(const mr_pipeline *pipeline, const struct mr_watch *watch, uint32_t queue,
                         struct mr_health *health)
{
    uint64_t oldest = watch->in_stages[queue].position;
    const struct holder *holder = &watch->holder;
    uint32_t hop = holder->queue == queue && holder->position == oldest ? holder->hop : 0;
    char messages[128];
    mr_held_describe(&pipeline->path,
                     hop ? holder->held : (struct mr_held){queue, 1, oldest, oldest}, messages,
                     sizeof messages);
    if (hop)
        blame(health, MR_AT_STAGE, hop - 1, "the stage %.*s holds %s", NAME_BYTES,
              pipeline->stages.instances[hop - 1]->name, messages);
    else if (pipeline->shm_client)
        blame(health, MR_AT_STAGE, MR_ALL, "the server has not finished %s", messages);
    else if (pipeline->monitor->pulses[0].age_ns >= MR_STALL_NS / 2)
        blame_device(pipeline, health);
    else if (pipeline->stages.chain.count == 1)
        blame(health, MR_AT_STAGE, 0, "the stage %.*s has not finished %s", NAME_BYTES,
              pipeline->stages.instances[0]->name, messages);
    else
        blame(health, MR_AT_STAGE, MR_ALL, "the stages have not finished %s", messages);
}

/* A sink that is waiting for space notes that itself, and knows more. */
static void note_stall(const mr_pipeline *pipeline, struct mr_watch *watch,
                       const struct mr_health *health)
{
    const struct mr_endpoint *endpoint =
        health->bottleneck == MR_AT_SINK ? pipeline->path.readers[health->index]->sink : NULL;
    uint64_t *next_ns = &watch->next_note_ns[health->bottleneck];
    if (watch->looked_ns < *next_ns || (endpoint && endpoint->is_stalled))
        return;
    *next_ns = watch->looked_ns + MR_STALL_NOTE_GAP_NS;
    watch->has_noted = true;
    snprintf(watch->note, sizeof watch->note, "stalled for %" PRIu64 " s: %s",
             health->stalled_ns / MR_SECOND, health->text);
}

static void end_stall(struct mr_watch *watch, struct mr_health *health)
{
    if (watch->has_noted)
        snprintf(watch->note, sizeof watch->note, "the stall has ended, after %" PRIu64 " s",
                 health->stalled_ns / MR_SECOND);
    watch->has_noted = false;
    health->state = MR_STATE_RUNNING;
    health->stalled_ns = 0;
}

/* Revises `health`, which holds the finding of the look before. Returns whether there is a stall,
 * and leaves a note of its beginning and its end. */
static bool find_stall(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health)
{
    struct worst stages = follow_stages(pipeline, watch), sinks = follow_sinks(pipeline, watch);
    if (has_stage_moved(pipeline, watch, stages)) {
        for (uint32_t i = 0; i < MR_MAX_QUEUES; i++)
            watch->in_stages[i].still_ns = 0;
        stages.still_ns = 0;
    }
    /* The producer runs no user's code, so only the device can keep it from beating. */
    follow(watch, &watch->on_device, mr_hop_is_resident(&pipeline->residency, 0),
           pipeline->monitor->pulses[0].heartbeat);
    uint64_t device_ns = watch->on_device.still_ns;
    uint64_t still_ns = mr_max(mr_max(stages.still_ns, sinks.still_ns), device_ns);
    if (still_ns < MR_STALL_NS) {
        end_stall(watch, health);
        return false;
    }
    bool is_new = health->state != MR_STATE_STALLED;
    if (device_ns >= MR_STALL_NS / 2 && mr_max(stages.still_ns, device_ns) >= MR_STALL_NS) {
        blame_device(pipeline, health);
    } else if (stages.still_ns < MR_STALL_NS) {
        blame_sink(pipeline, sinks.index, health);
    } else {
        blame_stages(pipeline, watch, stages.index, health);
    }
    health->state = MR_STATE_STALLED;
    health->stalls += is_new;
    health->stalled_ns = still_ns;
    note_stall(pipeline, watch, health);
    return true;
}

/* ---- What sets the pace of a stream that moves ---- */

static uint32_t fade(uint32_t votes, bool has_another)
{
    return votes * 3 / 4 + (has_another ? VOTE : 0);
}

static uint32_t most_voted(const uint32_t *votes, uint32_t count)
{
    uint32_t most = 0;
    for (uint32_t i = 1; i < count; i++)
        most = votes[i] > votes[most] ? i : most;
    return most;
}

/* Messages pile up just ahead of what sets the pace. One look can mislead, so each is a vote. */
static void vote(const mr_pipeline *pipeline, struct mr_watch *watch)
{
    uint64_t in_stages = 0, in_sinks = 0, least_released = UINT64_MAX;
    for (uint32_t i = 0; i < pipeline->path.writer_count && !mr_run_is_paused(&pipeline->run);
         i++) {
        const struct mr_occupancy *queue = &watch->queues[i];
        if (queue->fill < TIGHT_FILL && queue->released >= watch->queues_before[i].accepted)
            continue;
        in_stages += queue->accepted - queue->delivered;
        in_sinks += queue->delivered - queue->released;
    }
    uint32_t slowest = 0;
    for (uint32_t i = 0; i < pipeline->path.reader_count; i++) {
        uint64_t released = mr_reader_released(pipeline->path.readers[i]);
        /* A reader of verdicts may only be waiting behind one that has come no further. */
        bool may_wait =
            pipeline->path.has_region && pipeline->path.readers[slowest]->what & MR_READ_VERDICTS;
        if (released < least_released || (released == least_released && may_wait))
            slowest = i;
        least_released = mr_min(least_released, released);
    }
    watch->for_sources = fade(watch->for_sources, !in_stages && !in_sinks);
    watch->for_stages = fade(watch->for_stages, in_stages > in_sinks);
    for (uint32_t i = 0; i < pipeline->path.reader_count; i++)
        watch->for_sink[i] =
            fade(watch->for_sink[i], i == slowest && in_sinks && in_sinks >= in_stages);
}

/* The host sees only the ends of a chain. While one stays behind, the in-flight table tells who is
 * busy. */
static void blame_slow_stage(mr_pipeline *pipeline, struct mr_watch *watch,
                             struct mr_health *health)
{
    uint32_t count = pipeline->stages.chain.count;
    if (count > 1 && watch->for_stages >= SURE && watch->looked_ns - watch->voted_ns >= MR_SECOND) {
        watch->voted_ns = watch->looked_ns;
        watch->wants_held = true;
    }
    for (uint32_t i = 0; watch->has_held && i < count; i++)
        watch->for_stage[i] = fade(watch->for_stage[i], watch->held[i + 1].count > 0);
    uint32_t index = most_voted(watch->for_stage, count);
    if (count > 1 && watch->for_stage[index] < VOTE / 2)
        blame(health, MR_AT_STAGE, MR_ALL, "the stages, or the link to them");
    else
        blame(health, MR_AT_STAGE, index, "the stage %s", pipeline->stages.instances[index]->name);
}

static void find_bottleneck(mr_pipeline *pipeline, struct mr_watch *watch, struct mr_health *health)
{
    vote(pipeline, watch);
    uint32_t sink = most_voted(watch->for_sink, pipeline->path.reader_count);
    if (watch->is_quiet || watch->for_sources >= mr_max(watch->for_stages, watch->for_sink[sink]))
        blame(health, MR_AT_SOURCES, MR_ALL, "the sources, since the pipeline keeps up");
    else if (watch->for_stages > watch->for_sink[sink])
        blame_slow_stage(pipeline, watch, health);
    else if (pipeline->path.readers[sink]->sink)
        blame(health, MR_AT_SINK, sink, "the sink %s", pipeline->path.readers[sink]->sink->name);
    else
        blame(health, MR_AT_SINK, sink, "reader %u", sink);
}

/* ---- Looks ---- */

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
    find_bottleneck(pipeline, monitor->watch, &monitor->health);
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
    monitor->logging_ns = now; /* it may give a note */
    mr_losses_look(pipeline, now);
    monitor->logging_ns = 0;

    watch->has_held = mr_in_flight_take(&pipeline->residency, watch->held);
    watch->wants_held = false;
    struct mr_health health = monitor->health;
    if (!find_stall(pipeline, watch, &health))
        find_bottleneck(pipeline, watch, &health);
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

/* ---- Health ---- */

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
        blame(&health, MR_AT_SOURCES, MR_ALL,
              "the log has not taken a note, and that holds up the pipeline");
    }
    health.state = state_now(pipeline, health.state == MR_STATE_STALLED);
    mr_losses_judge(pipeline, &health);
    if (health.state == MR_STATE_PAUSED || health.state == MR_STATE_ENDED)
        blame(&health, MR_AT_SOURCES, MR_ALL, "the pipeline %s",
              health.state == MR_STATE_PAUSED ? "is paused" : "has ended");
    if (mr_run_failure(&pipeline->run) < 0) {
        health.state = MR_STATE_FAILED;
        blame(&health, health.bottleneck, health.index, "%s", mr_last_error());
    }
    if (health.state != MR_STATE_STALLED)
        health.stalled_ns = 0;
    return mr_fill_sized(out, &health, sizeof health);
}
