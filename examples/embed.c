/* Filters a few lines through a pipeline inside this program: embed PATTERN_FILE */
#include <millrace/millrace.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int check(int rc)
{
    if (rc < 0 && rc != MR_ECLOSED) {
        fprintf(stderr, "embed: %s\n", mr_last_error());
        exit(1);
    }
    return rc;
}

int main(int argc, char **argv)
{
    const char *lines[] = {"INFO started", "ERROR disk on fire", "INFO idle", "WARN too warm"};
    char stage[4096];
    snprintf(stage, sizeof stage, "match:%s", argc > 1 ? argv[1] : "patterns.txt");

    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
    check(mr_pipeline_create(&pipeline, NULL));
    check(mr_writer_open(pipeline, &writer));
    check(mr_stage_add(pipeline, stage));
    check(mr_reader_open(pipeline, MR_READ_OUTPUTS, &reader));
    check(mr_pipeline_start(pipeline));

    /* These fit in the ring. For a longer stream, read on another thread, or see epoll.c. */
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        check(mr_writer_send(writer, lines[i], strlen(lines[i]), MR_FOREVER));
    mr_writer_close(writer);

    struct mr_message result;
    while (check(mr_reader_borrow(reader, &result, 1, MR_FOREVER)) > 0) {
        printf("%.*s\n", (int)result.size, (const char *)result.data);
        mr_reader_release(reader);
    }
    mr_pipeline_destroy(pipeline);
    return 0;
}
