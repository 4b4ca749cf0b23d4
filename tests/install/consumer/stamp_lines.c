/* Runs standard input through the stage that is linked in. */
#include <millrace/millrace.h>

#include <stdio.h>

extern const struct mr_stage mr_stage_stamp;

int main(void)
{
    mr_pipeline *pipeline = NULL;
    int failed = mr_pipeline_create(&pipeline, NULL) < 0 ||
                 mr_stage_register(pipeline, &mr_stage_stamp) < 0 ||
                 mr_source_open(pipeline, "lines:-") < 0 || mr_stage_add(pipeline, "stamp") < 0 ||
                 mr_sink_open(pipeline, "lines:-") < 0 || mr_pipeline_start(pipeline) < 0 ||
                 mr_pipeline_wait(pipeline, MR_FOREVER) < 0;
    if (failed)
        fprintf(stderr, "%s\n", mr_last_error());
    mr_pipeline_destroy(pipeline);
    return failed;
}
