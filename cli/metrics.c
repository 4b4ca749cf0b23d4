#include "metrics.h"

#include "address.h"
#include "cli.h"
#include "status.h"

#include <errno.h>
#include <microhttpd.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEPT_CONNECTIONS 64U
#define MOST_CONNECTIONS (2 * KEPT_CONNECTIONS) /* with those that are being closed */
#define SILENCE_S 10U                           /* after which a connection is closed */
#define BACK_OFF_US 50000
#define PLAIN_TEXT "text/plain; charset=utf-8"

static struct MHD_Daemon *server;
static mr_pipeline *_Atomic watched;

static bool is_healthy(const json_t *status)
{
    const char *state = text_at(status, "state");
    return strcmp(state, state_names[MR_STATE_STALLED]) != 0 &&
           strcmp(state, state_names[MR_STATE_DEGRADED]) != 0 &&
           strcmp(state, state_names[MR_STATE_FAILED]) != 0;
}

static void write_health(FILE *to, const json_t *status)
{
    if (is_healthy(status)) {
        fprintf(to, "ok: %s\n", text_at(status, "state"));
        return;
    }
    fprintf(to, "%s: ", text_at(status, "state"));
    write_safely(to, text_at(json_object_get(status, "bottleneck"), "text"), SIZE_MAX);
    fputc('\n', to);
}

static void write_status(FILE *to, const json_t *status)
{
    dump_json(to, status, JSON_REAL_PRECISION(15));
}

static const struct page {
    const char *path, *type;
    void (*write)(FILE *to, const json_t *status);
} pages[] = {
    {"/metrics", "text/plain; version=0.0.4; charset=utf-8", write_prometheus},
    {"/healthz", PLAIN_TEXT, write_health},
    {"/status", "application/json", write_status},
    {NULL, NULL, NULL},
};

static enum MHD_Result reply(struct MHD_Connection *connection, unsigned code, const char *type,
                             const char *text)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    enum MHD_Result result = MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (result == MHD_YES && code == MHD_HTTP_METHOD_NOT_ALLOWED)
        result = MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    if (result == MHD_YES)
        result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result reply_with_page(struct MHD_Connection *connection, const struct page *page)
{
    char *text = NULL;
    size_t size;
    json_t *status = take_status(watched);
    FILE *to = status ? open_memstream(&text, &size) : NULL;
    if (to)
        page->write(to, status);
    bool is_ok = page->write != write_health || is_healthy(status);
    unsigned code = is_ok ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
    bool is_whole = !json_lacked_memory();
    enum MHD_Result result;
    if (to && fclose(to) == 0 && text && is_whole)
        result = reply(connection, code, page->type, text);
    else
        result = reply(connection, MHD_HTTP_INTERNAL_SERVER_ERROR, PLAIN_TEXT, "no memory\n");
    json_decref(status);
    free(text);
    return result;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **state)
{
    (void)context, (void)version, (void)upload, (void)upload_size, (void)state;
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return reply(connection, MHD_HTTP_METHOD_NOT_ALLOWED, PLAIN_TEXT, "use GET\n");
    const struct page *page = pages;
    while (page->path && strcmp(page->path, path) != 0)
        page++;
    if (!page->path)
        return reply(connection, MHD_HTTP_NOT_FOUND, PLAIN_TEXT,
                     "the pages are /metrics, /healthz and /status\n");
    if (!watched)
        return reply(connection, MHD_HTTP_SERVICE_UNAVAILABLE, PLAIN_TEXT, "starting\n");
    return reply_with_page(connection, page);
}

/* The oldest connection gives way, so that clients that never finish cannot shut a probe out. */
static void keep_room(void *context, struct MHD_Connection *connection, void **state,
                      enum MHD_ConnectionNotificationCode what)
{
    static int fds[KEPT_CONNECTIONS];
    static unsigned count;
    int fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    bool is_new = what == MHD_CONNECTION_NOTIFY_STARTED,
         is_full = is_new && count == KEPT_CONNECTIONS;
    unsigned kept = 0;
    (void)context, (void)state;
    if (is_full)
        shutdown(fds[0], SHUT_RDWR);
    for (unsigned i = is_full; i < count; i++)
        if (fds[i] != fd)
            fds[kept++] = fds[i];
    if (is_new)
        fds[kept++] = fd;
    count = kept;
}

/* libmicrohttpd logs an accept() that fails for want of a descriptor, and would try again at once.
 */
static void back_off(void *context, const char *format, va_list arguments)
{
    static bool has_said;
    (void)context, (void)format, (void)arguments;
    if (!watched || (errno != EMFILE && errno != ENFILE))
        return;
    if (!has_said)
        say("--metrics: requests have to wait: %s", strerror(errno));
    has_said = true;
    usleep(BACK_OFF_US);
    errno = 0;
}

/* Returns the socket, or -1 with errno set. */
static int listen_on(const struct addrinfo *address)
{
    const int on = 1;
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 ||
        (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
         bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0))
        return fd;
    return discard_socket(fd);
}

/* Returns the port, or -1 with errno set. */
static int port_of(int fd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {0};
    if (getsockname(fd, &bound.any, &(socklen_t){sizeof bound}) < 0)
        return -1;
    return ntohs(bound.any.sa_family == AF_INET6 ? bound.v6.sin6_port : bound.v4.sin_port);
}

bool metrics_open(const char *address)
{
    if (!address)
        return true;
    struct addrinfo *found = resolve("--metrics", address);
    if (!found)
        return false;
    int fd = -1;
    for (const struct addrinfo *each = found; each && fd < 0; each = each->ai_next)
        fd = listen_on(each);
    int port = fd < 0 ? fd : port_of(fd);
    if (port >= 0)
        server = MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC | MHD_USE_ERROR_LOG, 0,
                                  NULL, NULL, answer, NULL, MHD_OPTION_EXTERNAL_LOGGER, back_off,
                                  NULL, MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT,
                                  MOST_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT, SILENCE_S,
                                  MHD_OPTION_NOTIFY_CONNECTION, keep_room, NULL, MHD_OPTION_END);
    if (server)
        say("metrics are on port %d", port);
    else
        say("--metrics: cannot listen on %s: %s", address, strerror(errno));
    /* libmicrohttpd may have closed it, but no other thread opens descriptors yet. */
    if (!server && fd >= 0)
        close(fd);
    freeaddrinfo(found);
    return server;
}

void metrics_begin(mr_pipeline *pipeline)
{
    watched = pipeline;
}

void metrics_close(void)
{
    if (server)
        MHD_stop_daemon(server);
}
