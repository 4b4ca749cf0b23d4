/* The made-up log that the demo's publisher sends, and from which its subscriber knows what to
 * expect. */
#ifndef MILLRACE_EXAMPLES_DEMO_LOG_H
#define MILLRACE_EXAMPLES_DEMO_LOG_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#define LOG_TOPIC "logs"
#define LOG_LINES 100000U
#define LOG_LINE_BYTES 128
#define PATIENCE_MS 60000

static inline size_t log_line(unsigned number, char line[LOG_LINE_BYTES])
{
    const char *event = "INFO  served";
    if (number % 1000 == 999)
        event = "ERROR lost";
    else if (number % 97 == 96)
        event = "WARN  retried";
    return (size_t)snprintf(line, LOG_LINE_BYTES, "node%u %s request %u", number % 7, event,
                            number);
}

static inline void require(bool holds, const char *action)
{
    if (!holds) {
        fprintf(stderr, "cannot %s: %s\n", action, zmq_strerror(zmq_errno()));
        exit(1);
    }
}

static inline void set_option(void *socket, int option, int value)
{
    require(zmq_setsockopt(socket, option, &value, sizeof value) == 0, "set a socket option");
}

#endif
