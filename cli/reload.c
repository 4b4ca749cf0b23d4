/* SIGHUP reopens the outputs and has every stage reread its files. A thread does that, since a
 * handler cannot. */
#include "cli.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

static struct {
    mr_pipeline *pipeline;
    const struct request *request;
    pthread_t thread;
    sigset_t signals;
    bool is_running;
    atomic_bool is_dismissed;
} reloader;

static void *reload_on_signals(void *unused)
{
    for (int number; sigwait(&reloader.signals, &number) == 0 && !reloader.is_dismissed;) {
        unsigned index = 0;
        mr_pipeline_reopen(reloader.pipeline);
        for (size_t i = 0; i < reloader.request->spec_count; i++) {
            struct spec spec = reloader.request->specs[i];
            if (!is_stage(spec))
                continue;
            if (mr_stage_update(reloader.pipeline, index++, NULL) < 0)
                say("%s", mr_last_error());
            else
                say("%.*s: updated", name_length(spec.text), spec.text);
        }
    }
    return unused;
}

void reload_prepare(void)
{
    sigemptyset(&reloader.signals);
    sigaddset(&reloader.signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &reloader.signals, NULL);
}

void reload_begin(mr_pipeline *pipeline, const struct request *request)
{
    reloader.pipeline = pipeline;
    reloader.request = request;
    reloader.is_running = pthread_create(&reloader.thread, NULL, reload_on_signals, NULL) == 0;
    if (!reloader.is_running)
        say("cannot start a thread, so SIGHUP will do nothing");
}

/* The kernel picks the main thread for a signal even if that hangs, and cannot run a handler. */
void reload_take_stop_signals(bool takes)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGALRM);
    if (reloader.is_running)
        pthread_sigmask(takes ? SIG_BLOCK : SIG_UNBLOCK, &signals, NULL);
}

void reload_end(void)
{
    reloader.is_dismissed = true;
    if (reloader.is_running && pthread_kill(reloader.thread, SIGHUP) == 0)
        pthread_join(reloader.thread, NULL);
}
