#include "broker.h"

#ifdef MR_HAS_NATS

#include <runtime/base/file.h>
#include <runtime/endpoint/redact.h>

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_SERVERS 16
#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:[]"
#define BLANKS " \t\n"
#define ANSWER_MS 10000 /* for a new connection, and for a call of JetStream's API */
#define RECONNECT_MS 250
#define PING_MS 10000 /* libnats gives a connection up at the third with no answer */
#define LOOK_NS (20 * MR_MS)
#define MAX_WAIT_MS 50

/* ---- Errors ---- */

int mr_broker_fail(const struct mr_broker *broker, natsStatus status, const char *format, ...)
{
    char doing[1024];
    MR_FORMAT(doing, format);
    natsStatus latest;
    const char *cause = nats_GetLastError(&latest), *refusal;
    const char *past_place = cause && latest == status ? strstr(cause, "): ") : NULL;
    cause = past_place ? past_place + strlen("): ") : natsStatus_GetText(status);
    if (status == NATS_NO_MEMORY)
        return mr_fail(MR_ENOMEM, "%s: no memory", doing);
    if (status == NATS_NO_RESPONDERS)
        cause = "JetStream is off or not ready; start nats-server with -js";
    if (broker->connection &&
        natsConnection_GetLastError(broker->connection, &refusal) == NATS_NOT_PERMITTED)
        cause = refusal;
    return mr_fail(MR_EIO, "%s: %s", doing, cause);
}

/* ---- Names ---- */

static int copy_name(const char *option, const char *text, const char *forbidden,
                     char out[MR_NATS_NAME_BYTES])
{
    if (!text || !*text)
        return mr_fail(MR_EINVAL, "it needs %s=NAME", option);
    if (strlen(text) >= MR_NATS_NAME_BYTES)
        return mr_fail(MR_EINVAL, "%s= is over %d bytes long", option, MR_NATS_NAME_BYTES - 1);
    for (const char *c = text; *c; c++)
        if ((unsigned char)*c <= ' ' || strchr(forbidden, *c))
            return mr_fail(MR_EINVAL, "%s= must hold no space, and none of %s", option, forbidden);
    memcpy(out, text, strlen(text) + 1);
    return 0;
}

int mr_broker_read_name(const struct mr_spec *spec, const char *option,
                        char out[MR_NATS_NAME_BYTES])
{
    return copy_name(option, mr_spec_value(spec, option), ".*>/\\\"", out);
}

int mr_broker_read_subject(const struct mr_spec *spec, bool takes_wildcards,
                           char out[MR_NATS_NAME_BYTES])
{
    int rc = copy_name("subject", mr_spec_value(spec, "subject"),
                       takes_wildcards ? "\\\"" : "*>\\\"", out);
    if (rc == 0 && (*out == '.' || strstr(out, "..") || out[strlen(out) - 1] == '.'))
        return mr_fail(MR_EINVAL, "subject=%s needs a word on each side of every dot", out);
    return rc;
}

/* ---- Options ---- */

static int check(const struct mr_broker *broker, natsStatus status)
{
    return status == NATS_OK ? 0 : mr_broker_fail(broker, status, "cannot set libnats up");
}

/* Returns what follows the scheme, or NULL. */
static const char *host_of(const char *url)
{
    if (strncmp(url, "nats://", strlen("nats://")) != 0 &&
        strncmp(url, "tls://", strlen("tls://")) != 0)
        return NULL;
    const char *host = strstr(url, "://") + strlen("://");
    return *host && !host[strspn(host, HOST_CHARACTERS)] ? host : NULL;
}

static int set_servers(const struct mr_broker *broker, natsOptions *options, const char *argument)
{
    if (strstr(argument, MR_REDACTED))
        return mr_fail(MR_EINVAL, "a URL must not hold credentials; put them in a file, and name "
                                  "it with creds=, token_file=, or user= and password_file=");
    char list[4096], *rest = list;
    const char *urls[MAX_SERVERS];
    int count = 0;
    bool is_whole = (size_t)snprintf(list, sizeof list, "%s", argument) < sizeof list;
    for (; is_whole && rest && count < MAX_SERVERS; count++) {
        urls[count] = strsep(&rest, ",");
        if (!host_of(urls[count]))
            return mr_fail(MR_EINVAL, "write a server as nats://HOST[:PORT] or tls://HOST[:PORT]");
    }
    if (rest)
        return mr_fail(MR_EINVAL, "the list of servers is too long; it may have %d", MAX_SERVERS);
    natsStatus status = natsOptions_SetServers(options, urls, count);
    if (status == NATS_OK && strstr(argument, "tls://"))
        status = natsOptions_SetSecure(options, true);
    return check(broker, status);
}

