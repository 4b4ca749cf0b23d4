#include "loan.h"

#include <dlfcn.h>
#include <stdlib.h>

/* The library takes one stream for a loan, so any others have to be waited for here. A failure
 * means that the stream, or the whole context, will do no more work. */
static void wait_for_stream(void *stream)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver)
        return;
    int (*synchronize)(void *) = (int (*)(void *))dlsym(driver, "cuStreamSynchronize");
    if (synchronize)
        synchronize(stream);
    dlclose(driver);
}

/* The legacy stream cannot be named without a current context, so it is left to the library. */
static void *last_stream(struct loan *loan)
{
    void *last = loan->stream_count ? loan->streams[loan->stream_count - 1] : LEGACY_STREAM;
    for (size_t i = 0; i < loan->stream_count; i++)
        last = loan->streams[i] == LEGACY_STREAM ? LEGACY_STREAM : last;
    for (size_t i = 0; i < loan->stream_count; i++)
        if (loan->streams[i] != last)
            wait_for_stream(loan->streams[i]);
    return last;
}

static void free_oldest(struct end *end)
{
    struct loan *loan = end->oldest;
    end->oldest = loan->next;
    free(loan->streams);
    free(loan);
}

/* Loans go back oldest first. One that the library refuses stays for another try. */
static int give_back(struct end *end)
{
    while (end->oldest && end->oldest->holders == 0) {
        int rc = mr_reader_release_after(end->reader, 1, last_stream(end->oldest));
        if (rc < 0)
            return rc;
        free_oldest(end);
    }
    return 0;
}

int loan_take(const struct call *call, struct loan *loan, size_t capacity, int timeout_ms)
{
    struct end *end = call->end;
    pthread_mutex_lock(&end->mutex);
    int rc = give_back(end);
    if (rc == 0)
        rc = mr_reader_borrow_batch(end->reader, loan->messages, capacity, &loan->stride,
                                    timeout_ms);
    if (rc > 0) {
        loan->core = call->core;
        loan->end = end;
        loan->holders = 1;
        loan->count = (size_t)rc;
        call->core->users++;
        *(end->oldest ? &end->newest->next : &end->oldest) = loan;
        end->newest = loan;
    }
    pthread_mutex_unlock(&end->mutex);
    return rc;
}

static bool add_stream(struct loan *loan, void *stream)
{
    for (size_t i = 0; i < loan->stream_count; i++)
        if (loan->streams[i] == stream)
            return true;
    void **streams = reallocarray(loan->streams, loan->stream_count + 1, sizeof *streams);
    if (!streams)
        return false;
    streams[loan->stream_count++] = stream;
    loan->streams = streams;
    return true;
}

bool loan_hold(struct loan *loan, void *stream)
{
    pthread_mutex_lock(&loan->end->mutex);
    bool is_held = !stream || add_stream(loan, stream);
    loan->holders += is_held;
    pthread_mutex_unlock(&loan->end->mutex);
    return is_held;
}

void loan_drop(struct loan *loan)
{
    struct core *core = loan->core;
    struct end *end = loan->end;
    if (core_is_inherited(core))
        return;
    pthread_mutex_lock(&end->mutex);
    bool is_last = --loan->holders == 0;
    if (is_last)
        give_back(end); /* the next borrow reports a failure */
    pthread_mutex_unlock(&end->mutex);
    if (is_last)
        core_drop(core);
}

size_t loans_count(struct end *end)
{
    size_t count = 0;
    pthread_mutex_lock(&end->mutex);
    for (const struct loan *loan = end->oldest; loan; loan = loan->next)
        count += loan->holders > 0;
    pthread_mutex_unlock(&end->mutex);
    return count;
}

void loans_forget(struct end *end)
{
    while (end->oldest)
        free_oldest(end);
}
