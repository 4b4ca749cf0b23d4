/* Attaches a client, as a program does before it launches a kernel of its own. */
#include <millrace/millrace.h>

#include <stdio.h>

int main(void)
{
    mr_pipeline *pipeline = NULL;
    mr_client *client;
    struct mr_mailbox *mailbox;
    int failed = mr_pipeline_create(&pipeline, NULL) < 0 ||
                 mr_client_open(pipeline, 64, &client) < 0 || mr_pipeline_start(pipeline) < 0 ||
                 mr_client_attach(client, &mailbox) < 0;
    if (failed)
        fprintf(stderr, "%s\n", mr_last_error());
    else
        mr_client_detach(client);
    mr_pipeline_destroy(pipeline);
    return failed;
}
