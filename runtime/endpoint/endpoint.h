/* Sources, sinks and servers, as the runtime knows them: a table of operations and a thread.
 * The runtime's loops do the waiting, the draining and the counting, so no operation blocks. */
#ifndef MILLRACE_RUNTIME_ENDPOINT_ENDPOINT_H
#define MILLRACE_RUNTIME_ENDPOINT_ENDPOINT_H

#include "window.h"

#include <runtime/base/spec.h>
#include <runtime/queue/path.h>

#include <millrace/format.h>

#include <limits.h>
#include <sys/stat.h>

/* A table of operations may leave out the optional ones at its end. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#define MR_STALL_NS (2 * MR_SECOND) /* without progress, before that is noted */
#define MR_STALL_NOTE_GAP_NS (60 * MR_SECOND)
#define MR_ABSENCE_NS (2 * MR_SECOND) /* before a missing peer is noted */
#define MR_QUIET_NS (15 * MR_MS)      /* the silence that ends a drain */
/* The same, once the drain has met a peer that is sending. */
#define MR_BUSY_QUIET_NS (250 * MR_MS)

enum mr_full { MR_FULL_BLOCK, MR_FULL_DROP, MR_FULL_LATEST };

/* The file that an endpoint uses, however its path was spelt. All zero for none. */
struct mr_file_claim {
    dev_t device;
    ino_t inode;
    char entry[NAME_MAX + 1]; /* for a file still to be made: its name in the folder `inode` */
    bool is_shared;           /* other endpoints may read it too */
};

#define MR_LOSS_CAUSES 8 /* for each endpoint; the last one takes in any more */
#define MR_LOSS_TEXT_BYTES sizeof(((struct mr_loss *)0)->text)

struct mr_loss_cause {
    const char *format; /* tells the causes apart */
    uint64_t count, times;
    char text[MR_LOSS_TEXT_BYTES]; /* of the first time */
};

/* An endpoint's losses. All but the atomics is under the run's failure_mutex. */
struct mr_endpoint_losses {
    _Atomic uint64_t count, times; /* of all causes */
    atomic_bool has_problem;
    uint64_t problems; /* times that one has begun */
    char problem[MR_LOSS_TEXT_BYTES];
    char first_refusal[MR_LOSS_TEXT_BYTES];
    struct mr_loss_cause causes[MR_LOSS_CAUSES];
};

/* A run's endpoints, in the order opened. */
struct mr_endpoints {
    struct mr_endpoint *first;
    struct mr_path *path;
    struct mr_sessions *sessions; /* for an shm server */
};

/* A server is both a source and a sink. It counts the requests that it drops in `missed`, and its
 * replies in `owed`, `sent` and `shed`. */
struct mr_endpoint {
    struct mr_endpoint *next;
    struct mr_run *run;
    struct mr_path *path;
    struct mr_endpoints *all;
    const struct mr_kind *kind;
    char *spec;
    char *name; /* its kind and argument: options may be secret, so notes and pages have none */
    void *self;

    /* Set by the kind's open: */
    bool is_replayable;    /* a source whose unread input stays where it is, so a drain skips it */
    bool is_live;          /* a source or server whose input cannot be read again */
    bool is_live_capture;  /* a source of packets from an interface */
    bool keeps_sender;     /* a source whose messages have their sender's address as a first part */
    bool is_lossy;         /* a sink that may lose messages by its nature */
    bool needs_idle_flush; /* a sink that looks after its peers in flush() */
    struct mr_file_claim claim, *kept_claims;
    size_t kept_claim_count;
    uint32_t threads; /* a source that wants several is opened again for each, with `first` set */
    struct mr_endpoint *first;

    /* Set by the open or the start() of a sink of pixels or numbers. It then gets no start or end
     * of a detector's series. */
    bool takes_images_only;

    /* Set by a source's open where it knows. A sink's is filled in before its start(). */
    struct mr_format format;

    enum mr_full full;
    _Atomic uint64_t shed;     /* dropped as its policy allows */
    struct mr_window window;   /* under full=latest */
    struct mr_message *latest; /* likewise: a copy of the newest that found no space */
    _Atomic uint64_t peers;    /* connected now; set by the kind */
    atomic_bool is_done;
    struct mr_endpoint_losses losses;
    uint64_t seen_losses; /* the control thread's */

