/* millrace top: asks a run for its /status, again and again. */
#include "address.h"
#include "cli.h"
#include "status.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#define FIRST_US 500000
#define PERIOD_US 1000000
#define PATIENCE_S 5
#define MOST_BYTES (16U << 20)

/* Returns the socket, or -1 with errno set. */
static int ask(const struct addrinfo *address)
{
    /* With version 1.0 the answer is not chunked, and ends with the connection. */
    static const char request[] = "GET /status HTTP/1.0\r\n\r\n";
    const struct timeval patience = {PATIENCE_S, 0};
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0 &&
                   connect(fd, address->ai_addr, address->ai_addrlen) == 0 &&
                   send(fd, request, sizeof request - 1, MSG_NOSIGNAL) >= 0))
        return fd;
    return discard_socket(fd);
}

/* Reads to the end, and closes. Returns 0 or an errno. */
static int receive(int fd, char *answer)
{
    size_t size = 0;
    ssize_t got;
    while ((got = read(fd, answer + size, MOST_BYTES - 1 - size)) > 0 || (got && errno == EINTR))
        size += got > 0 ? (size_t)got : 0;
    int error = got < 0 ? errno : 0;
    answer[size] = '\0';
    close(fd);
    return error || size ? error : ECONNRESET;
}

/* jansson's parser can abort after a failed allocation, and top has nothing to save. */
static void *allocate_or_exit(size_t size)
{
    void *memory = malloc(size);
    if (memory)
        return memory;
    say("top: no memory for the status");
    _exit(FAILED);
}

static json_t *parse(const char *name, const char *answer)
{
    const char *body = strstr(answer, "\r\n\r\n");
    json_t *status = body ? json_loads(body, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    bool is_ours = json_is_array(json_object_get(status, "latency_buckets"));
    if (is_ours && number_at(status, "version") == STATUS_VERSION)
        return status;
    if (is_ours)
        say("top: %s has a status of version %.0f, and this release reads %d", name,
            number_at(status, "version"), STATUS_VERSION);
    else if (body && strcmp(body, "\r\n\r\nstarting\n") == 0)
        say("top: the run on %s is still starting", name);
    else
        say("top: what answers on %s is not a millrace run with --metrics", name);
    json_decref(status);
    return NULL;
}

/* Says why if it returns NULL. */
static json_t *fetch(const char *name, const struct addrinfo *addresses)
{
    static char answer[MOST_BYTES];
    int fd = -1;
    for (const struct addrinfo *each = addresses; each && fd < 0; each = each->ai_next)
        fd = ask(each);
    int error = fd < 0 ? errno : receive(fd, answer);
    if (fd >= 0 && !error)
        return parse(name, answer);
    say("top: no answer from %s: %s", name,
        strerror(error == EAGAIN || error == EINPROGRESS ? ETIMEDOUT : error));
    return NULL;
}

/* Draws over the last screen. Scrolling would spoil that, so rows past the bottom are left out. */
static void draw(const char *screen, struct winsize size)
{
    fputs("\033[H", stdout);
    for (unsigned row = 1; *screen && row != size.ws_row; row++) {
        for (unsigned column = 0; *screen && *screen != '\n'; screen++) {
            column += (*screen & 0xc0) != 0x80;
            if (column == size.ws_col)
                break;
            putchar(*screen);
        }
        screen += *screen == '\n';
        fputs("\033[K\n", stdout);
    }
    fputs("\033[J", stdout);
}

static bool show(const json_t *before, const json_t *now, bool is_once)
{
    const char *terminal = getenv("TERM");
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    window.ws_col = window.ws_col > 1 ? window.ws_col : USHRT_MAX;
    char *screen = NULL;
    size_t size;
    FILE *to = open_memstream(&screen, &size);
    if (to)
        write_screen(to, before, now, window.ws_col);
    bool is_made = to && fclose(to) == 0 && screen;
    if (is_made && !is_once && isatty(STDOUT_FILENO) && !(terminal && !strcmp(terminal, "dumb")))
        draw(screen, window);
    else if (is_made)
        printf("%s%s", screen, is_once ? "" : "\n");
    free(screen);
    if (is_made && fflush(stdout) == 0)
        return true;
    say("top: cannot write: %s", strerror(errno));
    return false;
}

/* Waits, and returns whether the user has asked to quit. A terminal hands over single keys only
 * meanwhile, Ctrl-C among them, so that nothing else has to put it back as it was. */
static bool await_quit(int microseconds)
{
    struct termios cooked;
    if (tcgetpgrp(STDIN_FILENO) != getpgrp() || tcgetattr(STDIN_FILENO, &cooked) < 0) {
        usleep((useconds_t)microseconds);
        return false;
    }
    struct termios raw = cooked;
    raw.c_lflag &= ~(tcflag_t)(ICANON | ECHO | ISIG);
    raw.c_cc[VMIN] = 0;
    raw.c_cc[VTIME] = (cc_t)(microseconds / 100000);
    cc_t key = 0;
    tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    bool has_key = read(STDIN_FILENO, &key, 1) == 1;
    tcsetattr(STDIN_FILENO, TCSANOW, &cooked);
    if (has_key && key == cooked.c_cc[VINTR])
        raise(SIGINT);
    if (has_key && key == cooked.c_cc[VSUSP])
        raise(SIGTSTP);
    return key == 'q';
}

static enum status watch(const char *name, const struct addrinfo *addresses, bool is_once)
{
    json_t *now = fetch(name, addresses);
    bool is_well = now;
    for (bool is_first = true; is_well && (is_first || !is_once); is_first = false) {
        if (is_once)
            usleep(FIRST_US);
        else if (await_quit(is_first ? FIRST_US : PERIOD_US))
            break;
        json_t *before = now;
        now = fetch(name, addresses);
        is_well = now && show(before, now, is_once);
        json_decref(before);
    }
    json_decref(now);
    return is_well ? CLEAN : FAILED;
}

/* The HOST:PORT of a URL, such as that of a run's metrics. */
static struct addrinfo *resolve_url(const char *url)
{
    if (strncmp(url, "http://", strlen("http://")) != 0)
        return resolve("top", url);
    const char *host = url + strlen("http://");
    int size = (int)strcspn(host, "/?#");
    const char *colon = memrchr(host, ':', (size_t)size);
    char address[NI_MAXHOST + 8];
    snprintf(address, sizeof address, "%.*s%s", size, host,
             colon && host[size - 1] != ']' ? "" : ":80");
    return resolve("top", address);
}

enum status top(int argc, char **argv)
{
    const char *name = NULL;
    bool is_once = false;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0) {
            print_help(stdout);
            return flush_output();
        }
        if (strcmp(argv[i], "--once") == 0) {
            is_once = true;
        } else if (name || argv[i][0] == '-') {
            say("top: '%s' is not expected; write millrace top HOST:PORT [--once]", argv[i]);
            return WRONG_CALL;
        } else {
            name = argv[i];
        }
    }
    if (!name) {
        say("top: give the HOST:PORT that the run has in --metrics");
        return WRONG_CALL;
    }
    struct addrinfo *addresses = resolve_url(name);
    if (!addresses)
        return WRONG_CALL;
    json_set_alloc_funcs(allocate_or_exit, free);
    enum status status = watch(name, addresses, is_once);
    freeaddrinfo(addresses);
    return status;
}
