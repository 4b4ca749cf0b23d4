/* What the load group sends: messages of which sizes, and how many a second. */
#ifndef MILLRACE_BENCH_TRAFFIC_H
#define MILLRACE_BENCH_TRAFFIC_H

#include <stddef.h>
#include <stdint.h>

#define IMIX 0 /* for bytes: 64, 576 and 1,504 B as 7:4:1 */
#define IMIX_PERIOD 12
#define FLOOD 0 /* for rate: all that the carrier takes */
#define MOST_TRAFFIC_BYTES 65536
#define MOST_POINTS 64

struct traffic {
    uint32_t bytes; /* a multiple of 8 from 16, or IMIX */
    double rate;    /* messages a second, or FLOOD */
};

static inline size_t size_of_message(uint32_t bytes, uint64_t number)
{
    static const uint16_t imix[IMIX_PERIOD] = {64,   576, 64,  64, 576, 64,
                                               1504, 64,  576, 64, 64,  576};
    return bytes == IMIX ? imix[number % IMIX_PERIOD] : bytes;
}

/* Reads a list such as "64@300k,imix@10M,8192@flood" into at most MOST_POINTS points, and returns
 * how many. A wrong list ends the program. */
size_t parse_traffic(const char *list, struct traffic *points);

/* Writes one point in that form. */
void format_traffic(struct traffic traffic, char *text, size_t capacity);

#endif
