/* Second references to the latest short frames that a thread has sent.
 *
 * libzmq allocates a record for each frame, and whoever closes the frame last frees it. If that is
 * libzmq's thread, the two contend for the allocator, which slows a sink by about a sixth. A sender
 * that retains its frames until they have left frees them itself, into its own cache. It is only a
 * speed-up: a frame that is let go early is freed by libzmq as ever. */
#ifndef MILLRACE_TRANSPORT_RETAINED_H
#define MILLRACE_TRANSPORT_RETAINED_H

#include <stdint.h>
#include <zmq.h>

#define MR_RETAINED_FRAMES 1024 /* a power of two, and more than the default hwm */
#define MR_RETAINED_BYTES 1024  /* of one frame */

/* Start it zeroed. One thread's alone. */
struct mr_retained {
    uint32_t first, end; /* both run freely */
    zmq_msg_t frames[MR_RETAINED_FRAMES];
};

/* Retains a frame that is about to be sent, in place of the oldest if need be. A long frame lets
 * all go instead, since the short ones around it might keep its memory. */
void mr_retained_add(struct mr_retained *retained, zmq_msg_t *frame);

/* Of all, or of the latest if there is one. For both, `retained` may be NULL. */
void mr_retained_let_go(struct mr_retained *retained);
void mr_retained_let_latest_go(struct mr_retained *retained);

#endif