/* No error shows a file's name, since it may be the secret itself. */
static int find_file(const struct mr_spec *spec, const char *option, const char **path)
{
    *path = mr_spec_value(spec, option);
    if (*path && access(*path, R_OK) < 0)
        return mr_fail(MR_EINVAL, "%s= must name a file that it can read: %s", option,
                       mr_strerror(errno));
    return 0;
}

/* Leaves `secret` empty if the option is absent. */
static int read_secret(const struct mr_spec *spec, const char *option, struct mr_contents *secret)
{
    const char *path;
    int rc = find_file(spec, option, &path);
    if (rc < 0 || !path)
        return rc;
    rc = mr_file_read_text(path, secret);
    if (rc < 0)
        return mr_fail_in(rc, option);
    char *text = (char *)secret->data;
    const char *line = text + strspn(text, BLANKS);
    size_t length = strcspn(line, "\n");
    if (!length || line[length + strspn(line + length, BLANKS)])
        return mr_fail(MR_EINVAL, "%s: '%s' must hold one line", option, path);
    while (strchr(BLANKS, line[length - 1]))
        length--;
    memmove(text, line, length);
    text[length] = '\0';
    return 0;
}

static void free_secret(struct mr_contents secret)
{
    if (secret.data)
        explicit_bzero(secret.data, secret.size);
    free(secret.data);
}

/* libnats puts these into JSON as they are. */
static int escape(const char *option, const char *text, char *out, size_t size)
{
    size_t used = 0;
    for (; *text; text++) {
        if (size - used < sizeof "\\u0000")
            return mr_fail(MR_EINVAL, "what %s= gives is over %zu bytes long", option, size);
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            used += (size_t)snprintf(out + used, size - used, "\\u%04x", *text);
        else
            out[used++] = *text;
    }
    out[used] = '\0';
    return 0;
}

static int set_secret(const struct mr_broker *broker, natsOptions *options,
                      const struct mr_spec *spec, const char *option, const char *user)
{
    struct mr_contents secret = {0};
    char text[4096];
    int rc = read_secret(spec, option, &secret);
    if (rc == 0 && secret.data)
        rc = escape(option, (const char *)secret.data, text, sizeof text);
    if (rc == 0 && secret.data)
        rc = check(broker, user ? natsOptions_SetUserInfo(options, user, text)
                                : natsOptions_SetToken(options, text));
    explicit_bzero(text, sizeof text);
    free_secret(secret);
    return rc;
}

static int copy_creds(struct mr_broker *broker, natsOptions *options, struct mr_contents text)
{
    int fd = memfd_create("millrace-creds", MFD_CLOEXEC);
    broker->has_creds_copy = fd >= 0;
    broker->creds_fd = fd;
    if (fd < 0 || write(fd, text.data, text.size) != (ssize_t)text.size)
        return mr_fail(MR_EIO, "creds: cannot copy it: %s", mr_strerror(errno));
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return check(broker, natsOptions_SetUserCredentialsFromFiles(options, path, NULL));
}

/* libnats reads the file at each connection, so that it can be renewed. But it knows no other
 * encoding or line end, so of such a file it gets a clean copy. */
static int set_creds(struct mr_broker *broker, natsOptions *options, const char *path)
{
    struct mr_contents bytes, text = {0};
    int rc = mr_file_read(path, &bytes);
    if (rc < 0)
        return mr_fail_in(rc, "creds");
    rc = mr_file_read_text(path, &text);
    if (rc < 0)
        rc = mr_fail_in(rc, "creds");
    else if (bytes.size > text.size || memcmp(bytes.data, text.data, bytes.size) != 0)
        rc = copy_creds(broker, options, text);
    else
        rc = check(broker, natsOptions_SetUserCredentialsFromFiles(options, path, NULL));
    free_secret(bytes);
    free_secret(text);
    return rc;
}

