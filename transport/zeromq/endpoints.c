/* Checks a socket's endpoints, and binds or connects to them. */
#include "socket.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static bool has_scheme(const char *endpoint, const char *scheme)
{
    return strncmp(endpoint, scheme, strlen(scheme)) == 0;
}

/* libzmq takes port 70000 for 4464, and 55x for 55. */
static bool has_sound_port(const char *endpoint)
{
    const char *port = strrchr(endpoint, ':') + 1;
    size_t digits = strspn(port, "0123456789");
    return strcmp(port, "*") == 0 || (digits && !port[digits] && strtol(port, NULL, 10) <= 65535);
}

static int fail_to_look(const char *path, int error)
{
    return mr_fail(MR_EIO, "cannot tell whether '%s' is in use: %s", path, mr_strerror(error));
}

static int require_no_listener(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return fail_to_look(path, errno);
    int error = connect(probe, (struct sockaddr *)&address, sizeof address) < 0 ? errno : 0;
    close(probe);
    if (!error || error == EAGAIN)
        return mr_fail(MR_EINVAL, "cannot bind '%s': another program is listening there", path);
    bool is_answer =
        error == ECONNREFUSED || error == ENOENT || error == EACCES || error == EPROTOTYPE;
    return is_answer ? 0 : fail_to_look(path, error);
}

/* libzmq deletes whatever is at the path that it binds. */
static int claim_ipc(struct mr_port *port, const char *path)
{
    if (*path == '@' || *path == '*') /* an abstract name, or one that libzmq makes up */
        return 0;
    struct stat file;
    int error = stat(path, &file) < 0 ? errno : 0;
    if (!error && !S_ISSOCK(file.st_mode))
        return mr_fail(MR_EINVAL, "'%s' exists and is not a socket; binding would delete it", path);
    int rc = mr_port_claim_path(port, path);
    if (rc == 0 && error != ENOENT)
        rc = error ? fail_to_look(path, error) : require_no_listener(path);
    return rc < 0 ? rc : mr_port_keep_claim(port);
}

static int add_endpoint(struct mr_socket *socket, const char *endpoint)
{
    if (!strstr(endpoint, "://"))
        return mr_fail(MR_EINVAL, "'%s' is not an endpoint; write tcp://HOST:PORT or ipc://PATH",
                       endpoint);
    if (has_scheme(endpoint, "tcp:") && !has_sound_port(endpoint))
        return mr_fail(MR_EINVAL, "'%s' does not end in a port from 0 to 65535", endpoint);
    if (has_scheme(endpoint, "inproc:") != socket->is_inproc)
        return mr_fail(MR_EINVAL, "inproc cannot share a socket with other transports");
    char *copy = strdup(endpoint);
    if (!copy)
        return mr_fail(MR_ENOMEM, "no memory");
    socket->endpoints[socket->endpoint_count++] = copy;
    return 0;
}

int mr_socket_list_endpoints(struct mr_socket *socket, const struct mr_spec *spec)
{
    socket->is_inproc = has_scheme(spec->argument, "inproc:");
    socket->endpoints = calloc(1 + spec->option_count, sizeof *socket->endpoints);
    if (!socket->endpoints)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = add_endpoint(socket, spec->argument);
    for (size_t i = 0; rc == 0 && i < spec->option_count; i++)
        if (strcmp(spec->options[i].name, "also") == 0)
            rc = add_endpoint(socket, spec->options[i].value);
    return rc;
}

static int attach(struct mr_socket *socket, struct mr_port *port, const char *endpoint)
{
    int rc = mr_socket_set_int(socket, ZMQ_IPV6, strchr(endpoint, '[') != NULL);
    if (rc == 0 && socket->is_bound && has_scheme(endpoint, "ipc://"))
        rc = claim_ipc(port, endpoint + strlen("ipc://"));
    if (rc < 0 || (socket->is_bound ? zmq_bind : zmq_connect)(socket->handle, endpoint) == 0)
        return rc;
    int error = zmq_errno();
    const char *hint = "";
    if (!socket->is_bound && strchr(endpoint, '*'))
        hint = "; add ,bind to listen there";
    else if (socket->is_bound && error == ENODEV)
        hint = "; bind takes an address, an interface or *, not a host name";
    return mr_fail(MR_EINVAL, "cannot %s %s: %s%s", socket->is_bound ? "bind" : "connect to",
                   endpoint, zmq_strerror(error), hint);
}

int mr_socket_attach(struct mr_socket *socket, struct mr_port *port)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < socket->endpoint_count; i++)
        rc = attach(socket, port, socket->endpoints[i]);
    return rc;
}
