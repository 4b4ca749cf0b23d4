#include "endpoint.h"
#include "settlement.h"

#include <inttypes.h>
#include <stdio.h>

static struct mr_loss_cause *find_cause(struct mr_endpoint_losses *losses, const char *format)
{
    struct mr_loss_cause *cause = losses->causes, *last = cause + MR_LOSS_CAUSES - 1;
    while (cause < last && cause->format && cause->format != format)
        cause++;
    return cause;
}

static void add_loss(struct mr_endpoint *endpoint, uint64_t count, const char *format,
                     const char text[MR_LOSS_TEXT_BYTES])
{
    pthread_mutex_lock(&endpoint->run->failure_mutex);
    struct mr_loss_cause *cause = find_cause(&endpoint->losses, format);
    if (!cause->format) {
        cause->format = format;
        memcpy(cause->text, text, sizeof cause->text);
    }
    cause->count += count;
    uint64_t times = ++cause->times;
    endpoint->losses.count += count;
    endpoint->losses.times++;
    pthread_mutex_unlock(&endpoint->run->failure_mutex);

    if (times == 1)
        mr_note_always(&endpoint->run->settings, "%s: %s", endpoint->name, text);
    else if (mr_is_worth_noting(times))
        mr_endpoint_note(endpoint, "%s (%" PRIu64 " times so far)", text, times);
}

void mr_endpoint_lose(struct mr_endpoint *endpoint, uint64_t count, const char *format, ...)
{
    char text[MR_LOSS_TEXT_BYTES];
    MR_FORMAT(text, format);
    add_loss(endpoint, count, format, text);
}

void mr_sink_reject(struct mr_endpoint *sink, const struct mr_message *message, const char *format,
                    ...)
{
    char reason[MR_LOSS_TEXT_BYTES];
    MR_FORMAT(reason, format);
    /* A flush's output has the sequence of the next input, which is not to blame. */
    struct mr_settlement *settlement = mr_settlement_of(sink, message);
    if (settlement && settlement->is_repeatable)
        settlement->messages[message->sequence & settlement->mask].is_rejected = true;
    sink->settled_losses++;
    add_loss(sink, 1, format, reason);
}

void mr_endpoint_set_problem(struct mr_endpoint *endpoint, const char *format, ...)
{
    struct mr_endpoint_losses *losses = &endpoint->losses;
    char text[MR_LOSS_TEXT_BYTES];
    MR_FORMAT(text, format);

    pthread_mutex_lock(&endpoint->run->failure_mutex);
    memcpy(losses->problem, text, sizeof text);
    bool is_new = !atomic_exchange(&losses->has_problem, true);
    uint64_t problems = losses->problems += is_new;
    pthread_mutex_unlock(&endpoint->run->failure_mutex);

    if (is_new && mr_is_worth_noting(problems))
        mr_endpoint_note(endpoint, "%s", text);
}

void mr_endpoint_clear_problem(struct mr_endpoint *endpoint)
{
    if (endpoint->losses.has_problem)
        endpoint->losses.has_problem = false;
}
