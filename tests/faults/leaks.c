#include "leaks.h"

#include <dirent.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define MOST_ENTRIES 4096

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct entry {
    enum resource kind;
    uintptr_t disguised; /* or LeakSanitizer would take it for a reference */
    char **text;
} entries[MOST_ENTRIES];
static int count;

void *resource_add(enum resource kind, void *handle, char **text)
{
    pthread_mutex_lock(&mutex);
    if (count == MOST_ENTRIES)
        abort();
    if (handle)
        entries[count++] = (struct entry){kind, ~(uintptr_t)handle, text};
    pthread_mutex_unlock(&mutex);
    return handle;
}

char **resource_remove(enum resource kind, const void *handle)
{
    char **text = NULL;
    pthread_mutex_lock(&mutex);
    for (int i = count; i--;) {
        if (entries[i].kind == kind && entries[i].disguised == ~(uintptr_t)handle) {
            text = entries[i].text;
            entries[i] = entries[--count];
            break;
        }
    }
    pthread_mutex_unlock(&mutex);
    return text;
}

struct resource_counts count_resources(void)
{
    struct resource_counts held = {0};
    pthread_mutex_lock(&mutex);
    for (int i = 0; i < count; i++)
        held.counts[entries[i].kind]++;
    pthread_mutex_unlock(&mutex);
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        abort();
    while (readdir(folder))
        held.counts[DESCRIPTOR]++;
    closedir(folder);
    return held;
}

const char *leak_since(const struct resource_counts *before)
{
    static const char *const faults[] = {
        [MEMORY] = "memory has leaked",           [STREAM] = "a stream has leaked",
        [MAPPING] = "a mapping has leaked",       [THREAD] = "a thread was not joined",
        [DESCRIPTOR] = "a descriptor has leaked",
    };
    struct resource_counts now = count_resources();
    for (int kind = 0; kind < RESOURCE_KINDS; kind++)
        if (now.counts[kind] != before->counts[kind])
            return faults[kind];
    return NULL;
}
