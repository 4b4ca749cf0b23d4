#include "crowd.h"

struct mr_options crowd_options(void)
{
    struct mr_options options = bench_options;
    if (!options.blocks)
        options.blocks = has_gpu() ? 16 : 1;
    return options;
}

void crowd_run(void *(*read)(void *), void *trial, void *(*write)(void *), void *feeds,
               size_t feed_bytes, size_t count)
{
    pthread_t writers[MOST_WRITERS], reader = start_on(READER_CPU, read, trial);
    for (size_t i = 0; i < count; i++)
        writers[i] = start_on(WRITER_CPU + (int)i, write, (char *)feeds + i * feed_bytes);
    for (size_t i = 0; i < count; i++)
        pthread_join(writers[i], NULL);
    pthread_join(reader, NULL);
}
