#include "curve.h"

#include "keys.h"

#include <runtime/endpoint/redact.h>

#include <inttypes.h>
#include <stdlib.h>

#define ZAP_ENDPOINT "inproc://zeromq.zap.01"
#define ZAP_DOMAIN "millrace"
#define KEY_BYTES 32

/* Answers libzmq's questions about clients (ZAP, RFC 27). It has a thread, since the socket's own
 * may be waiting for the pipeline when a client comes. */
struct mr_guard {
    const struct mr_endpoint *endpoint;
    struct mr_keys allowed;
    void *handle; /* the thread's, once that has started */
    bool has_thread;
    pthread_t thread;
    uint64_t refusals;
};

enum zap_part { VERSION, REQUEST_ID, DOMAIN, ADDRESS, IDENTITY, MECHANISM, CLIENT_KEY, ZAP_PARTS };

struct question {
    char parts[ZAP_PARTS][64]; /* each ends in a zero */
    size_t sizes[ZAP_PARTS];
};

static bool receive_question(void *handle, struct question *question)
{
    *question = (struct question){0};
    size_t flag_size = sizeof(int), room = sizeof *question->parts - 1;
    for (int part = 0, has_more = true; has_more; part += part < CLIENT_KEY) {
        int size = zmq_recv(handle, question->parts[part], room, 0);
        if (size < 0 || zmq_getsockopt(handle, ZMQ_RCVMORE, &has_more, &flag_size) < 0)
            return false;
        question->sizes[part] = mr_min((size_t)size, room);
    }
    return true;
}

static bool is_allowed(const struct mr_guard *guard, const struct question *question)
{
    struct mr_key key;
    return strcmp(question->parts[MECHANISM], "CURVE") == 0 &&
           question->sizes[CLIENT_KEY] == KEY_BYTES &&
           zmq_z85_encode(key.text, (const uint8_t *)question->parts[CLIENT_KEY], KEY_BYTES) &&
           mr_keys_have(&guard->allowed, &key);
}

static void answer(struct mr_guard *guard, const struct question *question)
{
    bool is_admitted = is_allowed(guard, question);
    const char *address = question->parts[ADDRESS];
    if (!is_admitted && mr_is_worth_noting(++guard->refusals))
        mr_endpoint_note(guard->endpoint,
                         "refused a client%s%s, whose key is not in curve_allow (%" PRIu64
                         " so far)",
                         *address ? " at " : "", address, guard->refusals);
    /* The version, the request, the status, its text, a user's name and metadata. */
    const struct mr_part parts[] = {{"1.0", 3},
                                    {question->parts[REQUEST_ID], question->sizes[REQUEST_ID]},
                                    {is_admitted ? "200" : "400", 3},
                                    {"", 0},
                                    {"", 0},
                                    {"", 0}};
    for (size_t i = 0, count = sizeof parts / sizeof *parts; i < count; i++)
        zmq_send(guard->handle, parts[i].data, parts[i].size, i + 1 < count ? ZMQ_SNDMORE : 0);
}

/* Only the end of the context may end it, since libzmq admits everyone once it has gone. */
static void *guard_main(void *argument)
{
    struct mr_guard *guard = argument;
    for (struct question question;;) {
        if (receive_question(guard->handle, &question))
            answer(guard, &question);
        else if (zmq_errno() == ETERM)
            break;
    }
    zmq_close(guard->handle);
    return NULL;
}

static int start_guard(struct mr_guard *guard, void *context)
{
    guard->handle = zmq_socket(context, ZMQ_REP);
    int rc;
    if (guard->handle && zmq_bind(guard->handle, ZAP_ENDPOINT) == 0)
        rc = mr_thread_start(&guard->thread, "mr-guard", &guard->endpoint->run->settings.cpus,
                             guard_main, guard);
    else
        rc = mr_socket_fail(MR_EIO, "check clients' keys");
    guard->has_thread = rc == 0;
    if (rc < 0 && guard->handle)
        zmq_close(guard->handle);
    return rc;
}

void mr_guard_free(struct mr_guard *guard)
{
    if (!guard)
        return;
    if (guard->has_thread)
        pthread_join(guard->thread, NULL);
    mr_keys_free(&guard->allowed);
    free(guard);
}

