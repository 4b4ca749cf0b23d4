#include "address.h"

#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_port(const char *text)
{
    return *text && !text[strspn(text, "0123456789")] && strtoul(text, NULL, 10) <= UINT16_MAX;
}

struct addrinfo *resolve(const char *context, const char *address)
{
    const char *colon = strrchr(address, ':');
    if (!colon || colon == address || colon - address >= NI_MAXHOST || !is_port(colon + 1)) {
        say("%s: '%s' is not HOST:PORT, such as 127.0.0.1:9464, with a port up to 65535", context,
            address);
        return NULL;
    }
    int brackets = address[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 2 * brackets, address + brackets);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    int error = getaddrinfo(strcmp(host, "*") == 0 ? "0.0.0.0" : host, colon + 1, &hints, &found);
    if (error)
        say("%s: cannot find the host '%s': %s", context, host, gai_strerror(error));
    return error ? NULL : found;
}

int discard_socket(int fd)
{
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}
