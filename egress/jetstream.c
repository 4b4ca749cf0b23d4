/* The sink jetstream:. A message has left once the server has said that it is stored. Until then it
 * is kept and sent again, under an id by which the server knows a double. */
#include <transport/nats/broker.h>

#ifdef MR_HAS_NATS

#include "part.h"

#include <runtime/endpoint/settlement.h>

#include <jansson.h>
#include <stdlib.h>

#define WINDOW 2048 /* messages that may await the server's word */
#define WINDOW_BYTES (8U << 20)
#define RETRY_NS (250 * MR_MS) /* after a refusal */
#define SILENCE_NS MR_SECOND   /* before it sends again; each time in a row doubles that */
#define MAX_SILENCES 3
#define ID_HEADER "Nats-Msg-Id"
#define ID_BYTES 1024
#define SIZES_BYTES (MR_NATS_MAX_PARTS * sizeof "4294967295")

/* The input that a source's latest output came of. */
struct input {
    uint64_t sequence;
    uint32_t outputs; /* so far */
};

struct publisher {
    struct mr_broker broker;
    char subject[MR_NATS_NAME_BYTES], stream[MR_NATS_NAME_BYTES];
    uint64_t max_bytes, duplicate_window_ns; /* the stream's */
    unsigned twins;                          /* earlier sinks with the same subject */
    bool has_part;
    int32_t part;
    struct input inputs[MR_MAX_QUEUES];

    natsMsg *unconfirmed[WINDOW]; /* by their numbers, from 1; NULL once confirmed */
    uint64_t first, end, bytes;
    uint64_t resend_ns;
    unsigned silences;
    char refusal[256]; /* the server's latest, until it stores something */

    char sizes[SIZES_BYTES];
};

/* ---- Opening ---- */

static int find_stream(struct publisher *publisher)
{
    jsOptions options;
    jsOptions_Init(&options);
    options.Stream.Info.SubjectsFilter = publisher->subject;
    jsStreamNamesList *names = NULL;
    natsStatus status = js_StreamNames(&names, publisher->broker.jetstream, &options, NULL);
    if (status == NATS_OK && names->Count)
        snprintf(publisher->stream, sizeof publisher->stream, "%s", names->List[0]);
    jsStreamNamesList_Destroy(names);
    if (status != NATS_OK && status != NATS_NOT_FOUND)
        return mr_broker_fail(&publisher->broker, status, "cannot look for the subject's stream");
    if (!*publisher->stream)
        return mr_fail(MR_EINVAL,
                       "no stream takes the subject %s; make one first, as with 'nats stream add'",
                       publisher->subject);
    return 0;
}

static int connect_and_find(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct publisher *publisher = endpoint->self;
    int rc = mr_broker_open(endpoint, spec);
    if (rc == 0)
        rc = find_stream(publisher);
    if (rc < 0)
        return rc;
    jsStreamInfo *info = NULL;
    natsStatus status =
        js_GetStreamInfo(&info, publisher->broker.jetstream, publisher->stream, NULL, NULL);
    if (status != NATS_OK)
        return mr_broker_fail(&publisher->broker, status, "cannot look up the stream %s",
                              publisher->stream);
    const jsStreamConfig *config = info->Config;
    publisher->duplicate_window_ns = (uint64_t)config->Duplicates;
    publisher->max_bytes = (uint64_t)natsConnection_GetMaxPayload(publisher->broker.connection);
    if (config->MaxMsgSize > 0)
        publisher->max_bytes = mr_min(publisher->max_bytes, (uint64_t)config->MaxMsgSize);
    if (config->NoAck || config->Sealed)
        rc = mr_fail(MR_EINVAL, "the stream %s %s", publisher->stream,
                     config->Sealed ? "is sealed"
                                    : "does not confirm messages; turn its no_ack off");
    jsStreamInfo_Destroy(info);
    return rc;
}

