#include "retained.h"

#define FREED_AT_ONCE 6 /* glibc keeps seven blocks of a size for a thread */

static zmq_msg_t *frame_at(struct mr_retained *retained, uint32_t number)
{
    return &retained->frames[number % MR_RETAINED_FRAMES];
}

/* Their records are in another core's cache. Reading them first lets those misses overlap. */
static void let_oldest_go(struct mr_retained *retained)
{
    for (uint32_t i = 0; i < FREED_AT_ONCE; i++)
        zmq_msg_data(frame_at(retained, retained->first + i));
    for (uint32_t i = 0; i < FREED_AT_ONCE; i++)
        zmq_msg_close(frame_at(retained, retained->first++));
}

void mr_retained_add(struct mr_retained *retained, zmq_msg_t *frame)
{
    if (zmq_msg_size(frame) > MR_RETAINED_BYTES) {
        mr_retained_let_go(retained);
        return;
    }
    if (retained->end - retained->first == MR_RETAINED_FRAMES)
        let_oldest_go(retained);
    zmq_msg_t *reference = frame_at(retained, retained->end++);
    zmq_msg_init(reference);
    zmq_msg_copy(reference, frame);
}

void mr_retained_let_go(struct mr_retained *retained)
{
    while (retained && retained->first != retained->end)
        zmq_msg_close(frame_at(retained, retained->first++));
}

void mr_retained_let_latest_go(struct mr_retained *retained)
{
    if (retained && retained->first != retained->end)
        zmq_msg_close(frame_at(retained, --retained->end));
}
