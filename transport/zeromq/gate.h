/* Lets a listener of libzmq's accept a connection only while descriptors are left.
 *
 * Out of descriptors, libzmq spins on a tcp listener and aborts on an ipc one, and it cannot be
 * told to pause: an unbind ends the connections too. So a gate disables the listener's entry in
 * libzmq's epoll set, and enables it for one accept at a time. Other peers wait in the kernel's
 * queue. */
#ifndef MILLRACE_TRANSPORT_GATE_H
#define MILLRACE_TRANSPORT_GATE_H

#include <stdbool.h>
#include <stdint.h>

struct mr_gate {
    int listener, epoll_fd; /* both libzmq's */
    uint64_t epoll_data;
    bool is_open;
};

/* Puts a closed gate on a listener. Returns 1, or 0 if /proc does not show epoll sets. */
int mr_gate_install(struct mr_gate *gate, int listener);

/* It closes by itself after one accept. Clear `is_open` once libzmq has reported that. */
int mr_gate_open(struct mr_gate *gate);

/* Whether the process can take on a peer, and still have a few descriptors for its other work. */
bool mr_has_spare_descriptors(void);

#endif
