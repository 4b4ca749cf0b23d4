/* The source jetstream:. It pulls a consumer's messages, and answers each once it is settled.
 *
 * A message that has been delivered twice in vain is a suspect: it may be what ends its workers.
 * It goes through the pipeline alone, so that it takes no other with it. */
#include <transport/nats/consumer.h>

#ifdef MR_HAS_NATS

#include <runtime/endpoint/settlement.h>

#include <stdlib.h>

#define DEFAULT_AHEAD 1024
#define MAX_AHEAD 65536
#define AHEAD_BYTES (16U << 20) /* a server cuts off a client for whom it holds 64 MiB */
#define BATCH 256
/* A pull cannot be taken back, so a stop waits this long for the last one to expire. */
#define PULL_NS (200 * MR_MS)
#define MAX_SILENCES 5 /* each pull in a row that has no answer doubles the wait for the next */
#define CONFIRM_MS 1000

struct delivery {
    natsMsg *message;
    uint64_t sequence, count, time_ns; /* in the stream, of its deliveries, and of its storing */
};

/* Positions are free-running. */
struct deliveries {
    struct delivery *ring;
    uint64_t first, end;
};

struct puller {
    struct mr_broker broker;
    struct mr_consumer consumer;
    bool ends_when_empty, allows_state;
    uint64_t ahead, mask;

    struct deliveries waiting; /* for the pipeline */
    struct deliveries written; /* by their sequences in the pipeline */
    uint64_t window;           /* the most that it takes now; it grows with each that is finished */
    size_t largest_bytes;      /* of recent messages */
    uint64_t moved_ns, renewed_ns;

    uint64_t pulls, wanted; /* the number of the latest pull, and what that has yet to bring */
    uint64_t pull_deadline_ns, next_pull_ns;
    uint64_t confirming_pull; /* whose end shows that the server has every answer; 0 once it has */
    unsigned silences;
    bool has_run_dry; /* the latest pull has ended unfilled */

    struct mr_part parts[MR_NATS_MAX_PARTS];
};

static struct delivery *at(const struct puller *puller, const struct deliveries *deliveries,
                           uint64_t position)
{
    return &deliveries->ring[position & puller->mask];
}

static uint64_t count_of(const struct deliveries *deliveries)
{
    return deliveries->end - deliveries->first;
}

static uint64_t count_held(const struct puller *puller)
{
    return count_of(&puller->waiting) + count_of(&puller->written);
}

/* ---- Opening ---- */

static int connect_and_find(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    int rc = mr_broker_open(endpoint, spec);
    if (rc < 0)
        return rc;
    return mr_consumer_find(endpoint, &((struct puller *)endpoint->self)->consumer);
}

static int puller_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    if (endpoint->full != MR_FULL_BLOCK)
        return mr_fail(MR_EINVAL, "it takes only what it has space for, so leave full= out");
    struct puller *puller = endpoint->self = calloc(1, sizeof *puller);
    if (!puller)
        return mr_fail(MR_ENOMEM, "no memory");
    endpoint->is_live = true;
    int64_t ahead = DEFAULT_AHEAD;
    int rc = mr_consumer_read_options(&puller->consumer, spec);
    if (rc == 0)
        rc = mr_spec_integer(spec, "ahead", 1, MAX_AHEAD, &ahead);
    if (rc == 0)
        rc = mr_spec_flag(spec, "until_empty", &puller->ends_when_empty);
    if (rc == 0)
        rc = mr_spec_flag(spec, "allow_state", &puller->allows_state);
    if (rc < 0)
        return rc;
    uint32_t capacity = 1;
    while (capacity < ahead)
        capacity *= 2;
    puller->ahead = (uint64_t)ahead;
    puller->mask = capacity - 1;
    puller->window = 1;
    puller->waiting.ring = calloc(2 * (size_t)capacity, sizeof(struct delivery));
    if (!puller->waiting.ring)
        return mr_fail(MR_ENOMEM, "no memory");
    puller->written.ring = puller->waiting.ring + capacity;
    rc = mr_settlement_open(endpoint, capacity);
    if (rc < 0)
        return rc;
    return mr_broker_call_on_thread(endpoint, spec, connect_and_find);
}

static int make_consumer(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    (void)spec;
    return mr_consumer_make(endpoint, &((struct puller *)endpoint->self)->consumer);
}

