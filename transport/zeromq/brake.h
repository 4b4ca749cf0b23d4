/* Stops a context's I/O threads, so that the kernel's buffers fill and hold back the peers.
 *
 * libzmq's own way to do so, the high-water mark, counts messages whatever their size. It cannot
 * follow the sizes either: a connection whose mark changes can miss its wake-up, and stop for good.
 * And a connection that ends at the mark loses what the kernel still had, or aborts the process if
 * a heartbeat is among that.
 *
 * A brake has a private connection on each I/O thread. It sends a frame there, and the function
 * that the thread calls to free the frame does not return until the brake is released. */
#ifndef MILLRACE_TRANSPORT_BRAKE_H
#define MILLRACE_TRANSPORT_BRAKE_H

#include <stdbool.h>

struct mr_brake;

/* Sets *out even if it fails. All calls are for the thread that has the context's sockets. */
int mr_brake_open(void *context, int io_threads, struct mr_brake **out);

/* The threads stop a moment later. */
int mr_brake_apply(struct mr_brake *brake);
void mr_brake_release(struct mr_brake *brake);

/* Sends the frames with the brake off. Once they are answered, each thread has finished whatever it
 * was doing at the ping. */
int mr_brake_ping(struct mr_brake *brake);
bool mr_brake_is_answered(const struct mr_brake *brake);

/* Close it before the context is terminated, and free it after. Both take NULL. */
void mr_brake_close(struct mr_brake *brake);
void mr_brake_free(struct mr_brake *brake);

#endif
