/* The server shm:SOCKET_PATH. */
#include "server.h"
#include "session.h"

#include <runtime/base/value.h>

#include <inttypes.h>
#include <stdlib.h>

static int parse_mode(const char *text, mode_t *mode)
{
    size_t size = strlen(text);
    *mode = (mode_t)strtoul(text, NULL, 8);
    if (size < 3 || size > 4 || strspn(text, "01234567") != size || *mode > 0777)
        return mr_fail(MR_EINVAL, "mode: '%s' is not an octal file mode, such as 660", text);
    return 0;
}

static int shm_open_endpoint(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct mr_sessions *sessions = endpoint->all->sessions;
    const char *mode_text = mr_spec_value(spec, "mode"), *clients = mr_spec_value(spec, "clients");
    const char *size = mr_spec_value(spec, "max_message");
    uint64_t limit = endpoint->run->settings.max_message_bytes,
             bytes = mr_min(MR_SESSION_BYTES, limit);
    int64_t capacity = MR_MAX_QUEUES;
    mode_t mode = S_IRUSR | S_IWUSR;
    if (sessions->max_bytes)
        return mr_fail(MR_EINVAL, "a pipeline takes one shm server");
    if (endpoint->path->devices->count != 1)
        return mr_fail(MR_EINVAL, "it needs a single device of its own; run one for each GPU");
    if (endpoint->full != MR_FULL_BLOCK)
        return mr_fail(MR_EINVAL, "full= is for each client to choose, in its own sources");
    int rc = mode_text ? parse_mode(mode_text, &mode) : 0;
    rc =
        rc < 0 || !clients ? rc : mr_parse_integer("clients", clients, 1, MR_MAX_QUEUES, &capacity);
    rc = rc < 0 || !size ? rc : mr_parse_size("max_message", size, &bytes);
    if (rc == 0 && (bytes == 0 || bytes > limit))
        return mr_fail(MR_EINVAL,
                       "max_message: %s is not from 1 byte to the pipeline's own limit, %" PRIu64,
                       size, limit);
    rc = rc < 0 ? rc : mr_spec_flag(spec, "share_state", &sessions->may_share_state);
    struct mr_listener *listener = endpoint->self = rc < 0 ? NULL : malloc(sizeof *listener);
    if (!listener)
        return rc < 0 ? rc : mr_fail(MR_ENOMEM, "no memory");
    rc = mr_listener_open(listener, spec->argument, mode);
    sessions->max_bytes = rc < 0 ? 0 : bytes;
    sessions->capacity = rc < 0 ? 0 : (uint32_t)capacity;
    return rc;
}

static void shm_close(struct mr_endpoint *endpoint)
{
    mr_listener_close(endpoint->self);
    free(endpoint->self);
}

static void *shm_main(void *argument)
{
    struct mr_endpoint *endpoint = argument;
    mr_shm_serve(endpoint, endpoint->self);
    return NULL;
}

const struct mr_kind mr_shm_server = {
    .name = "shm",
    .argument = "SOCKET_PATH",
    .options = (const char *const[]){"mode", "clients", "max_message", "share_state", NULL},
    .open = shm_open_endpoint,
    .close = shm_close,
    .host = shm_main,
};
