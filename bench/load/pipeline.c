/* Carries messages through Millrace: the writer commits all that is due, as one burst. */
#include "carrier.h"

#include <stdlib.h>

#define BURST 256 /* the most that is written in one call */
#define PREPARED (BURST + IMIX_PERIOD)

struct piped {
    struct carrier carrier;
    struct rig rig;
    uint64_t mask; /* what the chain does to every word */
    uint32_t bytes;
    char *bodies;
    /* The nth has the size of message n, so a burst can start at any point of the mix. */
    _Alignas(APART) struct mr_message messages[PREPARED];
};

/* Each message has a tag of its own, and no tag is near the one before. */
static uint64_t tag_of(uint64_t number)
{
    return (number + 1) * 0x9e3779b97f4a7c15;
}

static void piped_begin(struct carrier *carrier, uint32_t bytes)
{
    struct piped *self = (struct piped *)carrier;
    char *body = self->bodies;
    self->bytes = bytes;
    for (size_t i = 0; i < PREPARED; i++) {
        size_t size = size_of_message(bytes, i);
        message_fill(body, size, 0);
        self->messages[i] = (struct mr_message){.data = body, .size = size};
        body += size;
    }
    mr_pipeline_resume(self->rig.pipeline);
}

static size_t piped_send(struct carrier *carrier, uint64_t first, size_t due)
{
    struct piped *self = (struct piped *)carrier;
    struct mr_message *burst = self->messages + (self->bytes == IMIX ? first % IMIX_PERIOD : 0);
    size_t count = due < BURST ? due : BURST;
    for (size_t i = 0; i < count; i++) {
        message_stamp((void *)burst[i].data, burst[i].size, first + i);
        burst[i].tag = tag_of(first + i);
    }
    int rc = mr_writer_write(self->rig.writer, burst, count, 0);
    return rc == MR_EAGAIN ? 0 : (size_t)must(rc);
}

static size_t piped_send_in_place(struct carrier *carrier, uint64_t first, size_t due)
{
    const struct piped *self = (struct piped *)carrier;
    uint64_t end = first + (due < BURST ? due : BURST);
    for (uint64_t number = first; number < end; number++) {
        size_t size = size_of_message(self->bytes, number);
        void *data;
        int rc = mr_writer_reserve(self->rig.writer, size, tag_of(number), &data, 0);
        if (rc == MR_EAGAIN)
            break;
        must(rc);
        make_message(data, size, number);
    }
    return (size_t)must(mr_writer_commit(self->rig.writer));
}

static size_t piped_receive(struct carrier *carrier, uint64_t first)
{
    const struct piped *self = (struct piped *)carrier;
    struct mr_message answers[MOST_RECEIVED];
    int rc = mr_reader_borrow(self->rig.reader, answers, MOST_RECEIVED, 0);
    if (rc == MR_EAGAIN)
        return 0;
    size_t count = (size_t)must(rc);
    for (size_t i = 0; i < count; i++) {
        if (answers[i].tag != tag_of(first + i))
            message_reject(first + i, "tag");
        if (answers[i].size != size_of_message(self->bytes, first + i))
            message_reject(first + i, "size");
        message_check(answers[i].data, answers[i].size, first + i, self->mask);
    }
    mr_reader_release(self->rig.reader);
    return count;
}

static void piped_close(struct carrier *carrier)
{
    struct piped *self = (struct piped *)carrier;
    rig_end(self->rig);
    free(self->bodies);
    free(self);
}

struct carrier *pipeline_carrier(unsigned stages)
{
    const char *stage = bench_settings.is_bytewise ? custom_flip() : "flip";
    struct piped *self = allocate_apart(sizeof *self);
    self->carrier = (struct carrier){piped_begin, piped_send, piped_receive, piped_close, 0};
    self->mask = stages % 2 ? FLIPPED : 0;
    self->bodies = allocate_apart((size_t)PREPARED * MOST_TRAFFIC_BYTES);
    self->rig = rig_start_chain(stage, stages);
    return &self->carrier;
}

void pipeline_carrier_make_in_place(struct carrier *carrier, bool is_in_place)
{
    carrier->send = is_in_place ? piped_send_in_place : piped_send;
}

void pipeline_carrier_pause(struct carrier *carrier)
{
    must(mr_pipeline_pause(((struct piped *)carrier)->rig.pipeline));
}