static int add_guard(struct mr_socket *socket, const struct mr_endpoint *endpoint, const char *path)
{
    struct mr_guard *guard = socket->guard = calloc(1, sizeof *guard);
    if (!guard)
        return mr_fail(MR_ENOMEM, "no memory");
    guard->endpoint = endpoint;
    int rc = mr_keys_read(path, &guard->allowed);
    if (rc >= 0)
        rc = mr_socket_set(socket, ZMQ_ZAP_DOMAIN, ZAP_DOMAIN, strlen(ZAP_DOMAIN));
    if (rc < 0)
        return rc;
    return start_guard(guard, socket->context);
}

static int set_key(struct mr_socket *socket, int option, const struct mr_key *key)
{
    return mr_socket_set(socket, option, key->text, sizeof key->text);
}

/* With no path, it makes up a pair. */
static int set_own_keys(struct mr_socket *socket, const char *path)
{
    struct mr_key secret, public;
    int rc = path ? mr_key_read(path, true, &secret) : 0;
    if (rc == 0 && (path ? zmq_curve_public(public.text, secret.text)
                         : zmq_curve_keypair(public.text, secret.text)) != 0)
        rc = mr_socket_fail(MR_EINVAL, "make a public key");
    if (rc >= 0)
        rc = set_key(socket, ZMQ_CURVE_SECRETKEY, &secret);
    explicit_bzero(&secret, sizeof secret);
    if (rc < 0)
        return rc;
    return set_key(socket, ZMQ_CURVE_PUBLICKEY, &public);
}

static int become_client(struct mr_socket *socket, const char *server_path)
{
    struct mr_key server;
    int rc = mr_key_read(server_path, false, &server);
    if (rc < 0)
        return rc;
    return set_key(socket, ZMQ_CURVE_SERVERKEY, &server);
}

static int become_server(struct mr_socket *socket, const struct mr_endpoint *endpoint,
                         const char *allowed_path)
{
    if (!allowed_path)
        return mr_fail(MR_EINVAL, "a CURVE server needs curve_allow=, with a file or a folder of "
                                  "its clients' public keys, or 'any' to admit every client");
    int rc = mr_socket_set_int(socket, ZMQ_CURVE_SERVER, 1);
    if (rc < 0)
        return rc;
    if (strcmp(allowed_path, "any") != 0)
        return add_guard(socket, endpoint, allowed_path);
    mr_note_always(&endpoint->run->settings,
                   "%s: with curve_allow=any, any client that has the public key is admitted",
                   endpoint->name);
    return 0;
}

static int check_values(const struct mr_spec *spec)
{
    for (size_t i = 0; i < spec->option_count; i++) {
        struct mr_spec_option option = spec->options[i];
        if (strncmp(option.name, "curve_", 6) != 0)
            continue;
        if (!*option.value)
            return mr_fail(MR_EINVAL, "write %s=FILE", option.name);
        if (strcmp(option.value, MR_REDACTED) == 0)
            return mr_fail(MR_EINVAL, "%s= names no file; it takes a path, never the key itself",
                           option.name);
    }
    return 0;
}

int mr_curve_set_up(struct mr_socket *socket, const struct mr_endpoint *endpoint,
                    const struct mr_spec *spec)
{
    const char *own = mr_spec_value(spec, "curve_key");
    const char *server = mr_spec_value(spec, "curve_server");
    const char *allowed = mr_spec_value(spec, "curve_allow");
    socket->has_curve = own || server || allowed;
    if (!socket->has_curve)
        return 0;
    if (!zmq_has("curve"))
        return mr_fail(MR_EINVAL, "this libzmq was built without CURVE");
    if (allowed && server)
        return mr_fail(MR_EINVAL, "curve_allow= is for a server, and curve_server= for a client");
    if (allowed && !own)
        return mr_fail(MR_EINVAL, "curve_allow= needs the server's own curve_key=");
    socket->is_curve_client = server != NULL;
    int rc = check_values(spec);
    if (rc >= 0)
        rc = set_own_keys(socket, own);
    if (rc < 0)
        return rc;
    return server ? become_client(socket, server) : become_server(socket, endpoint, allowed);
}
