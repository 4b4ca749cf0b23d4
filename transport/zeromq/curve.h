/* CURVE for a socket, from the spec's curve_key=, curve_server= and curve_allow=. */
#ifndef MILLRACE_TRANSPORT_CURVE_H
#define MILLRACE_TRANSPORT_CURVE_H

#include "socket.h"

/* Call it before the socket binds or connects: a server with no guard admits every key. */
int mr_curve_set_up(struct mr_socket *socket, const struct mr_endpoint *endpoint,
                    const struct mr_spec *spec);

/* Call it once the socket's context has been terminated. Takes NULL. */
void mr_guard_free(struct mr_guard *guard);

#endif
