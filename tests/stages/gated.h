#ifndef MILLRACE_TESTS_GATED_H
#define MILLRACE_TESTS_GATED_H

#include <stdint.h>

/* A tag with this bit holds the address of a gate, in mapped memory. */
#define GATED_TAG (UINT64_C(1) << 63)

struct gate {
    uint64_t is_open, may_yield; /* the host's */
    uint64_t apart[14];
    uint64_t is_reached; /* the stage's */
};

#endif
