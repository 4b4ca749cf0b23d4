/* What the product holds, so that a leak shows in the run that causes it. */
#ifndef MILLRACE_TESTS_FAULTS_LEDGER_H
#define MILLRACE_TESTS_FAULTS_LEDGER_H

enum holding { MEMORY, STREAM, MAPPING, THREAD, DESCRIPTOR, HOLDINGS };

struct stock {
    int counts[HOLDINGS];
};

struct stock take_stock(void);

/* Says what has leaked, or returns NULL. */
const char *leak_since(const struct stock *before);

/* Returns `handle`, which may be NULL. `text` is where a stream leaves memory once it is closed. */
void *ledger_add(enum holding kind, void *handle, char **text);

/* Returns its `text`. What a library allocated for itself was never added, and is passed over. */
char **ledger_remove(enum holding kind, const void *handle);

#endif
