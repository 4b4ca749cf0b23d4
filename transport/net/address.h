/* What the UDP and TCP sources and sinks share: addresses, and sockets for them. */
#ifndef MILLRACE_TRANSPORT_ADDRESS_H
#define MILLRACE_TRANSPORT_ADDRESS_H

#include <runtime/endpoint/endpoint.h>

#include <netinet/in.h>

#define MR_ADDRESS_ARGUMENT "HOST:PORT, such as 127.0.0.1:5000 or [::1]:5000"
#define MR_MAX_ADDRESSES 8

struct mr_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t size;
};

/* Those of one host, IPv4 first. */
struct mr_addresses {
    struct mr_address each[MR_MAX_ADDRESSES];
    size_t count;
};

struct mr_address_text {
    char text[80];
};

/* Reads HOST:PORT, and may block to look a name up. Only one that is to be bound may have * for
 * every address, or port 0 for any. */
int mr_address_resolve(const char *text, bool is_to_bind, struct mr_addresses *out);

struct mr_address_text mr_address_text(const struct mr_address *address);
bool mr_address_is_v6(const struct mr_address *address);

/* Makes a message of one part into one of two, which `parts` then holds. */
static inline void mr_put_sender_first(struct mr_message *message, struct mr_part sender,
                                       struct mr_part parts[2])
{
    parts[0] = sender;
    parts[1] = (struct mr_part){message->data, message->size};
    message->parts = parts;
    message->part_count = 2;
}

/* Returns a socket that does not block, or a failure. */
int mr_address_socket(const struct mr_address *address, int type);

/* For port 0, it stores the port that the kernel chose, and notes it. */
int mr_address_bind(struct mr_address *address, int fd, const struct mr_endpoint *endpoint);

/* Whether a TCP peer's host has gone so long without answering what was sent to it. Keep-alive does
 * not probe such a connection. A peer that only does not read still answers. */
bool mr_tcp_is_silent(int fd, unsigned seconds);

/* setsockopt() for an int. Returns whether the kernel took it. */
bool mr_set_option(int fd, int level, int option, int value);

#endif
