/* Nothing here touches Python, so it may run on any thread and while the interpreter exits. */
#include "loan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CLOSE_NAP_US 500
#define CLOSE_NAPS 2000

static unsigned generation;

static void count_fork(void)
{
    generation++;
}

int core_watch_forks(void)
{
    return pthread_atfork(NULL, NULL, count_fork);
}

bool core_is_inherited(const struct core *core)
{
    return core->generation != generation;
}

static bool send_note(const struct core *core, const char *note)
{
    return send(core->notes_fd, note, strlen(note), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

static void report_unsent_notes(struct core *core)
{
    char note[80];
    unsigned unsent = atomic_exchange(&core->unsent_notes, 0);
    snprintf(note, sizeof note, "%u notes came faster than they could be logged", unsent);
    if (unsent && !send_note(core, note))
        core->unsent_notes += unsent;
}

/* The library's threads never wait for the GIL, nor for a log handler. */
static void take_note(void *context, const char *note)
{
    struct core *core = context;
    report_unsent_notes(core);
    if (*note && !send_note(core, note))
        core->unsent_notes++;
}

int core_open(struct core *core, struct mr_options *options, int notes_fd)
{
    core->users = 1;
    core->generation = generation;
    core->notes_fd = notes_fd;
    pthread_mutex_init(&core->control, NULL);
    options->log = take_note;
    options->log_context = core;
    return mr_pipeline_create(&core->pipeline, options);
}

int core_start(struct core *core)
{
    if (core->life == STARTED)
        return 0;
    pthread_mutex_lock(&core->control);
    int rc = core->life == FAILED ? START_HAS_FAILED : 0;
    if (core->life == CONFIGURING) {
        rc = mr_pipeline_start(core->pipeline);
        core->life = rc < 0 ? FAILED : STARTED;
    }
    pthread_mutex_unlock(&core->control);
    return rc;
}

void core_close(struct core *core)
{
    if (core->life == STARTED)
        mr_pipeline_stop(core->pipeline, MR_ABORT);
    /* Other threads' calls are brief, and waiting for them frees the sockets by our return.
     * One that is not, such as a compile, destroys the pipeline when it leaves. */
    for (int naps = 0; core->calls && naps < CLOSE_NAPS; naps++)
        usleep(CLOSE_NAP_US);
    report_unsent_notes(core);
    shutdown(core->notes_fd, SHUT_WR);
    core_drop(core);
}

void core_drop(struct core *core)
{
    if (--core->users)
        return;
    mr_pipeline_destroy(core->pipeline);
    for (struct end *end; (end = core->ends); free(end)) {
        core->ends = end->next;
        loans_forget(end);
        pthread_mutex_destroy(&end->mutex);
    }
    pthread_mutex_destroy(&core->control);
    close(core->notes_fd);
    free(core);
}
