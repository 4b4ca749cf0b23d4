/* A client's end of its lane, which has one entry. Its bytes never leave the device. The heads, the
 * result and the post are in mapped memory, so that the host can count and drain with no CUDA call.
 */
#ifndef MILLRACE_DETAIL_MAILBOX_H
#define MILLRACE_DETAIL_MAILBOX_H

#include "slot.h"

struct mr_mailbox_post {
    /* The host's: */
    uint64_t is_closed MR_ALIGNED(128), is_over;

    /* The client's: */
    uint64_t intended MR_ALIGNED(128); /* requests that it has sent, or is about to */
    uint64_t refused;
    uint64_t verdicts[MR_CANCELLED + 1]; /* that it has collected */
};

struct mr_mailbox {
    uint32_t layout_version; /* stays first in every layout */
    uint32_t max_bytes, ring_bytes;
    struct mr_mailbox_post *post;
    uint64_t *head_in;
    const uint64_t *head_out;
    const struct mr_result *result;
    uint8_t *ring, *mirror;
    struct mr_descriptor descriptor;
    uint64_t asked, answered, refused;
    uint64_t verdicts[MR_CANCELLED + 1];
};

/* Returns false if the lane is closed. */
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

/* The ring holds two of the largest request, so one that would wrap can skip to its start. */
MR_FN void mr_mailbox_send(struct mr_mailbox *mailbox, const void *data, uint32_t size,
                           uint64_t tag)
{
    uint32_t mask = mailbox->ring_bytes - 1, bytes = (uint32_t)mr_padded(size);
    uint32_t at = mailbox->descriptor.at + (uint32_t)mr_padded(mailbox->descriptor.size);
    if ((at & mask) + bytes > mailbox->ring_bytes)
        at = (at | mask) + 1;
    mr_mailbox_copy(mailbox->ring + (at & mask), (const uint8_t *)data, size);
    struct mr_descriptor descriptor = {tag, 0, at, size, 0, 1, 0, false};
    mailbox->descriptor = descriptor;
    /* [submit] Publishes the request to the producer. */
    mr_store_release_sys(mailbox->head_in, mr_head_make(0, 0, ++mailbox->asked, at + bytes));
}

MR_FN bool mr_mailbox_has_answer(const struct mr_mailbox *mailbox)
{
    /* [deliver] The result below the head is complete. */
    return mr_head_messages_past(mr_load_acquire_sys(mailbox->head_out), mailbox->answered) != 0;
}

MR_FN struct mr_result mr_mailbox_collect(struct mr_mailbox *mailbox)
{
    struct mr_vector words = mr_load_fresh((const struct mr_vector *)mailbox->result);
    struct mr_result result;
    memcpy(&result, &words, sizeof result);
    mailbox->answered++;
    mr_store_relaxed_sys(&mailbox->post->verdicts[result.status],
                         ++mailbox->verdicts[result.status]);
    return result;
}

#endif