static int set_credentials(struct mr_broker *broker, natsOptions *options,
                           const struct mr_spec *spec)
{
    const char *user = mr_spec_value(spec, "user"), *creds;
    int rc = find_file(spec, "creds", &creds);
    if (rc < 0)
        return rc;
    if (!user != !mr_spec_value(spec, "password_file"))
        return mr_fail(MR_EINVAL, "user= and password_file= go together");
    if (!!user + !!creds + !!mr_spec_value(spec, "token_file") > 1)
        return mr_fail(MR_EINVAL, "choose one of creds=, token_file= and user=");
    if (creds)
        return set_creds(broker, options, creds);
    if (!user)
        return set_secret(broker, options, spec, "token_file", NULL);
    char name[1024];
    rc = escape("user", user, name, sizeof name);
    if (rc < 0)
        return rc;
    return set_secret(broker, options, spec, "password_file", name);
}

static int set_tls(const struct mr_broker *broker, natsOptions *options, const struct mr_spec *spec)
{
    const char *authority, *certificate, *key;
    if (find_file(spec, "tls_ca", &authority) < 0 ||
        find_file(spec, "tls_cert", &certificate) < 0 || find_file(spec, "tls_key", &key) < 0)
        return MR_EINVAL;
    if (!certificate != !key)
        return mr_fail(MR_EINVAL, "tls_cert= and tls_key= go together");
    if (!authority && !key)
        return 0;
    natsStatus status = natsOptions_SetSecure(options, true);
    if (status == NATS_OK && authority)
        status = natsOptions_LoadCATrustedCertificates(options, authority);
    if (status == NATS_OK && key)
        status = natsOptions_LoadCertificatesChain(options, certificate, key);
    return status == NATS_OK ? 0 : mr_broker_fail(broker, status, "cannot use the TLS files");
}

/* Without a handler libnats would print. mr_broker_look() finds the errors that matter. */
static void ignore_error(natsConnection *connection, natsSubscription *subscription,
                         natsStatus status, void *context)
{
    (void)connection, (void)subscription, (void)status, (void)context;
}

/* A write blocks while the server reads nothing, and so must end by a stop's deadline. */
static natsStatus set_timeouts_and_name(natsOptions *options, const struct mr_run *run)
{
    uint64_t write_ms = mr_max(run->settings.stop_timeout_ns, 2 * MR_SECOND) / MR_MS;
    natsOptions_SetWriteDeadline(options, (int64_t)write_ms);
    natsOptions_SetTimeout(options, ANSWER_MS);
    natsOptions_SetMaxReconnect(options, -1);
    natsOptions_SetReconnectWait(options, RECONNECT_MS);
    natsOptions_SetPingInterval(options, PING_MS);
    natsOptions_SetErrorHandler(options, ignore_error, NULL);
    return natsOptions_SetName(options, "millrace");
}

/* ---- Opening and closing ---- */

/* libnats has the whole process ignore SIGPIPE when it starts, which is not a library's choice to
 * make. It is never closed, since the application may use it too. */
static int start_library(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static _Atomic pid_t owner;
    if (owner && owner != getpid())
        return mr_fail(MR_ESTATE, "libnats cannot work in a child that was forked after its start");
    pthread_mutex_lock(&mutex);
    natsStatus status = NATS_OK;
    if (!owner) {
        struct sigaction before;
        sigaction(SIGPIPE, NULL, &before);
        status = nats_Open(0);
        sigaction(SIGPIPE, &before, NULL);
    }
    bool is_open = status == NATS_OK || status == NATS_ILLEGAL_STATE; /* by the application */
    if (is_open)
        owner = getpid();
    pthread_mutex_unlock(&mutex);
    return is_open ? 0 : mr_fail(MR_ENOMEM, "no memory or no threads to start libnats");
}

static int connect_with(struct mr_broker *broker, natsOptions *options)
{
    natsStatus status = natsConnection_Connect(&broker->connection, options);
    switch (status) {
    case NATS_OK: return 0;
    case NATS_NO_SERVER:
        return mr_fail(MR_EIO, "no server answers there; check the address, and that it runs");
    case NATS_CONNECTION_AUTH_FAILED:
        return mr_fail(MR_EINVAL, "the server wants other credentials; check creds=, token_file=, "
                                  "or user= and password_file=");
    case NATS_SSL_ERROR:
        return mr_broker_fail(broker, status, "TLS failed; check tls_ca=, tls_cert= and tls_key=");
    default: return mr_broker_fail(broker, status, "cannot connect");
    }
}

