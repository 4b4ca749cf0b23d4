/* Stands in for the compiler in a build that has no protobuf-c. */
#include "../program.h"

int mr_model_compile(struct mr_setup *setup, const struct model_request *request,
                     struct model *model)
{
    (void)request;
    (void)model;
    return setup->fail(setup, "this build has no protobuf-c; install libprotobuf-c-dev and "
                              "protobuf-c-compiler, and build again");
}
