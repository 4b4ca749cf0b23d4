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

/* Its operations serve such a source too. */
extern const struct mr_kind mr_pull_source;

/* After its open has succeeded. The source then owns the translator. */
void mr_pull_translate(struct mr_endpoint *endpoint, struct mr_translator *translator);

/* Returns how many of the first it has written, refused or dropped, which may be 0. */
size_t mr_pull_write(struct mr_endpoint *endpoint, const struct mr_message *messages, size_t count,
                     int timeout_ms);

#endif
