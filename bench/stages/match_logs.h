/* Seeded log lines, and a block list to look for in them. */
#ifndef MILLRACE_BENCH_MATCH_LOGS_H
#define MILLRACE_BENCH_MATCH_LOGS_H

#include "peers.h"

#define LITERAL_COUNT 10000
#define LITERAL_BYTES 96

struct logs {
    struct corpus lines;
    char literals[LITERAL_COUNT][LITERAL_BYTES];
};

struct logs *logs_make(void);
void logs_free(struct logs *logs);

#endif