    /* A source's: */
    mr_writer *writer;
    _Atomic uint64_t missed;                  /* dropped by the kernel; set by the kind */
    _Atomic uint64_t read_bytes, total_bytes; /* of a file; set by the kind */
    _Atomic uint64_t packet_tag; /* set by the kind: one like its first packet's, once it knows */
    struct mr_settlement *settlement; /* if it acknowledges its messages */

    /* A sink's: */
    mr_reader *reader;
    _Atomic uint64_t sent;
    uint64_t most_sent;          /* the highest count given out: a live one never goes down */
    uint64_t owed;               /* outputs, once the pipeline has ended */
    _Atomic uint64_t left_out;   /* for takes_images_only; those are not owed */
    _Atomic uint64_t recoveries; /* times that it has moved on, after being full */
    atomic_bool is_stalled, lacks_peer;
    atomic_bool must_reopen;
    bool has_taken_all; /* send() will not be called again */
    bool awaits_peers;  /* set by the kind: until they have come, it drops nothing */

    bool leaves_in_order;    /* set by the kind: what flush() counts as held is the newest */
    bool has_holds;          /* some source has a settlement */
    uint64_t settled_losses; /* those of losses.times that the settlements know of */

    bool has_thread;
    pthread_t thread;
};

struct mr_source_ops {
    /* Delivers what is at hand. Returns 1 if anything came, 0 if not, MR_ECLOSED at the end. */
    int (*read)(struct mr_endpoint *endpoint);
    /* Called last, unless the source ended by itself. It may deliver. */
    void (*interrupt)(struct mr_endpoint *endpoint, bool was_quiet);
    /* Called at the pipeline's start, when all stages are known, before any sink's. May be NULL. */
    int (*start)(struct mr_endpoint *endpoint);
    /* Called once its writer is closed, to see what it has written settled. May be NULL. */
    int (*settle)(struct mr_endpoint *endpoint);
};

#define MR_SEND_DROPPED 2

struct mr_sink_ops {
    /* Makes the changes that open() must not, once everything else has started. It is called twice:
     * first for what may fail, and when no sink has failed, for what destroys. May be NULL. */
    int (*start)(struct mr_endpoint *endpoint, bool is_final);
    /* Returns 1 if it took the message, or 0 if it is full. One that it cannot send is taken too,
     * and reported with mr_sink_reject(), or with mr_endpoint_lose() if a second try might succeed.
     * A lossy sink may return MR_SEND_DROPPED. */
    int (*send)(struct mr_endpoint *endpoint, const struct mr_message *message);
    /* Pushes on what it has taken, and returns how many of those messages have not left. */
    int64_t (*flush)(struct mr_endpoint *endpoint);
    /* Ends the output, by the deadline. Returns the same count, and any failure in *rc. */
    uint64_t (*finish)(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc);
    /* Opens its path again, after mr_pipeline_reopen(). It is called between messages, after a
     * flush, which may have left some held. A failure ends the run. May be NULL. */
    int (*reopen)(struct mr_endpoint *endpoint);
};

struct mr_server_ops {
    /* Called at the pipeline's start, when all stages are known. */
    int (*start)(struct mr_endpoint *endpoint);
    /* Writes the requests at hand, or refuses them unless `is_open`. Returns 1 if it did any, 0 if
     * there are none, or MR_EAGAIN if they wait for space. */
    int (*read)(struct mr_endpoint *endpoint, bool is_open);
    /* Answers the oldest accepted request that has no answer, with the parts of all its outputs. */
    int (*answer)(struct mr_endpoint *endpoint, enum mr_status verdict, const struct mr_part *parts,
                  size_t count);
    /* Returns a measure of what has not left, or 0 once all has. */
    uint64_t (*flush)(struct mr_endpoint *endpoint);
    /* Ends the output, by the deadline. Returns how many replies had not left, and so are not in
     * `sent`. */
    uint64_t (*finish)(struct mr_endpoint *endpoint, uint64_t deadline_ns);
};

