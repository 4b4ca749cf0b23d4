/* What the asker stage is told to do, ahead of the request's bytes, and what it reports. */
#ifndef MILLRACE_TESTS_ASKER_H
#define MILLRACE_TESTS_ASKER_H

#include <millrace/client.h>

struct errand {
    struct mr_mailbox *mailbox;
    uint64_t tag, timeout_ns;
    uint32_t times; /* 0: only awaits */
    uint32_t unused;
};

/* The bytes of all the last answer's parts follow it. */
struct report {
    int32_t rc;
    uint32_t answers, status, word, part_count, last_size;
};

#endif
