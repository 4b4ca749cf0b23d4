/* The multicast options of UDP sockets. Both calls do nothing for an address that is no group, but
 * refuse those options. */
#ifndef MILLRACE_TRANSPORT_MULTICAST_H
#define MILLRACE_TRANSPORT_MULTICAST_H

#include "address.h"

bool mr_address_is_group(const struct mr_address *address);

/* Joins the group on interface=, and readies `group` to be bound beside other listeners. */
int mr_multicast_join(int fd, struct mr_address *group, const struct mr_spec *spec);

/* Has the socket send through interface=, with ttl=. */
int mr_multicast_aim(int fd, const struct mr_address *group, const struct mr_spec *spec);

#endif