static natsStatus open_inbox(struct mr_broker *broker)
{
    natsInbox *inbox;
    natsStatus status = natsInbox_Create(&inbox);
    if (status != NATS_OK)
        return status;
    char subjects[MR_NATS_REPLY_BYTES];
    snprintf(broker->inbox, sizeof broker->inbox, "%s.", inbox);
    snprintf(subjects, sizeof subjects, "%s*", broker->inbox);
    natsInbox_Destroy(inbox);
    status = natsConnection_SubscribeSync(&broker->subscription, broker->connection, subjects);
    if (status != NATS_OK)
        return status;
    /* It gets only what it has asked for, so libnats need drop nothing. */
    return natsSubscription_SetPendingLimits(broker->subscription, -1, -1);
}

static int prepare(struct mr_broker *broker)
{
    jsOptions options;
    jsOptions_Init(&options);
    options.Wait = ANSWER_MS;
    natsStatus status = natsConnection_JetStream(&broker->jetstream, broker->connection, &options);
    if (status == NATS_OK)
        status = natsStatistics_Create(&broker->statistics);
    if (status == NATS_OK)
        status = open_inbox(broker);
    return check(broker, status);
}

static const char *value_or_empty(const struct mr_spec *spec, const char *option)
{
    const char *value = mr_spec_value(spec, option);
    return value ? value : "";
}

int mr_broker_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    struct mr_broker *broker = endpoint->self;
    snprintf(broker->account, sizeof broker->account, "%s,%s,%s,%s", spec->argument,
             value_or_empty(spec, "creds"), value_or_empty(spec, "user"),
             value_or_empty(spec, "tls_cert"));
    natsOptions *options = NULL;
    int rc = start_library();
    if (rc == 0)
        rc = check(broker, natsOptions_Create(&options));
    if (rc == 0)
        rc = check(broker, set_timeouts_and_name(options, endpoint->run));
    if (rc == 0)
        rc = set_servers(broker, options, spec->argument);
    if (rc == 0)
        rc = set_credentials(broker, options, spec);
    if (rc == 0)
        rc = set_tls(broker, options, spec);
    if (rc == 0)
        rc = connect_with(broker, options);
    natsOptions_Destroy(options);
    if (rc < 0)
        return rc;
    endpoint->peers = broker->is_connected = true;
    return prepare(broker);
}

static void *destroy(void *argument)
{
    struct mr_broker *broker = argument;
    natsConnection_Close(broker->connection);
    natsMsg_Destroy(broker->next);
    natsSubscription_Destroy(broker->subscription);
    natsStatistics_Destroy(broker->statistics);
    jsCtx_Destroy(broker->jetstream);
    natsConnection_Destroy(broker->connection);
    return NULL;
}

/* After a start that has failed this is the application's thread, and TLS could raise SIGPIPE. */
static void disconnect(struct mr_broker *broker)
{
    char error[MR_ERROR_BYTES];
    snprintf(error, sizeof error, "%s", mr_last_error());
    pthread_t thread;
    if (mr_thread_start(&thread, "mr-nats", NULL, destroy, broker) == 0) {
        pthread_join(thread, NULL);
        return;
    }
    destroy(broker);
    mr_describe_failure("%s", error);
}

void mr_broker_close(struct mr_broker *broker)
{
    if (broker->connection)
        disconnect(broker);
    if (broker->has_creds_copy)
        close(broker->creds_fd);
}

struct call {
    struct mr_endpoint *endpoint;
    const struct mr_spec *spec;
    int (*step)(struct mr_endpoint *, const struct mr_spec *);
    int rc;
    char error[MR_ERROR_BYTES];
};

static void *make_call(void *argument)
{
    struct call *call = argument;
    call->rc = call->step(call->endpoint, call->spec);
    snprintf(call->error, sizeof call->error, "%s", mr_last_error());
    return NULL;
}

int mr_broker_call_on_thread(struct mr_endpoint *endpoint, const struct mr_spec *spec,
                             int (*step)(struct mr_endpoint *, const struct mr_spec *))
{
    struct call call = {endpoint, spec, step};
    pthread_t thread;
    int rc = mr_thread_start(&thread, "mr-nats", &endpoint->run->settings.cpus, make_call, &call);
    if (rc < 0)
        return rc;
    pthread_join(thread, NULL);
    return call.rc < 0 ? mr_fail(call.rc, "%s", call.error) : 0;
}

