#include "memory.h"

#include <stdlib.h>

struct mr_holding {
    struct mr_holding *next;
    const struct mr_device *device;
    enum mr_memory kind;
    void *memory;
};

int mr_holdings_add(struct mr_holdings *holdings, const struct mr_device *device,
                    enum mr_memory kind, size_t bytes, void *out)
{
    struct mr_holding *holding = malloc(sizeof *holding);
    if (!holding)
        return mr_fail(MR_ENOMEM, "no memory");
    int rc = device->ops->allocate(device, kind, mr_max(bytes, 16), &holding->memory);
    if (rc < 0) {
        free(holding);
        return rc;
    }
    holding->device = device;
    holding->kind = kind;
    holding->next = holdings->first;
    holdings->first = holding;
    holdings->mapped_bytes += kind == MR_MAPPED ? bytes : 0;
    memcpy(out, &holding->memory, sizeof holding->memory);
    return 0;
}

int mr_holdings_upload(struct mr_holdings *holdings, const struct mr_device *device,
                       const void *from, size_t bytes, void *out)
{
    int rc = mr_holdings_add(holdings, device, MR_ON_DEVICE, mr_padded(bytes), out);
    return rc < 0 || bytes == 0 ? rc
                                : device->ops->upload(device, holdings->first->memory, from, bytes);
}

void mr_holdings_release(struct mr_holdings *holdings)
{
    while (holdings->first) {
        struct mr_holding *holding = holdings->first;
        holdings->first = holding->next;
        holding->device->ops->release(holding->device, holding->kind, holding->memory);
        free(holding);
    }
    holdings->mapped_bytes = 0;
}

void *mr_allocate_lines(size_t bytes)
{
    bytes = (bytes + 127) & ~(size_t)127;
    void *memory = aligned_alloc(128, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}