static int publisher_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    if (endpoint->full == MR_FULL_LATEST)
        return mr_fail(MR_EINVAL, "it cannot take back what it has sent; use full=drop or block");
    struct publisher *publisher = endpoint->self = calloc(1, sizeof *publisher);
    if (!publisher)
        return mr_fail(MR_ENOMEM, "no memory");
    endpoint->leaves_in_order = endpoint->needs_idle_flush = true;
    publisher->broker.stream = publisher->stream;
    publisher->broker.subject = publisher->subject;
    publisher->first = publisher->end = 1;
    publisher->has_part = mr_spec_value(spec, "part");
    int rc = mr_broker_read_subject(spec, false, publisher->subject);
    if (rc == 0)
        rc = mr_spec_part(spec, &publisher->part);
    if (rc < 0)
        return rc;
    for (const struct mr_endpoint *other = endpoint->all->first; other; other = other->next)
        publisher->twins += other->kind == endpoint->kind &&
                            !strcmp(((struct publisher *)other->self)->subject, publisher->subject);
    return mr_broker_call_on_thread(endpoint, spec, connect_and_find);
}

/* A dead worker's outputs are made again only after ack_wait, and must be known for doubles then.
 */
static int publisher_start(struct mr_endpoint *endpoint, bool is_final)
{
    const struct publisher *publisher = endpoint->self;
    for (const struct mr_endpoint *each = endpoint->all->first; each && !is_final;
         each = each->next)
        if (each->settlement &&
            publisher->duplicate_window_ns < 2 * each->settlement->redelivery_ns)
            return mr_fail(MR_EINVAL,
                           "the stream %s knows a double for %g s, and the consumer's ack_wait is "
                           "%g s; make its duplicate window at least twice that",
                           publisher->stream, (double)publisher->duplicate_window_ns / MR_SECOND,
                           (double)each->settlement->redelivery_ns / MR_SECOND);
    return 0;
}

static void publisher_close(struct mr_endpoint *endpoint)
{
    struct publisher *publisher = endpoint->self;
    for (uint64_t number = publisher->first; number < publisher->end; number++)
        natsMsg_Destroy(publisher->unconfirmed[number % WINDOW]);
    mr_broker_close(&publisher->broker);
    free(publisher);
}

/* ---- The server's word ---- */

static void put_off_resending(struct publisher *publisher)
{
    publisher->resend_ns = mr_clock_ns() + (SILENCE_NS << publisher->silences);
}

/* Any other failure is the connection's, after which all is sent again. libnats keeps what it is
 * given while it reconnects, and that would overtake the earlier messages that were lost. */
static int publish(struct publisher *publisher, natsMsg *message)
{
    if (!mr_broker_is_unbroken(&publisher->broker) ||
        natsConnection_PublishMsg(publisher->broker.connection, message) != NATS_MAX_PAYLOAD)
        return 0;
    return mr_fail(MR_EIO, "the server has lowered its max_payload; start again to heed that");
}

static int resend(struct publisher *publisher)
{
    int rc = 0;
    for (uint64_t number = publisher->first; rc == 0 && number < publisher->end; number++)
        if (publisher->unconfirmed[number % WINDOW])
            rc = publish(publisher, publisher->unconfirmed[number % WINDOW]);
    put_off_resending(publisher);
    return rc;
}

static void confirm(struct mr_endpoint *endpoint, natsMsg **kept)
{
    struct publisher *publisher = endpoint->self;
    publisher->bytes -= (uint64_t)natsMsg_GetDataLength(*kept);
    natsMsg_Destroy(*kept);
    *kept = NULL;
    if (publisher->unconfirmed[publisher->first % WINDOW])
        return;
    while (publisher->first < publisher->end && !publisher->unconfirmed[publisher->first % WINDOW])
        publisher->first++;
    publisher->silences = 0;
    *publisher->refusal = '\0';
    put_off_resending(publisher);
    if (publisher->broker.is_connected)
        mr_endpoint_clear_problem(endpoint);
}

/* A stream that is full, or a server that is, may have space later. */
static int take_refusal(struct mr_endpoint *endpoint, const char *text, size_t size)
{
    struct publisher *publisher = endpoint->self;
    json_t *reply = json_loadb(text, size, 0, NULL);
    const json_t *error = json_object_get(reply, "error");
    const char *cause = json_string_value(json_object_get(error, "description"));
    bool is_final = json_integer_value(json_object_get(error, "code")) == 400;
    if (cause) {
        snprintf(publisher->refusal, sizeof publisher->refusal, "the stream refuses: %s", cause);
        mr_endpoint_set_problem(endpoint, "%s", publisher->refusal);
        publisher->resend_ns = mr_min(publisher->resend_ns, mr_clock_ns() + RETRY_NS);
    }
    json_decref(reply);
    return cause && is_final ? mr_fail(MR_EIO, "%s", publisher->refusal) : 0;
}