/* The subject of a sink whose outputs would come back as inputs, or NULL. */
static const char *find_loop(const struct mr_endpoint *endpoint)
{
    const struct puller *puller = endpoint->self;
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next) {
        if (!other->kind->sink || strcmp(other->kind->name, endpoint->kind->name) != 0)
            continue;
        const struct mr_broker *sink = other->self;
        if (strcmp(sink->account, puller->broker.account) == 0 &&
            strcmp(sink->stream, puller->consumer.stream) == 0 &&
            mr_nats_matches(puller->consumer.subject, sink->subject))
            return sink->subject;
    }
    return NULL;
}

static int puller_start(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    const char *subject = find_loop(endpoint);
    if (subject)
        return mr_fail(MR_EINVAL,
                       "it would read what a sink writes to %s, without end; write to another "
                       "stream, or give the source a subject= that leaves that out",
                       subject);
    const char *stage = mr_settlement_find_holding_stage(endpoint);
    if (stage && !puller->allows_state)
        return mr_fail(MR_EINVAL,
                       "the stage %s keeps part of what it is given, which a worker's death would "
                       "lose; add allow_state to accept that, and run one worker",
                       stage);
    int rc = mr_broker_call_on_thread(endpoint, NULL, make_consumer);
    struct mr_settlement *settlement = endpoint->settlement;
    snprintf(settlement->origin, sizeof settlement->origin, "%s.%s", puller->consumer.stream,
             puller->consumer.name);
    settlement->is_repeatable = !stage;
    settlement->redelivery_ns = puller->consumer.ack_wait_ns;
    puller->ahead = mr_min(puller->ahead, mr_settlement_capacity(endpoint));
    return rc;
}

static void puller_close(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    mr_broker_close(&puller->broker);
    free(puller->waiting.ring);
    free(puller);
}

/* ---- Answering ---- */

/* An answer that does not arrive costs only another delivery. */
static void answer(struct puller *puller, natsMsg *message, const char *word)
{
    natsConnection_PublishString(puller->broker.connection, natsMsg_GetReply(message), word);
}

static void answer_first(struct puller *puller, struct deliveries *deliveries,
                         enum mr_disposition disposition)
{
    static const char *const words[] = {
        [MR_FINISHED] = "+ACK", [MR_REJECTED] = "+TERM", [MR_UNFINISHED] = "-NAK"};
    natsMsg *message = at(puller, deliveries, deliveries->first++)->message;
    answer(puller, message, words[disposition]);
    puller->confirming_pull = puller->pulls + 1;
    natsMsg_Destroy(message);
}

static bool is_suspect(const struct delivery *delivery)
{
    return delivery->count >= MR_SUSPECT_DELIVERY;
}

/* The suspect that is in the pipeline, or NULL. */
static const struct delivery *lone_suspect(const struct puller *puller)
{
    const struct delivery *first = at(puller, &puller->written, puller->written.first);
    return count_of(&puller->written) && is_suspect(first) ? first : NULL;
}

static bool has_crashed_a_stage(struct mr_endpoint *endpoint)
{
    const struct puller *puller = endpoint->self;
    return lone_suspect(puller) && endpoint->path->source_count == 1 &&
           mr_settlement_was_cut_at(endpoint, puller->written.first) &&
           mr_run_failure(endpoint->run) == MR_EDEVICE;
}

static void report_giving_up(struct mr_endpoint *endpoint, const struct delivery *delivery,
                             const char *reason)
{
    const struct puller *puller = endpoint->self;
    mr_endpoint_lose(endpoint, 0, "gave up on message %" PRIu64 " of the stream %s, %s",
                     delivery->sequence, puller->consumer.stream, reason);
}

static void answer_settled(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    struct deliveries *written = &puller->written;
    for (uint64_t end = mr_settlement_end(endpoint); written->first < end;) {
        enum mr_disposition disposition = mr_settlement_judge(endpoint, written->first);
        if (has_crashed_a_stage(endpoint)) {
            report_giving_up(endpoint, lone_suspect(puller), "which crashed a stage by itself");
            disposition = MR_REJECTED;
        }
        if (!lone_suspect(puller) && puller->window < puller->ahead)
            puller->window++;
        answer_first(puller, written, disposition);
    }
}

/* If this worker is killed, its suspect comes back ahead of the others that it held. So they do not
 * meet the same end at each delivery. */
static void redeliver_early(struct puller *puller, const struct delivery *suspect)
{
    char word[64];
    snprintf(word, sizeof word, "-NAK {\"delay\":%" PRIu64 "}", puller->consumer.ack_wait_ns / 2);
    answer(puller, suspect->message, word);
}

