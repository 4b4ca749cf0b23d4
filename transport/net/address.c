#include "address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#define BIND_RETRIES 200
#define BIND_RETRY_NS 10000000

struct host_and_port {
    char host[NI_MAXHOST];
    char port[NI_MAXSERV];
};

static int split(const char *text, bool is_to_bind, struct host_and_port *out)
{
    bool has_brackets = *text == '[';
    const char *host = text + has_brackets, *end = strchr(host, has_brackets ? ']' : ':');
    if (!end || end == host || end - host >= NI_MAXHOST || end[has_brackets] != ':' ||
        strchr(end + has_brackets + 1, ':') || strchr(text, '/'))
        return mr_fail(MR_EINVAL, "'%s' is not " MR_ADDRESS_ARGUMENT "%s", text,
                       is_to_bind ? "; the host * is every address" : "");
    int64_t port;
    int rc = mr_parse_integer("port", end + has_brackets + 1, !is_to_bind, UINT16_MAX, &port);
    snprintf(out->host, sizeof out->host, "%.*s", (int)(end - host), host);
    snprintf(out->port, sizeof out->port, "%d", (int)port);
    return rc;
}

/* An IPv6 socket takes IPv4 too, but a kernel may have no IPv6. */
static const char *every_address(void)
{
    int fd = socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return "0.0.0.0";
    close(fd);
    return "::";
}

static void add_family(struct mr_addresses *addresses, const struct addrinfo *found, int family)
{
    for (; found && addresses->count < MR_MAX_ADDRESSES; found = found->ai_next) {
        if (found->ai_family != family)
            continue;
        struct mr_address *address = &addresses->each[addresses->count++];
        address->size = found->ai_addrlen;
        memcpy(&address->v6, found->ai_addr, found->ai_addrlen);
    }
}

int mr_address_resolve(const char *text, bool is_to_bind, struct mr_addresses *out)
{
    struct host_and_port words;
    int rc = split(text, is_to_bind, &words);
    if (rc < 0)
        return rc;
    bool is_every = strcmp(words.host, "*") == 0;
    if (is_every && !is_to_bind)
        return mr_fail(MR_EINVAL, "the host * is for listening, and this side needs a peer's");
    const struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    rc = getaddrinfo(is_every ? every_address() : words.host, words.port, &hints, &found);
    if (rc != 0)
        return mr_fail(MR_EINVAL, "cannot find the host '%s': %s", words.host,
                       rc == EAI_SYSTEM ? mr_strerror(errno) : gai_strerror(rc));
    *out = (struct mr_addresses){0};
    add_family(out, found, AF_INET);
    add_family(out, found, AF_INET6);
    freeaddrinfo(found);
    return 0;
}

bool mr_address_is_v6(const struct mr_address *address)
{
    return address->any.sa_family == AF_INET6;
}

struct mr_address_text mr_address_text(const struct mr_address *address)
{
    static const char mapped[] = "::ffff:"; /* how an IPv6 socket shows an IPv4 peer */
    char host[64] = "?", port[8] = "?";
    getnameinfo(&address->any, address->size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    bool is_mapped = mr_address_is_v6(address) && IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr);
    struct mr_address_text out;
    snprintf(out.text, sizeof out.text,
             mr_address_is_v6(address) && !is_mapped ? "[%s]:%s" : "%s:%s",
             host + (is_mapped ? strlen(mapped) : 0), port);
    return out;
}

bool mr_set_option(int fd, int level, int option, int value)
{
    return setsockopt(fd, level, option, &value, sizeof value) == 0;
}

/* Both counts start again at each answer. One try alone may have only just left. */
bool mr_tcp_is_silent(int fd, unsigned seconds)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_last_ack_recv >= seconds * 1000 &&
           (info.tcpi_retransmits > 1 || info.tcpi_probes > 1);
}

int mr_address_socket(const struct mr_address *address, int type)
{
    int fd = socket(address->any.sa_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return mr_fail(MR_EIO, "cannot make a socket for %s: %s", mr_address_text(address).text,
                       mr_strerror(errno));
    if (mr_address_is_v6(address))
        mr_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, false);
    return fd;
}

static unsigned port_number(const struct mr_address *address)
{
    return ntohs(mr_address_is_v6(address) ? address->v6.sin6_port : address->v4.sin_port);
}

/* The kernel takes a killed process's io_uring down after its exit, and until then its sockets keep
 * their ports. Returns 0 or an errno. */
static int bind_when_free(const struct mr_address *address, int fd)
{
    for (int retries = 0; bind(fd, &address->any, address->size) < 0; retries++) {
        if (errno != EADDRINUSE || retries == BIND_RETRIES)
            return errno;
        nanosleep(&(struct timespec){.tv_nsec = BIND_RETRY_NS}, NULL);
    }
    return 0;
}

int mr_address_bind(struct mr_address *address, int fd, const struct mr_endpoint *endpoint)
{
    int error = bind_when_free(address, fd);
    if (error) {
        return mr_fail(MR_EINVAL, "cannot bind %s: %s%s", mr_address_text(address).text,
                       mr_strerror(error),
                       error == EADDRNOTAVAIL ? "; name an address of this machine, or *" : "");
    }
    if (port_number(address) != 0)
        return 0;
    if (getsockname(fd, &address->any, &address->size) < 0)
        return mr_fail(MR_EIO, "cannot learn which port it has: %s", mr_strerror(errno));
    mr_endpoint_note(endpoint, "listening on port %u", port_number(address));
    return 0;
}