struct mr_kind {
    const char *name;
    const char *argument;       /* how the argument is written, for errors */
    const char *const *options; /* ended by NULL */
    /* Sets endpoint->self. close() is called even if this fails, once endpoint->self is set. */
    int (*open)(struct mr_endpoint *endpoint, const struct mr_spec *spec);
    void (*close)(struct mr_endpoint *endpoint);
    /* Sleeps until it can go on, `stop_fd` is readable, or the deadline. May return early.
     * A server can also go on when its reader has news. */
    void (*wait)(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns);
    /* Says what it still waits for ("no peer has connected"), or NULL. May be NULL itself. */
    const char *(*absence)(struct mr_endpoint *endpoint);
    const struct mr_source_ops *source; /* one of these four */
    const struct mr_sink_ops *sink;
    const struct mr_server_ops *server;
    void (*host)(struct mr_endpoint *endpoint); /* runs a server that no message passes through */
};

/* "source", "sink" or "server". */
const char *mr_kind_role(const struct mr_kind *kind);

/* `kinds` is ended by NULL. */
int mr_endpoint_open(struct mr_endpoints *all, const struct mr_kind *const *kinds,
                     const char *spec);
int mr_endpoint_open_for_dead_letters(struct mr_endpoints *all, const struct mr_kind *const *kinds,
                                      const char *spec);

/* For a kind's open: these fail if another endpoint has the file, so that no input is also an
 * output. The second is for a file that the endpoint is going to make. */
int mr_endpoint_claim_file(struct mr_endpoint *endpoint, const struct stat *file, bool is_shared);
int mr_endpoint_claim_path(struct mr_endpoint *endpoint, const char *path);

/* Keeps the latest claim in force when the next is made, for an endpoint that has several files. */
int mr_endpoint_keep_claim(struct mr_endpoint *endpoint);

/* Whether some input of the run could not be read again. Valid from a sink's start(). */
bool mr_endpoint_has_live_source(const struct mr_endpoint *endpoint);

/* What the writer's source, or else the program, has said of its stream. */
const struct mr_format *mr_writer_format(const mr_writer *writer);

/* Whether the tag of a sink's message describes a packet, as in packet.h. */
bool mr_endpoint_has_packet_tag(const struct mr_endpoint *endpoint,
                                const struct mr_message *message);

/* Whether the first stage, after any that only filter, takes samples: in a sink's own branch, or
 * for a source in any. Valid from a source's start(). */
bool mr_endpoint_feeds_samples(const struct mr_endpoint *endpoint);

/* Likewise the size of those samples, or 0. */
uint32_t mr_endpoint_sample_bytes(const struct mr_endpoint *endpoint);

/* The size of the rows that that stage reads whole, or 0. */
uint32_t mr_endpoint_row_bytes(const struct mr_endpoint *endpoint);

/* Fails if a stage would misread messages that are arrays of this shape. */
int mr_source_check_shape(const struct mr_endpoint *source, const uint64_t *shape,
                          size_t axis_count);

/* Whether that stage skips a header in each message, so that a source must not cut at random. */
bool mr_endpoint_feeds_headers(const struct mr_endpoint *endpoint);

/* The name of the first stage that has state for each source, or NULL. */
const char *mr_endpoint_find_stage_with_state(const struct mr_endpoint *endpoint);

/* Fails if only some branches take samples, for a source that would choose its framing by that. */
int mr_source_require_one_use(const struct mr_endpoint *endpoint, const char *remedy);

/* Whether no stage ahead of the sink can change a message. Valid from a source's start(). */
bool mr_sink_gets_inputs(const struct mr_endpoint *sink);

/* The name of the last stage that can, or NULL. */
const char *mr_sink_find_last_rewriter(const struct mr_endpoint *sink);

/* For a sink's start(). The first fails if the sink would get samples of several types, which it
 * could not tell apart. The second is for one that joins its messages, and also fails if it would
 * get the blocks of several streams of samples. Dead letters are never refused. */
int mr_sink_require_one_type(const struct mr_endpoint *sink);
int mr_sink_require_one_stream(const struct mr_endpoint *sink);

/* For one that goes by the stream's type, and has no format=. Fails if that is the type of only
 * some sources. */
int mr_sink_require_typed_sources(const struct mr_endpoint *sink);

/* The threads wait at the run's gate. The second call then runs each kind's start(), the sinks'
 * last. */
int mr_endpoints_start_threads(struct mr_endpoints *all);
int mr_endpoints_start(struct mr_endpoints *all);

/* Has each sink that can open its path again do so. Safe in a signal handler. */
void mr_endpoints_reopen(struct mr_endpoints *all);

