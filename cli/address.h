/* HOST:PORT, as --metrics and top take it. An IPv6 address goes in brackets. */
#ifndef MILLRACE_CLI_ADDRESS_H
#define MILLRACE_CLI_ADDRESS_H

#include <netdb.h>

/* Says what is wrong, after `context`, and returns NULL. Free the rest with freeaddrinfo(). */
struct addrinfo *resolve(const char *context, const char *address);

/* Closes a socket that could not be set up. Returns -1, with errno as it was. */
int discard_socket(int fd);

#endif
