/* The application's own kernel as a client: a running thread asks a pipeline, and gets the answer
 * back with no host thread in between.
 *
 * This header is for nvcc and NVRTC. In C with POSIX, it gives the same calls to host threads,
 * which stand in for a kernel on the cpu back end. The host's side is mr_client_open() in
 * millrace.h.
 *
 * A mailbox holds one request, and belongs to one thread at a time. Errors have no message. */
#ifndef MILLRACE_CLIENT_H
#define MILLRACE_CLIENT_H

#include "detail/mailbox.h"
#include "millrace.h"

/* Its bytes are in device memory, and stay until the mailbox's next request. */
struct mr_answer {
    const uint8_t *data; /* of the last part, if there is one */
    uint64_t size;
    uint32_t part_count; /* of all the request's outputs together */
    uint32_t word;       /* a value left by the stages */
    uint32_t status;     /* an mr_status: the request's verdict */
    struct mr_result private_result;
    uint8_t *private_input, *private_output;
};

/* Past the last part, this is empty. */
MR_FN struct mr_bytes mr_answer_part(const struct mr_answer *answer, uint32_t index)
{
    struct mr_bytes part = {NULL, 0};
    if (index >= answer->part_count)
        return part;
    struct mr_span span = mr_result_part(answer->private_input, answer->private_output,
                                         answer->private_result, index);
    part.data = mr_span_data(answer->private_input, answer->private_output, span);
    part.size = mr_span_size(span);
    return part;
}

/* Whether that part is the last of its output, since stages may make several of one request. */
MR_FN bool mr_answer_ends_output(const struct mr_answer *answer, uint32_t index)
{
    return index < answer->part_count &&
           mr_result_part(answer->private_input, answer->private_output, answer->private_result,
                          index)
                   .size &
               MR_LAST_PART;
}

/* Waits for the answer to the request in flight. Returns 0, MR_EAGAIN once `timeout_ns` has passed,
 * MR_ECLOSED if the pipeline ended without answering, or MR_ESTATE if nothing is in flight. */
MR_FN int mr_await(struct mr_mailbox *mailbox, uint64_t timeout_ns, struct mr_answer *answer)
{
    if (mailbox->layout_version != MR_MAILBOX_LAYOUT)
        return MR_EINVAL;
    if (mailbox->answered == mailbox->asked)
        return MR_ESTATE;
    uint64_t began_ns = mr_clock_ns();
    for (uint32_t spins = 0;; spins++) {
        /* [seal] Every answer that was counted is there by now, so the next look is the last. */
        bool is_over = spins % 16 == 0 && mr_load_acquire_sys(&mailbox->post->is_over);
        if (mr_mailbox_collect(mailbox, &answer->private_result))
            break;
        if (is_over)
            return MR_ECLOSED;
        if (mr_clock_ns() - began_ns >= timeout_ns)
            return MR_EAGAIN;
        mr_pause(spins);
    }
    struct mr_result result = answer->private_result;
    answer->private_input = mailbox->input;
    answer->private_output = mailbox->output;
    answer->part_count = result.parts;
    answer->word = result.word;
    answer->status = result.status;
    struct mr_bytes last = mr_answer_part(answer, answer->part_count - 1);
    answer->data = last.data;
    answer->size = last.size;
    return 0;
}

/* Sends a message of one part, and then is mr_await(). After MR_EAGAIN the request is still in
 * flight, and has to be awaited before the next. These say that nothing was sent: MR_ESTATE,
 * MR_ETOOBIG, and MR_EINVAL, which means "rebuild this kernel". MR_ECLOSED follows a stop. */
MR_FN int mr_ask(struct mr_mailbox *mailbox, const void *data, uint64_t size, uint64_t tag,
                 uint64_t timeout_ns, struct mr_answer *answer)
{
    if (mailbox->layout_version != MR_MAILBOX_LAYOUT)
        return MR_EINVAL;
    if (mailbox->answered != mailbox->asked)
        return mr_load_relaxed_sys(&mailbox->post->is_over) ? MR_ECLOSED : MR_ESTATE;
    if (size > mailbox->max_bytes) {
        mr_store_relaxed_sys(&mailbox->post->refused, ++mailbox->refused);
        return MR_ETOOBIG;
    }
    if (!mr_mailbox_announce(mailbox))
        return MR_ECLOSED;
    mr_mailbox_send(mailbox, data, (uint32_t)size, tag);
    return mr_await(mailbox, timeout_ns, answer);
}

#endif