/* Tells the server that it is still working on all that it holds. */
static void renew_if_due(struct puller *puller)
{
    uint64_t now = mr_clock_ns();
    if (!count_held(puller))
        puller->renewed_ns = now;
    if (now - puller->renewed_ns < puller->consumer.ack_wait_ns / 4 || !puller->broker.is_connected)
        return;
    puller->renewed_ns = now;
    const struct deliveries *both[] = {&puller->written, &puller->waiting};
    for (unsigned i = 0; i < 2; i++)
        for (uint64_t position = both[i]->first; position < both[i]->end; position++)
            answer(puller, at(puller, both[i], position)->message, "+WPI");
    if (lone_suspect(puller))
        redeliver_early(puller, lone_suspect(puller));
}

/* ---- Pulling ---- */

static void end_pull(struct puller *puller)
{
    puller->has_run_dry = puller->wanted > 0;
    puller->wanted = 0;
}

static void pull(struct puller *puller)
{
    uint64_t most = mr_min(puller->window, AHEAD_BYTES / (puller->largest_bytes + 1) + 1);
    uint64_t room = most - mr_min(most, count_held(puller)), now = mr_clock_ns();
    if (puller->wanted || room <= most / 4 || now < puller->next_pull_ns ||
        !puller->broker.is_connected)
        return;
    const struct mr_consumer *consumer = &puller->consumer;
    char subject[64 + 2 * MR_NATS_NAME_BYTES], reply[MR_NATS_REPLY_BYTES], request[96];
    puller->wanted = mr_min(room, consumer->max_batch);
    puller->pull_deadline_ns = now + PULL_NS + (PULL_NS << puller->silences);
    puller->has_run_dry = false;
    snprintf(subject, sizeof subject, "$JS.API.CONSUMER.MSG.NEXT.%s.%s", consumer->stream,
             consumer->name);
    snprintf(request, sizeof request, "{\"batch\":%" PRIu64 ",\"expires\":%" PRIu64 "}",
             puller->wanted, mr_min(PULL_NS, consumer->max_expiry_ns / 2));
    mr_broker_name_reply(&puller->broker, ++puller->pulls, reply);
    natsConnection_PublishRequestString(puller->broker.connection, subject, reply, request);
}

static void note_answer(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    puller->silences = 0;
    if (puller->broker.is_connected)
        mr_endpoint_clear_problem(endpoint);
}

/* 404 and 408 say that there was no more. What else is not final passes, as an election does. */
static int take_status(struct mr_endpoint *endpoint, natsMsg *status)
{
    struct puller *puller = endpoint->self;
    const char *code = mr_nats_header(status, "Status");
    const char *text = mr_nats_header(status, "Description");
    uint64_t number = mr_broker_reply_number(&puller->broker, status);
    if (number == puller->pulls)
        end_pull(puller);
    if (number >= puller->confirming_pull)
        puller->confirming_pull = 0;
    if (!strcmp(code, "404") || !strcmp(code, "408")) {
        note_answer(endpoint);
        return 0;
    }
    if (strstr(text, "Deleted"))
        return mr_fail(MR_EIO, "the consumer %s was deleted", puller->consumer.name);
    if (!strcmp(code, "400") || strstr(text, "Exceeded MaxRequest") || strstr(text, "push based"))
        return mr_fail(MR_EIO, "the consumer %s refuses to be pulled: %s", puller->consumer.name,
                       text);
    mr_endpoint_set_problem(endpoint, "the consumer %s answers: %s %s", puller->consumer.name, code,
                            text);
    puller->next_pull_ns = mr_clock_ns() + PULL_NS;
    return 0;
}

/* Returns whether it was one. */
static bool take_delivery(struct mr_endpoint *endpoint, natsMsg *message)
{
    struct puller *puller = endpoint->self;
    jsMsgMetaData *facts = NULL;
    if (natsMsg_GetMetaData(&facts, message) != NATS_OK)
        return false;
    struct delivery *delivery = at(puller, &puller->waiting, puller->waiting.end++);
    *delivery = (struct delivery){message, facts->Sequence.Stream, facts->NumDelivered,
                                  (uint64_t)facts->Timestamp};
    jsMsgMetaData_Destroy(facts);
    puller->wanted -= puller->wanted > 0;
    puller->largest_bytes = mr_max(puller->largest_bytes - puller->largest_bytes / 1024,
                                   (size_t)natsMsg_GetDataLength(message));
    if (is_suspect(delivery))
        puller->window = 1;
    note_answer(endpoint);
    return true;
}

static int receive(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    natsMsg *message;
    while (count_held(puller) < puller->ahead && (message = mr_broker_receive(&puller->broker))) {
        const char *reply = natsMsg_GetReply(message);
        if (reply && *reply && take_delivery(endpoint, message))
            continue;
        int rc = reply && *reply ? 0 : take_status(endpoint, message);
        natsMsg_Destroy(message);
        if (rc < 0)
            return rc;
    }
    return 0;
}

