/* A client's end of its queue, which has one slot and one entry. Its bytes never leave the device.
 * All else is in mapped memory, so that the host can count and drain with no CUDA call. */
#ifndef MILLRACE_DETAIL_MAILBOX_H
#define MILLRACE_DETAIL_MAILBOX_H

#include "queue.h"

struct mr_mailbox_post {
    /* The host's: */
    uint64_t is_closed MR_ALIGNED(128), is_over;

    /* The client's: */
    uint64_t intended MR_ALIGNED(128); /* requests that it has sent, or is about to */
    uint64_t refused;
    uint64_t verdicts[MR_CANCELLED + 1]; /* that it has collected */
    struct mr_vector slot MR_ALIGNED(128);
    struct mr_descriptor descriptor MR_ALIGNED(128);

    /* The last stage's: */
    struct mr_vector completion MR_ALIGNED(128);
};

struct mr_mailbox {
    uint32_t layout_version; /* stays first in every layout */
    uint32_t max_bytes;
    struct mr_mailbox_post *post;
    uint8_t *input, *output;
    uint64_t asked, answered, refused;
    uint64_t verdicts[MR_CANCELLED + 1];
};

/* Returns false if the queue is closed. */
MR_FN bool mr_mailbox_announce(struct mr_mailbox *mailbox)
{
    /* [intend] Each side stores and then loads, so a drain refuses this request or waits for it. */
    mr_store_fence_sys(&mailbox->post->intended, mailbox->asked + 1);
    if (!mr_load_ordered_sys(&mailbox->post->is_closed))
        return true;
    mr_store_relaxed_sys(&mailbox->post->intended, mailbox->asked);
    return false;
}

/* On a GPU, memcpy() moves a byte at a time. */
MR_FN void mr_mailbox_copy(uint8_t *to, const uint8_t *from, uint32_t size)
{
    uint32_t at = 0;
    for (; (uintptr_t)from % 16 == 0 && at + 16 <= size; at += 16)
        *(struct mr_vector *)(to + at) = *(const struct mr_vector *)(from + at);
    if (at < size)
        memcpy(to + at, from + at, size - at);
}

MR_FN void mr_mailbox_send(struct mr_mailbox *mailbox, const void *data, uint32_t size,
                           uint64_t tag)
{
    struct mr_descriptor descriptor = {tag, 0, 0, size, 0, {0}};
    descriptor.parts = 1;
    mr_mailbox_copy(mailbox->input, (const uint8_t *)data, size);
    mailbox->post->descriptor = descriptor;
    /* [submit] Publishes the request to the producer. */
    mr_store_release_sys(&mailbox->post->slot.low, mr_doorbell_make(++mailbox->asked, 0));
}

/* Takes the answer, if it has come. */
MR_FN bool mr_mailbox_collect(struct mr_mailbox *mailbox, struct mr_result *result)
{
    struct mr_vector words = mr_poll_vector_sys(&mailbox->post->completion);
    if (!mr_completion_has_arrived(words, mailbox->answered, 0))
        return false;
    /* [complete] The answer's bytes are in device memory. */
    mr_fence();
    *result = mr_completion_result(mr_completion_of(words));
    mailbox->answered++;
    mr_store_relaxed_sys(&mailbox->post->verdicts[result->status],
                         ++mailbox->verdicts[result->status]);
    return true;
}

#endif
