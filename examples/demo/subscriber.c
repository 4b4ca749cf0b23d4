/* An ordinary ZeroMQ subscriber, which checks that it gets exactly the log's warnings and errors:
 * demo_subscriber ENDPOINT */
#include "log.h"

#include <string.h>

#define LINES_SHOWN 5

static void expect(void *socket, const char *wanted)
{
    char part[LOG_LINE_BYTES] = "";
    require(zmq_recv(socket, part, sizeof part - 1, 0) >= 0, "receive");
    if (strcmp(part, wanted) != 0) {
        fprintf(stderr, "subscriber: got '%s' in place of '%s'\n", part, wanted);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: demo_subscriber ENDPOINT\n", stderr);
        return 2;
    }
    void *context = zmq_ctx_new(), *socket = zmq_socket(context, ZMQ_SUB);
    set_option(socket, ZMQ_RCVTIMEO, PATIENCE_MS);
    require(zmq_setsockopt(socket, ZMQ_SUBSCRIBE, LOG_TOPIC, strlen(LOG_TOPIC)) == 0, "subscribe");
    require(zmq_connect(socket, argv[1]) == 0, "connect");

    unsigned count = 0;
    for (unsigned number = 0; number < LOG_LINES; number++) {
        char line[LOG_LINE_BYTES];
        log_line(number, line);
        if (!strstr(line, "ERROR") && !strstr(line, "WARN"))
            continue;
        expect(socket, LOG_TOPIC);
        expect(socket, line);
        if (count++ < LINES_SHOWN)
            printf("subscriber: %s\n", line);
    }
    printf("subscriber: got all %u warnings and errors, in order, and nothing else\n", count);
    zmq_close(socket);
    return zmq_ctx_term(context) != 0;
}
