#include "run.h"

#include <stdio.h>

uint32_t mr_forks;

int mr_run_open(struct mr_run *run, const struct mr_options *options)
{
    struct mr_waker *wakers[] = {&run->control_waker, &run->stopping, &run->halting, &run->ended};
    run->forks = mr_forks;
    run->stopping.fd = run->halting.fd = run->ended.fd = -1;
    pthread_mutex_init(&run->gate, NULL);
    pthread_mutex_init(&run->failure_mutex, NULL);
    for (size_t i = 0; i < sizeof wakers / sizeof(struct mr_waker *); i++) {
        int rc = mr_waker_open(wakers[i]);
        if (rc < 0)
            return rc;
    }
    return mr_settings_from(options, &run->settings);
}

void mr_run_close(struct mr_run *run)
{
    mr_waker_close(&run->control_waker);
    mr_waker_close(&run->stopping);
    mr_waker_close(&run->halting);
    mr_waker_close(&run->ended);
    pthread_mutex_destroy(&run->gate);
    pthread_mutex_destroy(&run->failure_mutex);
}

int mr_run_require_unstarted(const struct mr_run *run, const char *what)
{
    int rc = mr_require_own(run);
    if (rc == 0 && run->has_begun)
        return mr_fail(MR_ESTATE, "%s cannot follow the pipeline's start", what);
    return rc;
}

int mr_run_require_started(const struct mr_run *run, const char *doing)
{
    int rc = mr_require_own(run);
    if (rc == 0 && run->phase == MR_CONFIGURING)
        return mr_fail(MR_ESTATE, "start the pipeline before %s", doing);
    return rc;
}

int mr_run_require_own_kernels(const struct mr_run *run, const char *what)
{
    if (!run->is_attached)
        return 0;
    return mr_fail(MR_ESTATE, "%s is for the server, not for a pipeline attached to it", what);
}

bool mr_run_pass_gate(struct mr_run *run)
{
    pthread_mutex_lock(&run->gate);
    bool has_started = run->has_started;
    pthread_mutex_unlock(&run->gate);
    return has_started;
}

void mr_run_ask(struct mr_run *run, enum mr_run_phase phase)
{
    uint32_t asked = run->asked_phase;
    while (asked < phase && !atomic_compare_exchange_weak(&run->asked_phase, &asked, phase))
        continue;
    run->on_ask(run, phase);
    mr_waker_wake(&run->control_waker);
}

void mr_run_fail(struct mr_run *run, int code, enum mr_run_phase phase)
{
    pthread_mutex_lock(&run->failure_mutex);
    if (!run->failure) {
        run->failure = code;
        snprintf(run->failure_text, sizeof run->failure_text, "%s", mr_last_error());
    }
    pthread_mutex_unlock(&run->failure_mutex);
    if (phase > MR_STREAMING)
        mr_run_ask(run, phase);
}

int mr_run_failure(struct mr_run *run)
{
    pthread_mutex_lock(&run->failure_mutex);
    int rc = run->failure;
    if (rc < 0)
        mr_describe_failure("%s", run->failure_text);
    pthread_mutex_unlock(&run->failure_mutex);
    return rc;
}

int mr_check_layout(const char *what, uint32_t version, uint32_t ours)
{
    if (version == ours)
        return 0;
    return mr_fail(MR_EINVAL,
                   "the %s was compiled for layout %u, and Millrace " MR_VERSION
                   " has layout %u; rebuild it",
                   what, version, ours);
}
