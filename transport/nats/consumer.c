#include "consumer.h"

#ifdef MR_HAS_NATS

#define DEFAULT_ACK_WAIT_NS (30 * MR_SECOND)
#define LEAST_ACK_WAIT_NS (100 * MR_MS)
#define MOST_ACK_WAIT_NS (24 * 3600 * MR_SECOND)
#define DEFAULT_MAX_DELIVER 10
/* Each worker bounds what it takes. The server's default of 1,000 would be for them all. */
#define MAX_ACK_PENDING (1 << 20)
#define QUERY_MS 1000

int mr_consumer_read_options(struct mr_consumer *consumer, const struct mr_spec *spec)
{
    const char *ack_wait = mr_spec_value(spec, "ack_wait");
    int64_t max_deliver = DEFAULT_MAX_DELIVER;
    int rc = mr_broker_read_name(spec, "stream", consumer->stream);
    if (rc == 0)
        rc = mr_broker_read_name(spec, "consumer", consumer->name);
    if (rc == 0 && mr_spec_value(spec, "subject"))
        rc = mr_broker_read_subject(spec, true, consumer->subject);
    if (rc == 0)
        rc = mr_spec_integer(spec, "max_deliver", MR_SUSPECT_DELIVERY, INT32_MAX, &max_deliver);
    consumer->max_deliver = (uint64_t)max_deliver;
    if (rc < 0 || !ack_wait)
        return rc;
    rc = mr_parse_duration("ack_wait", ack_wait, &consumer->ack_wait_ns);
    if (rc == 0 &&
        (consumer->ack_wait_ns < LEAST_ACK_WAIT_NS || consumer->ack_wait_ns > MOST_ACK_WAIT_NS))
        return mr_fail(MR_EINVAL, "ack_wait=%s is not from 100 ms to a day", ack_wait);
    return rc;
}

/* What would make the consumer lose messages or share none, or NULL. */
static const char *find_flaw(const jsConsumerConfig *config)
{
    if (config->DeliverSubject && *config->DeliverSubject)
        return "pushes its messages, and workers must pull theirs";
    if (config->AckPolicy != js_AckExplicit)
        return "does not take explicit acknowledgements, so a worker's death would lose messages";
    if (config->HeadersOnly)
        return "delivers headers only";
    if (config->MaxDeliver > 0 && config->MaxDeliver <= MR_SUSPECT_DELIVERY)
        return "has a max_deliver under 4, so a worker's death would lose messages";
    return NULL;
}

static uint64_t limit_of(int64_t setting)
{
    return setting > 0 ? (uint64_t)setting : UINT64_MAX;
}

static int adopt(struct mr_endpoint *endpoint, struct mr_consumer *consumer,
                 const jsConsumerConfig *config)
{
    const char *flaw = find_flaw(config);
    const char *subject = config->FilterSubject ? config->FilterSubject : "";
    if (flaw)
        return mr_fail(MR_EINVAL, "the consumer %s %s; change it, or name a new one",
                       consumer->name, flaw);
    if (*consumer->subject && strcmp(consumer->subject, subject) != 0)
        return mr_fail(MR_EINVAL, "the consumer %s takes %s, and not subject=%s; name a new one",
                       consumer->name, *subject ? subject : "other subjects", consumer->subject);
    if (consumer->ack_wait_ns && consumer->ack_wait_ns != (uint64_t)config->AckWait)
        mr_endpoint_note(endpoint, "the consumer %s exists, and keeps its ack_wait of %g s",
                         consumer->name, (double)config->AckWait / MR_SECOND);
    consumer->exists = true;
    snprintf(consumer->subject, sizeof consumer->subject, "%s", subject);
    consumer->ack_wait_ns = (uint64_t)config->AckWait;
    /* The server would give up on a message without telling any worker, so a worker does first. */
    consumer->max_deliver = mr_min(consumer->max_deliver, limit_of(config->MaxDeliver) - 1);
    consumer->max_batch = limit_of(config->MaxRequestBatch);
    consumer->max_expiry_ns = limit_of(config->MaxRequestExpires);
    return 0;
}

int mr_consumer_find(struct mr_endpoint *endpoint, struct mr_consumer *consumer)
{
    struct mr_broker *broker = endpoint->self;
    jsConsumerInfo *info = NULL;
    jsErrCode code = 0;
    natsStatus status =
        js_GetConsumerInfo(&info, broker->jetstream, consumer->stream, consumer->name, NULL, &code);
    if (code == JSConsumerNotFoundErr)
        return 0;
    if (code == JSStreamNotFoundErr)
        return mr_fail(MR_EINVAL, "there is no stream %s; make it first, as with 'nats stream add'",
                       consumer->stream);
    if (status != NATS_OK)
        return mr_broker_fail(broker, status, "cannot look up the consumer %s", consumer->name);
    int rc = adopt(endpoint, consumer, info->Config);
    jsConsumerInfo_Destroy(info);
    return rc;
}

int mr_consumer_make(struct mr_endpoint *endpoint, struct mr_consumer *consumer)
{
    /* To make one that exists by now would change its settings. */
    int rc = consumer->exists ? 0 : mr_consumer_find(endpoint, consumer);
    if (rc < 0 || consumer->exists)
        return rc;
    struct mr_broker *broker = endpoint->self;
    jsConsumerConfig config;
    jsConsumerConfig_Init(&config);
    config.Durable = consumer->name;
    config.FilterSubject = *consumer->subject ? consumer->subject : NULL;
    config.DeliverPolicy = js_DeliverAll;
    config.ReplayPolicy = js_ReplayInstant;
    config.AckPolicy = js_AckExplicit;
    config.AckWait = (int64_t)(consumer->ack_wait_ns ? consumer->ack_wait_ns : DEFAULT_ACK_WAIT_NS);
    config.MaxAckPending = MAX_ACK_PENDING;
    jsConsumerInfo *info = NULL;
    jsErrCode code = 0;
    natsStatus status =
        js_AddConsumer(&info, broker->jetstream, consumer->stream, &config, NULL, &code);
    if (code == JSConsumerMaxPendingAckExcessErr) {
        config.MaxAckPending = 0;
        status = js_AddConsumer(&info, broker->jetstream, consumer->stream, &config, NULL, &code);
    }
    if (status != NATS_OK)
        return mr_broker_fail(broker, status, "cannot make the consumer %s", consumer->name);
    rc = adopt(endpoint, consumer, info->Config);
    jsConsumerInfo_Destroy(info);
    return rc;
}

int mr_consumer_is_finished(struct mr_broker *broker, const struct mr_consumer *consumer)
{
    jsOptions options;
    jsOptions_Init(&options);
    options.Wait = QUERY_MS;
    jsConsumerInfo *info = NULL;
    jsErrCode code = 0;
    natsStatus status = js_GetConsumerInfo(&info, broker->jetstream, consumer->stream,
                                           consumer->name, &options, &code);
    if (code == JSConsumerNotFoundErr || code == JSStreamNotFoundErr)
        return mr_fail(MR_EIO, "the consumer %s or its stream is gone", consumer->name);
    bool is_finished = status == NATS_OK && !info->NumPending && !info->NumAckPending;
    jsConsumerInfo_Destroy(info);
    return is_finished;
}

#endif
