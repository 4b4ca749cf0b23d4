/* What the product holds, so that a leak shows in the run that causes it. */
#ifndef MILLRACE_TESTS_FAULTS_LEAKS_H
#define MILLRACE_TESTS_FAULTS_LEAKS_H

enum resource { MEMORY, STREAM, MAPPING, THREAD, DESCRIPTOR, RESOURCE_KINDS };

struct resource_counts {
    int counts[RESOURCE_KINDS];
};

struct resource_counts count_resources(void);

/* Says what has leaked, or returns NULL. */
const char *leak_since(const struct resource_counts *before);

/* Returns `handle`, which may be NULL. `text` is where a stream leaves memory once it is closed. */
void *resource_add(enum resource kind, void *handle, char **text);

/* Returns its `text`. What a library allocated for itself was never added, and is passed over. */
char **resource_remove(enum resource kind, const void *handle);

#endif