/* A server forgets a pull when it restarts, and now and then lets one expire without a word. */
static int watch_pull(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    if (!puller->wanted || mr_clock_ns() < puller->pull_deadline_ns)
        return 0;
    end_pull(puller);
    if (!puller->broker.is_connected || ++puller->silences < MAX_SILENCES)
        return 0;
    puller->silences = MAX_SILENCES;
    mr_endpoint_set_problem(endpoint, "the consumer %s does not answer", puller->consumer.name);
    int rc = mr_consumer_is_finished(&puller->broker, &puller->consumer); /* or is gone */
    return rc < 0 ? rc : 0;
}

/* ---- Writing ---- */

/* Returns false if the sizes are not those of the payload's parts. */
static bool split(struct mr_part *parts, const char *sizes, struct mr_message *message)
{
    size_t used = 0;
    for (char *end; message->part_count < MR_NATS_MAX_PARTS; sizes = end + 1) {
        uint64_t size = strtoull(sizes, &end, 10);
        if (*sizes < '0' || *sizes > '9' || size > message->size - used)
            return false;
        parts[message->part_count++] = (struct mr_part){(const char *)message->data + used, size};
        used += size;
        if (*end != ',') {
            message->parts = parts;
            return !*end && used == message->size;
        }
    }
    return false;
}

static bool unpack(struct puller *puller, const struct delivery *delivery, struct mr_message *out)
{
    size_t size = (size_t)natsMsg_GetDataLength(delivery->message);
    *out = (struct mr_message){.data = size ? natsMsg_GetData(delivery->message) : "",
                               .size = size,
                               .time_ns = delivery->time_ns};
    const char *sizes = mr_nats_header(delivery->message, MR_NATS_PARTS_HEADER);
    return !*sizes || split(puller->parts, sizes, out);
}

/* Adds to a batch that has one message, as long as they are ordinary. Returns its size. */
static size_t fill_batch(struct puller *puller, struct mr_message batch[BATCH])
{
    size_t count = 1;
    for (; count < mr_min(count_of(&puller->waiting), BATCH) && !batch[count - 1].parts; count++) {
        const struct delivery *next = at(puller, &puller->waiting, puller->waiting.first + count);
        if (is_suspect(next) || !unpack(puller, next, &batch[count]))
            break;
    }
    return count;
}

static int refuse_first(struct mr_endpoint *endpoint, const char *reason)
{
    struct puller *puller = endpoint->self;
    mr_source_note_refusal(endpoint, "message %" PRIu64 " of the stream %s: %s",
                           at(puller, &puller->waiting, puller->waiting.first)->sequence,
                           puller->consumer.stream, reason);
    answer_first(puller, &puller->waiting, MR_REJECTED);
    return 0;
}

static int write_batch(struct mr_endpoint *endpoint, const struct mr_message *batch, size_t count)
{
    struct puller *puller = endpoint->self;
    struct deliveries *waiting = &puller->waiting, *written = &puller->written;
    for (size_t i = 0; i < count; i++)
        mr_settlement_begin(endpoint, written->end + i,
                            at(puller, waiting, waiting->first + i)->sequence);
    int rc = mr_writer_write(endpoint->writer, batch, count, 1);
    if (rc == MR_ETOOBIG) /* which the writer has counted */
        return refuse_first(endpoint, mr_last_error());
    for (int i = 0; i < rc; i++)
        *at(puller, written, written->end++) = *at(puller, waiting, waiting->first++);
    return rc >= 0 || rc == MR_EAGAIN ? 0 : rc;
}

static int write_waiting(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    const struct delivery *first = at(puller, &puller->waiting, puller->waiting.first);
    if (!count_of(&puller->waiting) || lone_suspect(puller) ||
        (is_suspect(first) && count_of(&puller->written)))
        return 0;
    if (first->count > puller->consumer.max_deliver) {
        report_giving_up(endpoint, first, "which no worker has finished in max_deliver tries");
        answer_first(puller, &puller->waiting, MR_REJECTED);
        return 0;
    }
    struct mr_message batch[BATCH];
    if (!unpack(puller, first, batch)) {
        mr_source_count_refused(endpoint, 1);
        return refuse_first(endpoint, "its header " MR_NATS_PARTS_HEADER " does not fit it");
    }
    if (!is_suspect(first))
        return write_batch(endpoint, batch, fill_batch(puller, batch));
    redeliver_early(puller, first);
    natsConnection_FlushTimeout(puller->broker.connection, CONFIRM_MS); /* and the answers so far */
    return write_batch(endpoint, batch, 1);
}