/* A plain subscriber to the subject may reply too, and is not believed. */
static int take_reply(struct mr_endpoint *endpoint, natsMsg *reply)
{
    struct publisher *publisher = endpoint->self;
    uint64_t number = mr_broker_reply_number(&publisher->broker, reply);
    natsMsg **kept = &publisher->unconfirmed[number % WINDOW];
    const char *text = natsMsg_GetData(reply);
    size_t size = (size_t)natsMsg_GetDataLength(reply);
    if (number < publisher->first || number >= publisher->end || !*kept || !size)
        return 0;
    if (strstr(text, "\"error\":"))
        return take_refusal(endpoint, text, size);
    if (strstr(text, "\"stream\":") && strstr(text, "\"seq\":"))
        confirm(endpoint, kept);
    return 0;
}

static int64_t publisher_flush(struct mr_endpoint *endpoint)
{
    struct publisher *publisher = endpoint->self;
    int rc = 0;
    for (natsMsg *reply; rc == 0 && (reply = mr_broker_receive(&publisher->broker));) {
        rc = take_reply(endpoint, reply);
        natsMsg_Destroy(reply);
    }
    if (rc == 0)
        rc = mr_broker_look(endpoint);
    bool is_overdue = publisher->first < publisher->end && mr_clock_ns() >= publisher->resend_ns;
    if (rc > 0)
        publisher->silences = 0;
    else if (is_overdue && !*publisher->refusal && publisher->silences < MAX_SILENCES)
        publisher->silences++;
    if (rc > 0 || (rc == 0 && is_overdue))
        rc = resend(publisher);
    return rc < 0 ? rc : (int64_t)(publisher->end - publisher->first);
}

/* ---- Sending ---- */

/* The time tells a stream from an earlier one of its name. An output that no redelivery would make
 * again needs only an id that is new. */
static void make_id(struct mr_endpoint *endpoint, const struct mr_message *message, char *id)
{
    struct publisher *publisher = endpoint->self;
    const struct mr_settlement *settlement = mr_settlement_of(endpoint, message);
    if (!settlement || !settlement->is_repeatable) {
        snprintf(id, ID_BYTES, "%s%" PRIu64, strchr(publisher->broker.inbox, '.') + 1,
                 publisher->end);
        return;
    }
    struct input *input = &publisher->inputs[message->source];
    if (input->sequence != message->sequence)
        *input = (struct input){message->sequence, 0};
    snprintf(id, ID_BYTES, "%s.%" PRIu64 ".%" PRIu32 ".%" PRIu64 ".%u.%s", settlement->origin,
             settlement->messages[message->sequence & settlement->mask].number, input->outputs++,
             message->time_ns, publisher->twins, publisher->subject);
}

/* Lists the parts' sizes if there are several, and returns their sum. */
static size_t measure(struct publisher *publisher, const struct mr_part *parts, uint32_t count)
{
    size_t size = 0, used = 0;
    *publisher->sizes = '\0';
    for (uint32_t i = 0; i < count; i++) {
        size += parts[i].size;
        if (count > 1 && i < MR_NATS_MAX_PARTS)
            used += (size_t)snprintf(publisher->sizes + used, SIZES_BYTES - used, "%s%" PRIu32,
                                     i ? "," : "", (uint32_t)parts[i].size);
    }
    return size;
}

/* The server's limit counts the headers too. */
static size_t header_bytes(const struct publisher *publisher, const char *id)
{
    size_t bytes = strlen("NATS/1.0\r\n" ID_HEADER ": \r\n\r\n") + strlen(id);
    if (*publisher->sizes)
        bytes += strlen(MR_NATS_PARTS_HEADER ": \r\n") + strlen(publisher->sizes);
    return bytes;
}

static natsStatus pack(const struct publisher *publisher, const struct mr_part *parts,
                       uint32_t count, size_t size, natsMsg **out)
{
    char reply[MR_NATS_REPLY_BYTES];
    mr_broker_name_reply(&publisher->broker, publisher->end, reply);
    if (count == 1)
        return natsMsg_Create(out, publisher->subject, reply, parts->data, (int)size);
    char *payload = malloc(size + 1), *to = payload;
    if (!payload)
        return NATS_NO_MEMORY;
    for (uint32_t i = 0; i < count; i++)
        to = mempcpy(to, parts[i].data, parts[i].size);
    natsStatus status = natsMsg_Create(out, publisher->subject, reply, payload, (int)size);
    free(payload);
    if (status != NATS_OK)
        return status;
    return natsMsgHeader_Set(*out, MR_NATS_PARTS_HEADER, publisher->sizes);
}