void mr_endpoints_join(struct mr_endpoints *all);
void mr_endpoints_free(struct mr_endpoints *all);

/* What their threads run. */
void mr_source_main(struct mr_endpoint *endpoint);
void mr_sink_main(struct mr_endpoint *endpoint);
void mr_server_main(struct mr_endpoint *endpoint);

/* Closes the transport, unless that has been done. */
void mr_endpoint_close(struct mr_endpoint *endpoint);

/* Frees the copy in `latest`, if there is one, and counts it as shed unless it has gone on. */
void mr_endpoint_forget_latest(struct mr_endpoint *endpoint, bool has_gone_on);

/* Ends the thread of an endpoint that has a reader. Until the stream ends it goes on releasing, so
 * that it holds up no other. */
void mr_sink_retire(struct mr_endpoint *endpoint);

/* Writes messages to the source's queue, and waits or drops as its full= policy says. Counts and
 * names any that it cannot write. */
void mr_source_deliver(struct mr_endpoint *endpoint, const struct mr_message *messages,
                       size_t count);

/* For a source that must not wait long under full=block: it writes some of the messages within the
 * time-out. Returns how many of the first it has written or refused, which may be 0. */
size_t mr_source_offer(struct mr_endpoint *endpoint, const struct mr_message *messages,
                       size_t count, int timeout_ms);

/* Waits for space in the ring for a message of `size` bytes, and lends it until one of the next
 * two calls. The size must be no more than that of a message which the source has delivered. Gives
 * NULL if the message must go through mr_source_deliver() instead, which applies the full= policy
 * and reports a refusal or a failure. */
void *mr_source_reserve(struct mr_endpoint *endpoint, size_t size);
int mr_source_commit(struct mr_endpoint *endpoint);
void mr_source_give_up(struct mr_endpoint *endpoint);

/* Once *check_ns has come, notes a peer that never has, and sets it to MR_NEVER. */
void mr_source_check_presence(struct mr_endpoint *endpoint, uint64_t *check_ns);

/* For input that will not be delivered: the first counts it, the second names it once it has been
 * counted, and the third does both for one message. */
void mr_source_count_refused(struct mr_endpoint *endpoint, uint64_t count);
void mr_source_note_refusal(struct mr_endpoint *endpoint, const char *format, ...) MR_PRINTF(2);
#define mr_source_refuse(endpoint, ...)                                                            \
    (mr_source_count_refused(endpoint, 1), mr_source_note_refusal(endpoint, __VA_ARGS__))

/* Whether the source's queue still accepts messages. */
bool mr_source_is_open(const struct mr_endpoint *endpoint);

/* The most that the run may spend on large messages. Valid once it has started. */
uint64_t mr_source_memory_limit(const struct mr_endpoint *endpoint);

bool mr_sink_takes_dead_letters(const struct mr_endpoint *endpoint);

/* Reports a loss that nobody asked for, of `count` messages, or 0 where that cannot be known. It is
 * noted, listed by mr_pipeline_loss() and fails the run at its end; the run goes on. `format` tells
 * one cause from another. A sink's count is of messages that send() took, which then do not count
 * as sent. Any thread. */
void mr_endpoint_lose(struct mr_endpoint *endpoint, uint64_t count, const char *format, ...)
    MR_PRINTF(3);

/* A condition, such as being refused, that is noted and degrades the health while it lasts. It
 * fails the run if it still holds at the end. Both may be repeated. Any thread. */
void mr_endpoint_set_problem(struct mr_endpoint *endpoint, const char *format, ...) MR_PRINTF(2);
void mr_endpoint_clear_problem(struct mr_endpoint *endpoint);

void mr_endpoint_note(const struct mr_endpoint *endpoint, const char *format, ...) MR_PRINTF(2);

/* Whether the sink may drop messages without failing the run. */
static inline bool mr_sink_may_drop(const struct mr_endpoint *sink)
{
    return sink->is_lossy || sink->full != MR_FULL_BLOCK;
}

/* Whether to note something that has now happened `count` times: at first, then ever less often. */
static inline bool mr_is_worth_noting(uint64_t count)
{
    return count <= 10 || (count & (count - 1)) == 0;
}

/* Makes the calling thread's latest error the run's, and has the rest finished. */
void mr_endpoint_fail(struct mr_endpoint *endpoint, int code);

#endif
