/* An ordinary ZeroMQ publisher, which knows nothing of Millrace: demo_publisher ENDPOINT */
#include "log.h"

#include <string.h>

int main(int argc, char **argv)
{
    if (argc != 2) {
        fputs("usage: demo_publisher ENDPOINT\n", stderr);
        return 2;
    }
    /* An XPUB shows when the subscriber has come, so nothing is published into the void. */
    void *context = zmq_ctx_new(), *socket = zmq_socket(context, ZMQ_XPUB);
    set_option(socket, ZMQ_SNDHWM, 0);
    set_option(socket, ZMQ_RCVTIMEO, PATIENCE_MS);
    require(zmq_bind(socket, argv[1]) == 0, "bind");
    char line[LOG_LINE_BYTES];
    require(zmq_recv(socket, line, sizeof line, 0) >= 0, "find a subscriber");

    for (unsigned number = 0; number < LOG_LINES; number++)
        require(zmq_send(socket, LOG_TOPIC, strlen(LOG_TOPIC), ZMQ_SNDMORE) >= 0 &&
                    zmq_send(socket, line, log_line(number, line), 0) >= 0,
                "publish");
    printf("publisher: sent %u lines\n", LOG_LINES);
    fflush(stdout);

    /* Closing can lose the last lines, so it stays until the subscriber has left. */
    require(zmq_recv(socket, line, sizeof line, 0) >= 0, "see the subscriber leave");
    zmq_close(socket);
    return zmq_ctx_term(context) != 0;
}