static int keep_and_publish(struct mr_endpoint *endpoint, const struct mr_message *message,
                            const char *id, const struct mr_part *parts, uint32_t count)
{
    struct publisher *publisher = endpoint->self;
    size_t size = measure(publisher, parts, count), whole = size + header_bytes(publisher, id);
    if (count > MR_NATS_MAX_PARTS) {
        mr_sink_reject(endpoint, message, "the output %s has %u parts, which is over %d", id, count,
                       MR_NATS_MAX_PARTS);
        return 1;
    }
    if (whole > publisher->max_bytes) {
        mr_sink_reject(endpoint, message,
                       "the output %s has %zu bytes with its headers, which is over the %" PRIu64
                       " that the server's max_payload and the stream's max_msg_size allow",
                       id, whole, publisher->max_bytes);
        return 1;
    }
    natsMsg *packed = NULL;
    natsStatus status = pack(publisher, parts, count, size, &packed);
    if (status == NATS_OK)
        status = natsMsgHeader_Set(packed, ID_HEADER, id);
    int rc = status == NATS_OK
                 ? publish(publisher, packed)
                 : mr_broker_fail(&publisher->broker, status, "cannot make a message");
    if (rc < 0) {
        natsMsg_Destroy(packed);
        return rc;
    }
    if (publisher->first == publisher->end)
        put_off_resending(publisher);
    publisher->unconfirmed[publisher->end++ % WINDOW] = packed;
    publisher->bytes += size;
    return 1;
}

static bool is_full(const struct publisher *publisher)
{
    return publisher->end - publisher->first == WINDOW || publisher->bytes >= WINDOW_BYTES ||
           *publisher->refusal;
}

static int publisher_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct publisher *publisher = endpoint->self;
    int64_t held = is_full(publisher) ? publisher_flush(endpoint) : 0;
    if (held < 0)
        return (int)held;
    if (is_full(publisher) && endpoint->full == MR_FULL_BLOCK)
        return 0;
    char id[ID_BYTES];
    make_id(endpoint, message, id); /* even for one that is dropped, to count the input's outputs */
    if (is_full(publisher))
        return MR_SEND_DROPPED;
    if (!publisher->has_part)
        return keep_and_publish(endpoint, message, id, message->parts, message->part_count);
    struct mr_part part = mr_choose_part(publisher->part, endpoint, message);
    return part.data ? keep_and_publish(endpoint, message, id, &part, 1) : 1;
}

static void publisher_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns)
{
    (void)stop_fd;
    mr_broker_wait(endpoint->self, deadline_ns);
}

static const char *publisher_absence(struct mr_endpoint *endpoint)
{
    const struct publisher *publisher = endpoint->self;
    if (!publisher->broker.is_connected)
        return "the server is away";
    if (*publisher->refusal)
        return publisher->refusal;
    if (publisher->broker.lacks_responder)
        return "no stream takes the subject now; it was deleted, or has no leader";
    return publisher->silences == MAX_SILENCES ? "the stream does not answer" : NULL;
}

/* With nothing left to send, it does not matter that the server is away. */
static uint64_t publisher_finish(struct mr_endpoint *endpoint, uint64_t deadline_ns, int *rc)
{
    const struct publisher *publisher = endpoint->self;
    (void)deadline_ns;
    *rc = 0;
    uint64_t unsent = 0;
    for (uint64_t number = publisher->first; number < publisher->end; number++)
        unsent += publisher->unconfirmed[number % WINDOW] != NULL;
    if (!unsent || endpoint->full == MR_FULL_DROP)
        mr_endpoint_clear_problem(endpoint);
    return unsent;
}

#endif

const struct mr_kind mr_jetstream_sink = {
    .name = "jetstream",
    .argument = MR_NATS_ARGUMENT,
    .options = (const char *const[]){"subject", "part", MR_NATS_OPTIONS, NULL},
#ifdef MR_HAS_NATS
    .open = publisher_open,
    .close = publisher_close,
    .wait = publisher_wait,
    .absence = publisher_absence,
    .sink = &(const struct mr_sink_ops){publisher_start, publisher_send, publisher_flush,
                                        publisher_finish},
#else
    .open = mr_nats_refuse,
    .sink = &(const struct mr_sink_ops){NULL},
#endif
};
