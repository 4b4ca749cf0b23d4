/* The compiler's memory, and the budget that keeps a small file from taking long or much. */
#include "compiler.h"

#include <stdlib.h>

#define BYTES_FOR_EACH_BYTE 32

struct allocation {
    struct allocation *next, **link; /* the pointer that leads to it */
};

void mr_onnx_earn(struct compiler *c, uint64_t file_bytes)
{
    c->budget_bytes += BYTES_FOR_EACH_BYTE * file_bytes;
}

void mr_onnx_spend(struct compiler *c, uint64_t bytes)
{
    if (bytes > c->budget_bytes)
        mr_onnx_fail(c,
                     "loading it would take more memory than the limit, which is 256 MiB and %d "
                     "times its size",
                     BYTES_FOR_EACH_BYTE);
    c->budget_bytes -= bytes;
}

void *mr_onnx_allocate(struct compiler *c, uint64_t count, size_t size)
{
    uint64_t bytes = sizeof(struct allocation) + mr_min(count, UINT64_C(1) << 48) * size;
    mr_onnx_spend(c, bytes);
    struct allocation *allocation = calloc(1, bytes);
    if (!allocation)
        mr_onnx_fail(c, "no memory for the model");
    *allocation = (struct allocation){c->allocations, &c->allocations};
    if (allocation->next)
        allocation->next->link = &allocation->next;
    c->allocations = allocation;
    return allocation + 1;
}

void mr_onnx_release(void *memory)
{
    if (!memory)
        return;
    struct allocation *allocation = (struct allocation *)memory - 1;
    *allocation->link = allocation->next;
    if (allocation->next)
        allocation->next->link = allocation->link;
    free(allocation);
}

void mr_onnx_release_all(struct compiler *c)
{
    while (c->allocations) {
        struct allocation *allocation = c->allocations;
        c->allocations = allocation->next;
        free(allocation);
    }
}
