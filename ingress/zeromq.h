/* For a source that receives as pull: does, and makes messages of its own from what comes. */
#ifndef MILLRACE_INGRESS_ZEROMQ_H
#define MILLRACE_INGRESS_ZEROMQ_H

#include <runtime/endpoint/endpoint.h>

struct mr_translator {
    /* Does for what has come what mr_pull_write() does. The rest is offered again. */
    size_t (*write)(struct mr_translator *translator, const struct mr_message *messages,
                    size_t count, int timeout_ms);
    void (*close)(struct mr_translator *translator);
};

/* The operations of pull: and sub:, which serve such a source too. */
int mr_pull_open(struct mr_endpoint *endpoint, const struct mr_spec *spec);
void mr_pull_close(struct mr_endpoint *endpoint);
void mr_pull_wait(struct mr_endpoint *endpoint, int stop_fd, uint64_t deadline_ns);
const char *mr_pull_absence(struct mr_endpoint *endpoint);
int mr_pull_read(struct mr_endpoint *endpoint);
void mr_pull_interrupt(struct mr_endpoint *endpoint, bool was_quiet);

/* After its open has succeeded. The source then owns the translator. */
void mr_pull_translate(struct mr_endpoint *endpoint, struct mr_translator *translator);

/* Returns how many of the first it has written, refused or dropped, which may be 0. */
size_t mr_pull_write(struct mr_endpoint *endpoint, const struct mr_message *messages, size_t count,
                     int timeout_ms);

#endif
