/* Filters out the packets that come from any address in a list.
 *
 *     millrace run --in pcap:day.pcap --stage custom:blocklist.c,list=blocked.txt \
 *                  --out pcap:rest.pcap
 *
 * Each line is an IPv4 or IPv6 address, perhaps with a /LENGTH. A # begins a comment. */
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(text_file, list, MR_REQUIRED, "the addresses to block")                                      \
    X(table, ranges, "", "made from the list")
#define MR_STAGE_SETUP

#include <millrace/headers.h>

/* An IPv4 address is taken as ::ffff:a.b.c.d. */
struct address {
    uint64_t high, low;
};

struct range {
    struct address first, last;
};

MR_FN bool is_below(struct address a, struct address b)
{
    return a.high < b.high || (a.high == b.high && a.low < b.low);
}

MR_FN struct address address_at(const uint8_t *bytes, uint32_t size)
{
    struct address address = {0, size == 4 ? 0xffffU : 0U};
    for (uint32_t i = 0; i < size; i++) {
        address.high = address.high << 8 | address.low >> 56;
        address.low = address.low << 8 | bytes[i];
    }
    return address;
}

/* The ranges are in order, and do not overlap. */
MR_FN bool is_listed(struct mr_bytes table, struct address address)
{
    const struct range *ranges = (const struct range *)table.data;
    uint64_t begin = 0, end = table.size / sizeof *ranges;
    while (begin < end) {
        uint64_t middle = begin + (end - begin) / 2;
        if (is_below(address, ranges[middle].first))
            end = middle;
        else if (is_below(ranges[middle].last, address))
            begin = middle + 1;
        else
            return true;
    }
    return false;
}

/* What is not IP, such as ARP, passes. A packet whose sender cannot be told does not. */
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes packet = mr_input(call);
    struct mr_headers headers = mr_headers_parse(packet, mr_link_type(call, MR_LINK_ETHERNET));
    if (headers.network == MR_NOT_IP)
        return MR_PASS;
    if (headers.network == MR_UNPARSED)
        return MR_FILTER;
    struct address sender = address_at(packet.data + headers.addresses_at, headers.address_bytes);
    return is_listed(mr_option(call, ranges), sender) ? MR_FILTER : MR_PASS;
}

#ifndef __CUDACC__
#include <arpa/inet.h>
#include <stdlib.h>

/* It changes `text`. */
static bool parse_range(char *text, struct range *out)
{
    uint8_t first[16], last[16];
    uint32_t size = strchr(text, ':') ? 16 : 4;
    unsigned long length = 8 * size;
    char *slash = strchr(text, '/'), *end;
    if (slash) {
        *slash = '\0';
        length = strtoul(slash + 1, &end, 10);
        if (end == slash + 1 || *end || length > 8 * size)
            return false;
    }
    if (inet_pton(size == 4 ? AF_INET : AF_INET6, text, first) != 1)
        return false;
    for (uint32_t i = 0; i < size; i++) {
        uint8_t free_bits = 255 >> mr_min(length, 8);
        length -= mr_min(length, 8);
        last[i] = first[i] | free_bits;
        first[i] &= (uint8_t)~free_bits;
    }
    *out = (struct range){address_at(first, size), address_at(last, size)};
    return true;
}

static int compare(const void *a, const void *b)
{
    struct address one = ((const struct range *)a)->first, other = ((const struct range *)b)->first;
    return is_below(other, one) - is_below(one, other);
}

/* Returns how many are left. */
static size_t merge(struct range *ranges, size_t count)
{
    size_t kept = 0;
    qsort(ranges, count, sizeof *ranges, compare);
    for (size_t i = 0; i < count; i++) {
        if (kept == 0 || is_below(ranges[kept - 1].last, ranges[i].first))
            ranges[kept++] = ranges[i];
        else if (is_below(ranges[kept - 1].last, ranges[i].last))
            ranges[kept - 1].last = ranges[i].last;
    }
    return kept;
}

/* Runs at each update too, so a list with a mistake leaves the old one in force. */
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    const struct mr_bytes list = options->list;
    size_t lines = 0, count = 0;
    for (uint64_t i = 0; i < list.size; i++)
        lines += list.data[i] == '\n';
    struct range *ranges = setup->allocate(setup, (lines + 1) * sizeof *ranges);
    char *text = setup->allocate(setup, list.size + 1);
    if (!ranges || !text)
        return setup->fail(setup, "no memory for the list");
    if (list.size)
        memcpy(text, list.data, list.size);
    for (size_t line = 1; line <= lines; line++) {
        char *words = strsep(&text, "\n"), *rest;
        char *word = strtok_r(strsep(&words, "#"), " \t", &rest);
        if (word && (strtok_r(NULL, " \t", &rest) || !parse_range(word, &ranges[count++])))
            return setup->fail(setup, "line %zu of the list is not an address or a prefix", line);
    }
    options->ranges = (struct mr_bytes){(uint8_t *)ranges, merge(ranges, count) * sizeof *ranges};
    return 0;
}
#endif
