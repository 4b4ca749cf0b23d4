/* Follows a socket's peers through libzmq's events, and admits those that connect to it. It keeps
 * the endpoint's count of peers and its problem up to date.
 *
 * It has a thread, since the socket's own may be waiting for the pipeline. The calls below are for
 * the socket's thread. Each takes NULL, which is inproc's, unless it says otherwise. */
#ifndef MILLRACE_TRANSPORT_PEERS_H
#define MILLRACE_TRANSPORT_PEERS_H

#include "connection.h"
#include "socket.h"

#define MR_NO_CONNECTION UINT64_MAX

/* Sets socket->peers even if it fails. Start it once the socket has bound or connected. */
int mr_peers_open(struct mr_socket *socket);
int mr_peers_start(struct mr_peers *peers);
void mr_peers_close(struct mr_peers *peers);

/* Takes in every event so far, without waiting for the other thread to do so. */
void mr_peers_update(struct mr_peers *peers);

/* Call it after each bind. */
int mr_peers_add_listener(struct mr_peers *peers);

/* Returns an endpoint that it is time to connect to again, or NULL. With `is_unread`, it passes
 * over one that has had a peer, whose messages a new attempt would discard. Not for inproc. */
struct mr_socket_address *mr_peers_take_due(struct mr_peers *peers, bool is_unread);

/* Says why the socket has no peer, or returns NULL if it has one. */
const char *mr_peers_absence(struct mr_peers *peers);

/* Names the connection that a frame came on, so that it can be told from any later one. It gives
 * MR_NO_CONNECTION for one that has ended, and 0, which is always open, if libzmq does not say. */
uint64_t mr_peers_sender(struct mr_peers *peers, const zmq_msg_t *frame);
bool mr_peers_is_open(struct mr_peers *peers, uint64_t sender);

/* Keeps socket->subscribers, from a frame that an XPUB has received. Not for inproc. */
void mr_peers_count_subscription(struct mr_peers *peers, const zmq_msg_t *frame, bool is_added);

/* Call it as a long hold ends, before the peers can go on. */
void mr_peers_mark_held(struct mr_peers *peers);

/* Clears the marks of the peers that have shown that they stayed. Returns whether any is left. */
bool mr_peers_clear_held(struct mr_peers *peers);

/* Whether the kernel has bytes from a peer that libzmq has yet to read. */
bool mr_peers_have_unread(struct mr_peers *peers);

/* The bytes that ipc peers have yet to read. Returns whether there is such a peer. */
bool mr_peers_ipc_backlog(struct mr_peers *peers, uint64_t *out_bytes);

#endif
