/* One message is one line, so that no sender can forge a second. */
#ifndef MILLRACE_EGRESS_LINE_H
#define MILLRACE_EGRESS_LINE_H

#include <runtime/endpoint/settlement.h>

#include <stdbool.h>
#include <string.h>

struct mr_line {
    struct mr_part text;
    size_t escapes; /* the newlines in the text that are written as a backslash and an n */
};

/* A final newline is not doubled, and inner ones are escaped. A verbatim line keeps every byte. */
static inline struct mr_line mr_line_of(struct mr_part part, bool is_verbatim)
{
    struct mr_line line = {part, 0};
    if (is_verbatim || part.size == 0)
        return line;
    const char *at = part.data, *end = at + part.size;
    if (end[-1] == '\n') {
        line.text.size--;
        end--;
    }
    for (; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        line.escapes++;
    return line;
}

/* With the newline that ends it. */
static inline size_t mr_line_bytes(struct mr_line line)
{
    return line.text.size + line.escapes + 1;
}

/* Fills mr_line_bytes(). */
static inline void mr_line_write(struct mr_line line, uint8_t *to)
{
    const char *at = line.text.data, *end = at + line.text.size;
    for (size_t i = 0; i < line.escapes; i++) {
        const char *newline = memchr(at, '\n', (size_t)(end - at));
        to = mempcpy(to, at, (size_t)(newline - at));
        *to++ = '\\';
        *to++ = 'n';
        at = newline + 1;
    }
    to = mempcpy(to, at, (size_t)(end - at));
    *to = '\n';
}

/* Fails if the sink is known to get packets. `remedy` says what the user can do instead. */
int mr_lines_refuse_packets(const struct mr_endpoint *sink, const char *remedy);

/* The same for one message, since a recording or a writer does not say beforehand what it holds.
 * Returns whether it has rejected the message. */
bool mr_lines_reject_packet(struct mr_endpoint *sink, const struct mr_message *message,
                            struct mr_part part, const char *remedy);

#endif
