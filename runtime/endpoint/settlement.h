/* How far a source's messages have really left every sink, for a source that acknowledges them.
 *
 * A sink releases its reader while outputs are still in its own buffer. So before each release it
 * publishes the oldest message that it may hold something of, and moves that on as its flushes show
 * what has left. A message is settled once every reader has released it and no sink holds it.
 * A sink that may drop holds nothing, or it would hold up the others through the source. */
#ifndef MILLRACE_RUNTIME_ENDPOINT_SETTLEMENT_H
#define MILLRACE_RUNTIME_ENDPOINT_SETTLEMENT_H

#include "endpoint.h"

enum mr_disposition {
    MR_FINISHED,   /* it has passed or been filtered, and all its outputs have left */
    MR_REJECTED,   /* it has failed, or a sink can never send one of its outputs */
    MR_UNFINISHED, /* it was dropped, or a sink may have lost something of it */
};

/* What one sink holds of one source: two spans of messages, so that the older can leave while the
 * newer grows. Each is given by its first sequence, or UINT64_MAX if it is empty. */
struct mr_hold {
    _Atomic uint64_t older;
    uint64_t newer;
    uint64_t older_taken; /* what the sink had taken at the end of the older */
};

struct mr_unsettled {
    uint64_t number; /* the same at each delivery, to any process; set by the source */
    atomic_bool is_rejected;
};

struct mr_settlement {
    /* Set by the source before any sink's start(): */
    char origin[512];       /* names the stream that numbers its messages */
    bool is_repeatable;     /* a message gives the same outputs at each delivery */
    uint64_t redelivery_ns; /* after which a dead process's messages go to another */

    _Atomic uint64_t lost_below; /* a sink may have lost something of any message before this */
    struct mr_hold holds[MR_MAX_READERS];
    uint32_t mask;
    struct mr_unsettled messages[];
};

/* ---- For the source ---- */

/* Sets endpoint->settlement, which the endpoint frees. `capacity` is a power of two. */
int mr_settlement_open(struct mr_endpoint *source, uint32_t capacity);

/* The most messages that may be written and not yet judged. Valid once the run has started. */
uint32_t mr_settlement_capacity(const struct mr_endpoint *source);

/* To be called before the message of that sequence is written. */
void mr_settlement_begin(struct mr_endpoint *source, uint64_t sequence, uint64_t number);

/* Every message before this one is settled. */
uint64_t mr_settlement_end(const struct mr_endpoint *source);

/* Of a settled message. */
enum mr_disposition mr_settlement_judge(const struct mr_endpoint *source, uint64_t sequence);

/* Whether the end will move no more. */
bool mr_settlement_is_final(const struct mr_endpoint *source);

/* Whether the run has been sealed with this as the first message that has no verdict. */
bool mr_settlement_was_cut_at(const struct mr_endpoint *source, uint64_t sequence);

/* The first stage that may hold back something of a message past its verdict, or NULL. */
const char *mr_settlement_find_holding_stage(const struct mr_endpoint *source);

/* ---- For a sink's kind ---- */

/* That of the message's source, or NULL. */
struct mr_settlement *mr_settlement_of(const struct mr_endpoint *sink,
                                       const struct mr_message *message);

/* Like mr_endpoint_lose(), for a message that send() takes and that no second try could send. */
void mr_sink_reject(struct mr_endpoint *sink, const struct mr_message *message, const char *format,
                    ...) MR_PRINTF(3);

/* ---- For a sink's thread, if endpoint->has_holds ---- */

/* Before it releases a batch, when it has taken `taken` messages in all. */
void mr_holds_add(struct mr_endpoint *sink, uint64_t taken);

/* After a flush that has left `held` of those. */
void mr_holds_update(struct mr_endpoint *sink, uint64_t taken, uint64_t held);

/* Whether it holds something, and can tell that to have left only by becoming empty. */
bool mr_holds_need_emptying(const struct mr_endpoint *sink);

/* Once it sends no more: nothing that it releases from here on is settled. */
void mr_holds_freeze(struct mr_endpoint *sink);

#endif
