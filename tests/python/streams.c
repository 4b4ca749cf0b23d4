/* Preloaded as libcuda.so.1, this has the cpu back end pass for cuda, and prints the streams that
 * the package names. It shows what is asked of the library and the driver, not what a GPU does. */
#include <stdio.h>

const char *mr_pipeline_backend(const void *pipeline)
{
    (void)pipeline;
    return "cuda";
}

int mr_reader_release_after(void *reader, unsigned borrows, void *stream)
{
    (void)reader;
    printf("release %u after %zu\n", borrows, (size_t)stream);
    return fflush(stdout);
}

int cuStreamSynchronize(void *stream)
{
    printf("wait for %zu\n", (size_t)stream);
    return fflush(stdout);
}
