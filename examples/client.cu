/* A kernel that asks a pipeline as it runs. One thread walks a chain of checksums, in which each
 * request is the answer to the one before: client examples/stages/checksum.c */
#include <millrace/client.h>

#include <stdio.h>
#include <stdlib.h>

#define STEPS 1000
#define PATIENCE_NS 1000000000

struct chain {
    char text[9];
    int steps, rc;
};

__global__ void walk(struct mr_mailbox *mailbox, struct chain *chain)
{
    for (; chain->steps < STEPS; chain->steps++) {
        struct mr_answer answer;
        chain->rc = mr_ask(mailbox, chain->text, 8, chain->steps, PATIENCE_NS, &answer);
        if (chain->rc < 0 || answer.size != 8)
            return;
        memcpy(chain->text, answer.data, 8);
    }
}

static void require(bool is_met, const char *complaint)
{
    if (!is_met) {
        fprintf(stderr, "client: %s\n", complaint);
        exit(1);
    }
}

static void check(int rc)
{
    require(rc >= 0, mr_last_error());
}

static void check(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

int main(int argc, char **argv)
{
    char stage[4096];
    snprintf(stage, sizeof stage, "custom:%s", argc > 1 ? argv[1] : "stages/checksum.c");
    struct mr_options options = {sizeof options, MR_BACKEND_CUDA};
    mr_pipeline *pipeline;
    mr_client *client;
    check(mr_pipeline_create(&pipeline, &options));
    check(mr_client_open(pipeline, 8, &client));
    check(mr_stage_add(pipeline, stage));
    check(mr_pipeline_start(pipeline));

    struct chain chain = {"millrace"}, *on_device;
    struct mr_mailbox *mailbox;
    check(cudaMalloc(&on_device, sizeof chain));
    check(cudaMemcpy(on_device, &chain, sizeof chain, cudaMemcpyHostToDevice));
    check(mr_client_attach(client, &mailbox));
    walk<<<1, 1>>>(mailbox, on_device);
    check(cudaGetLastError());
    check(cudaMemcpy(&chain, on_device, sizeof chain, cudaMemcpyDeviceToHost));
    mr_client_detach(client);

    printf("%s after %d steps\n", chain.text, chain.steps);
    require(chain.steps == STEPS, chain.rc == MR_EAGAIN ? "no answer in time" : "a bad answer");
    mr_pipeline_destroy(pipeline);
    check(cudaFree(on_device));
    return 0;
}
