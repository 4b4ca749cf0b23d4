/* Any bytes must give headers whose places are in order and inside the packet. */
#include <millrace/headers.h>

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint32_t link_types[] = {MR_LINK_NULL, MR_LINK_ETHERNET, MR_LINK_RAW, MR_LINK_SLL,
                                          MR_LINK_SLL2};
    for (size_t i = 0; i < sizeof link_types / sizeof *link_types; i++) {
        struct mr_headers headers = mr_headers_parse((struct mr_bytes){data, size}, link_types[i]);
        if (headers.addresses_at + 2 * headers.address_bytes > headers.transport_at ||
            headers.transport_at > headers.payload_at || headers.payload_at > headers.end ||
            headers.end > size || (headers.has_ports && headers.transport_at + 4 > headers.end))
            abort();
    }
    return 0;
}
