#include "traffic.h"

#include "common/bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_BYTES 16 /* for the two stamps */
#define LEAST_RATE 100
#define MOST_RATE 1e9

static uint32_t parse_bytes(const char *text)
{
    if (strcmp(text, "imix") == 0)
        return IMIX;
    char *end;
    long bytes = strtol(text, &end, 10);
    if (*end || bytes < LEAST_BYTES || bytes > MOST_TRAFFIC_BYTES || bytes % 8)
        die("--points has the size '%s', which is not imix or a multiple of 8 from %d to %d", text,
            LEAST_BYTES, MOST_TRAFFIC_BYTES);
    return (uint32_t)bytes;
}

static double parse_rate(const char *text)
{
    if (strcmp(text, "flood") == 0)
        return FLOOD;
    char *unit;
    double rate = strtod(text, &unit);
    if (strcmp(unit, "k") == 0)
        rate *= 1e3;
    else if (strcmp(unit, "M") == 0)
        rate *= 1e6;
    else if (*unit)
        rate = 0;
    if (!(rate >= LEAST_RATE && rate <= MOST_RATE))
        die("--points has the rate '%s', which is not flood or from %d to %gM", text, LEAST_RATE,
            MOST_RATE / 1e6);
    return rate;
}

size_t parse_traffic(const char *list, struct traffic *points)
{
    char *copy = strdup(list), *rest = copy;
    if (!copy)
        die("no memory");
    size_t count = 0;
    for (char *rate; (rate = strsep(&rest, ",")); count++) {
        const char *bytes = strsep(&rate, "@");
        if (!rate)
            die("--points has '%s', which is not SIZE@RATE, such as 64@1M", bytes);
        if (count == MOST_POINTS)
            die("--points has more than %d points", MOST_POINTS);
        points[count].bytes = parse_bytes(bytes);
        points[count].rate = parse_rate(rate);
    }
    free(copy);
    return count;
}

void format_traffic(struct traffic traffic, char *text, size_t capacity)
{
    char bytes[16] = "imix";
    if (traffic.bytes != IMIX)
        snprintf(bytes, sizeof bytes, "%u", traffic.bytes);
    if (traffic.rate == FLOOD)
        snprintf(text, capacity, "%s@flood", bytes);
    else if (traffic.rate >= 1e6)
        snprintf(text, capacity, "%s@%gM", bytes, traffic.rate / 1e6);
    else
        snprintf(text, capacity, "%s@%gk", bytes, traffic.rate / 1e3);
}
