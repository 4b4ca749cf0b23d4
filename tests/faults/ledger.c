#include "ledger.h"

#include <dirent.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define MOST_ENTRIES 4096

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct entry {
    enum holding kind;
    uintptr_t disguised; /* or LeakSanitizer would take it for a reference */
    char **text;
} entries[MOST_ENTRIES];
static int count;

void *ledger_add(enum holding kind, void *handle, char **text)
{
    pthread_mutex_lock(&mutex);
    if (count == MOST_ENTRIES)
        abort();
    if (handle)
        entries[count++] = (struct entry){kind, ~(uintptr_t)handle, text};
    pthread_mutex_unlock(&mutex);
    return handle;
}

char **ledger_remove(enum holding kind, const void *handle)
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

struct stock take_stock(void)
{
    struct stock stock = {0};
    pthread_mutex_lock(&mutex);
    for (int i = 0; i < count; i++)
        stock.counts[entries[i].kind]++;
    pthread_mutex_unlock(&mutex);
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        abort();
    while (readdir(folder))
        stock.counts[DESCRIPTOR]++;
    closedir(folder);
    return stock;
}

const char *leak_since(const struct stock *before)
{
    static const char *const faults[] = {
        [MEMORY] = "memory has leaked",           [STREAM] = "a stream has leaked",
        [MAPPING] = "a mapping has leaked",       [THREAD] = "a thread was not joined",
        [DESCRIPTOR] = "a descriptor has leaked",
    };
    struct stock now = take_stock();
    for (int kind = 0; kind < HOLDINGS; kind++)
        if (now.counts[kind] != before->counts[kind])
            return faults[kind];
    return NULL;
}