/* ---- The thread ---- */

/* It changes whenever a message moves on. */
static uint64_t progress(const struct puller *puller)
{
    return puller->waiting.end + puller->waiting.first + puller->written.first;
}

static int service_consumer(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    answer_settled(endpoint);
    int rc = mr_broker_look(endpoint);
    if (rc > 0) {
        end_pull(puller);
        puller->renewed_ns = puller->silences = 0;
    }
    if (rc >= 0)
        rc = receive(endpoint);
    renew_if_due(puller);
    if (rc < 0)
        return rc;
    return watch_pull(endpoint);
}

static int check_for_end(struct puller *puller)
{
    if (!puller->ends_when_empty || !puller->has_run_dry || count_held(puller) || puller->silences)
        return 0;
    puller->has_run_dry = false;
    int rc = mr_consumer_is_finished(&puller->broker, &puller->consumer);
    return rc > 0 ? MR_ECLOSED : rc;
}

/* What it has not written stays in the stream, so a drain reads no more. */
static int puller_read(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    uint64_t before = progress(puller);
    int rc = endpoint->run->asked_phase >= MR_DRAINING ? MR_ECLOSED : service_consumer(endpoint);
    if (rc == 0)
        rc = write_waiting(endpoint);
    if (rc == 0)
        rc = check_for_end(puller);
    if (rc < 0)
        return rc;
    pull(puller);
    if (progress(puller) == before)
        return 0;
    puller->moved_ns = mr_clock_ns();
    return 1;
}

/* It cannot wait for the server and the sinks at once, so it looks in on those, ever less often. */
static void puller_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    struct puller *puller = endpoint->self;
    (void)stop_fd;
    uint64_t now = mr_clock_ns();
    uint64_t gap_ns = mr_min((now - puller->moved_ns) / 8, puller->consumer.ack_wait_ns / 16);
    mr_broker_wait(&puller->broker, count_held(puller) ? now + gap_ns : deadline_ns);
}

static void puller_interrupt(struct mr_endpoint *endpoint, bool was_quiet)
{
    (void)endpoint, (void)was_quiet;
}

static void nak_all(struct puller *puller, struct deliveries *deliveries)
{
    while (count_of(deliveries))
        answer_first(puller, deliveries, MR_UNFINISHED);
}

/* Nothing is handed back while a pull is open, or it would come straight here again. */
static int puller_settle(struct mr_endpoint *endpoint)
{
    struct puller *puller = endpoint->self;
    int failure = 0;
    puller->moved_ns = mr_clock_ns();
    uint64_t patience_ns = mr_max(endpoint->run->settings.stop_timeout_ns / 4, 3 * PULL_NS);
    puller->pull_deadline_ns = mr_clock_ns() + patience_ns;
    for (;;) {
        bool is_last_look = mr_settlement_is_final(endpoint);
        int rc = service_consumer(endpoint);
        if (rc < 0 && !failure)
            mr_endpoint_fail(endpoint, failure = rc);
        if (rc < 0 || !puller->broker.is_connected)
            end_pull(puller);
        if (!puller->wanted)
            nak_all(puller, &puller->waiting);
        if (!puller->wanted && (is_last_look || !count_of(&puller->written)))
            break;
        puller_wait(endpoint, -1, puller->pull_deadline_ns);
    }
    nak_all(puller, &puller->written);
    mr_endpoint_clear_problem(endpoint); /* what it could not read is still in the stream */
    if (failure || !puller->confirming_pull ||
        natsConnection_FlushTimeout(puller->broker.connection, (int64_t)(patience_ns / MR_MS)) ==
            NATS_OK)
        return 0;
    return mr_fail(MR_EDEADLINE, "the server has not confirmed the last acknowledgements, so it "
                                 "may deliver those messages again");
}

#endif

const struct mr_kind mr_jetstream_source = {
    .name = "jetstream",
    .argument = MR_NATS_ARGUMENT,
    .options =
        (const char *const[]){"stream", "consumer", "subject", "ahead", "ack_wait", "max_deliver",
                              "until_empty", "allow_state", MR_NATS_OPTIONS, NULL},
#ifdef MR_HAS_NATS
    .open = puller_open,
    .close = puller_close,
    .wait = puller_wait,
    .source =
        &(const struct mr_source_ops){puller_read, puller_interrupt, puller_start, puller_settle},
#else
    .open = mr_nats_refuse,
    .source = &(const struct mr_source_ops){NULL},
#endif
};
