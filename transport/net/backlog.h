/* A stream of messages that several peers read, each at its own offset. It is kept in pages that
 * hold whole messages and never move, so a transfer can point into one while more is added. */
#ifndef MILLRACE_TRANSPORT_BACKLOG_H
#define MILLRACE_TRANSPORT_BACKLOG_H

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

/* A place between two messages. */
struct mr_backlog_mark {
    uint64_t offset, messages; /* the bytes and the messages before it */
};

/* Start it zeroed. */
struct mr_backlog {
    struct mr_backlog_page *oldest, *newest, *spare;
    struct mr_backlog_mark end;
};

/* Returns where to write a message of `size` bytes, which is not 0; or NULL for want of memory. */
uint8_t *mr_backlog_add(struct mr_backlog *backlog, size_t size);

/* The bytes from `offset`, which is before the end, to the end of their page. */
struct iovec mr_backlog_bytes(const struct mr_backlog *backlog, uint64_t offset);

/* The last mark that is not past `offset`. */
struct mr_backlog_mark mr_backlog_mark(const struct mr_backlog *backlog, uint64_t offset);

/* The first mark that is not before `offset`. */
struct mr_backlog_mark mr_backlog_next_mark(const struct mr_backlog *backlog, uint64_t offset);

/* Frees the pages that end by `offset`. Nothing before it may be asked for again. */
void mr_backlog_trim(struct mr_backlog *backlog, uint64_t offset);

void mr_backlog_free(struct mr_backlog *backlog);

#endif