/* ---- Running ---- */

static uint64_t count_reconnections(const struct mr_broker *broker)
{
    uint64_t count = broker->reconnections;
    natsConnection_GetStats(broker->connection, broker->statistics);
    natsStatistics_GetCounts(broker->statistics, NULL, NULL, NULL, NULL, &count);
    return count;
}

bool mr_broker_is_unbroken(const struct mr_broker *broker)
{
    return broker->is_connected &&
           natsConnection_Status(broker->connection) == NATS_CONN_STATUS_CONNECTED &&
           count_reconnections(broker) == broker->reconnections;
}

int mr_broker_look(struct mr_endpoint *endpoint)
{
    struct mr_broker *broker = endpoint->self;
    uint64_t now = mr_clock_ns();
    if (now - broker->looked_ns < LOOK_NS)
        return 0;
    broker->looked_ns = now;
    const char *cause = "";
    natsStatus error = natsConnection_GetLastError(broker->connection, &cause);
    natsConnStatus status = natsConnection_Status(broker->connection);
    if (error == NATS_NOT_PERMITTED || status == NATS_CONN_STATUS_CLOSED)
        return mr_fail(MR_EIO, "the server has refused it: %s",
                       *cause ? cause : natsStatus_GetText(error));
    endpoint->peers = broker->is_connected = status == NATS_CONN_STATUS_CONNECTED;
    if (!broker->is_connected) {
        mr_endpoint_set_problem(endpoint, "the server is away");
        return 0;
    }
    uint64_t count = count_reconnections(broker);
    if (count == broker->reconnections)
        return 0;
    broker->reconnections = count;
    mr_endpoint_clear_problem(endpoint);
    mr_endpoint_note(endpoint, "connected again");
    return 1;
}

void mr_broker_name_reply(const struct mr_broker *broker, uint64_t number,
                          char out[MR_NATS_REPLY_BYTES])
{
    snprintf(out, MR_NATS_REPLY_BYTES, "%s%" PRIu64, broker->inbox, number);
}

uint64_t mr_broker_reply_number(const struct mr_broker *broker, const natsMsg *reply)
{
    const char *subject = natsMsg_GetSubject(reply);
    size_t length = strlen(broker->inbox);
    return strncmp(subject, broker->inbox, length) ? 0 : strtoull(subject + length, NULL, 10);
}

/* libnats swallows the notice that nobody listens on a subject, so that is silence here. */
natsMsg *mr_broker_receive(struct mr_broker *broker)
{
    natsMsg *message = broker->next;
    broker->next = NULL;
    while (!message &&
           natsSubscription_NextMsg(&message, broker->subscription, 0) == NATS_NO_RESPONDERS)
        broker->lacks_responder = true;
    if (message)
        broker->lacks_responder = false;
    return message;
}

void mr_broker_wait(struct mr_broker *broker, uint64_t deadline_ns)
{
    uint64_t now = mr_clock_ns(), left_ms = (deadline_ns - mr_min(deadline_ns, now)) / MR_MS;
    int64_t wait_ms = (int64_t)mr_min(left_ms + 1, MAX_WAIT_MS);
    if (!broker->next) {
        natsStatus status = natsSubscription_NextMsg(&broker->next, broker->subscription, wait_ms);
        broker->lacks_responder |= status == NATS_NO_RESPONDERS;
        if (status == NATS_OK || status == NATS_TIMEOUT || status == NATS_NO_RESPONDERS)
            return;
    }
    mr_poll_until(-1, 0, -1, now + (uint64_t)wait_ms * MR_MS);
}

bool mr_nats_matches(const char *filter, const char *subject)
{
    while (*filter && strcmp(filter, ">") != 0) {
        size_t wanted = strcspn(filter, "."), given = strcspn(subject, ".");
        bool is_any = wanted == 1 && *filter == '*';
        if (!is_any && (wanted != given || memcmp(filter, subject, given) != 0))
            return false;
        if (!filter[wanted] || !subject[given])
            return filter[wanted] == subject[given];
        filter += wanted + 1;
        subject += given + 1;
    }
    return true;
}

const char *mr_nats_header(natsMsg *message, const char *name)
{
    const char *value;
    return natsMsgHeader_Get(message, name, &value) == NATS_OK ? value : "";
}

#endif
