/* The lines of a report. */
#ifndef MILLRACE_STAGES_FLOWS_JSON_H
#define MILLRACE_STAGES_FLOWS_JSON_H

#include <millrace/text.h>

#include "table.h"

#define FLOW_LINE_BYTES 272 /* with the longest addresses and numbers */

MR_FN void json_ipv4(struct mr_text *text, uint64_t word)
{
    for (uint32_t i = 0; i < 4; i++)
        mr_text_number(text, i ? "." : "", word >> (56 - 8 * i) & 255);
}

MR_FN uint32_t ipv6_group(const uint64_t address[2], uint32_t index)
{
    return address[index / 4] >> (48 - 16 * (index % 4)) & 0xffff;
}

MR_FN void json_groups(struct mr_text *text, const uint64_t address[2], uint32_t from, uint32_t to)
{
    for (uint32_t i = from; i < to; i++) {
        if (i > from)
            mr_text_put(text, ':');
        uint32_t group = ipv6_group(address, i);
        for (int shift = 12; shift >= 0; shift -= 4)
            if (group >> shift || shift == 0)
                mr_text_put(text, "0123456789abcdef"[group >> shift & 15]);
    }
}

/* As RFC 5952 has it, "::" stands for the first of the longest runs of two or more zero groups. */
MR_FN void json_ipv6(struct mr_text *text, const uint64_t address[2])
{
    uint32_t longest = 1, gap_at = 8;
    for (uint32_t i = 0, run = 0; i < 8; i++) {
        run = ipv6_group(address, i) ? 0 : run + 1;
        if (run > longest) {
            longest = run;
            gap_at = i + 1 - run;
        }
    }
    json_groups(text, address, 0, gap_at);
    mr_text_add(text, gap_at < 8 ? "::" : "");
    json_groups(text, address, gap_at + longest, 8);
}

MR_FN void json_address(struct mr_text *text, const char *before, uint32_t network,
                        const uint64_t address[2])
{
    mr_text_add(text, before);
    if (network == MR_IPV4)
        json_ipv4(text, address[0]);
    else
        json_ipv6(text, address);
}

MR_FN void json_flow(struct mr_text *text, const struct flow *flow)
{
    const struct tuple *tuple = &flow->tuple;
    json_address(text, "{\"src\":\"", tuple->network, tuple->source);
    json_address(text, "\",\"dst\":\"", tuple->network, tuple->destination);
    mr_text_number(text, "\",\"protocol\":", tuple->protocol);
    if (tuple->has_ports) {
        mr_text_number(text, ",\"src_port\":", tuple->ports >> 16);
        mr_text_number(text, ",\"dst_port\":", tuple->ports & 0xffff);
    } else {
        mr_text_add(text, ",\"src_port\":null,\"dst_port\":null");
    }
    mr_text_number(text, ",\"packets\":", flow->tally.packets);
    mr_text_number(text, ",\"bytes\":", flow->tally.bytes);
    mr_text_number(text, ",\"first_ns\":", ~flow->inverted_first_ns);
    mr_text_number(text, ",\"last_ns\":", flow->last_ns);
    mr_text_put(text, '}');
}

MR_FN void json_tally(struct mr_text *text, const char *name, struct tally tally)
{
    mr_text_add(text, name);
    mr_text_number(text, ":{\"packets\":", tally.packets);
    mr_text_number(text, ",\"bytes\":", tally.bytes);
    mr_text_put(text, '}');
}

MR_FN void json_totals(struct mr_text *text, uint64_t report, uint64_t flows,
                       const struct tally totals[TOTAL_COUNT])
{
    mr_text_number(text, "{\"report\":", report);
    mr_text_number(text, ",\"flows\":", flows);
    json_tally(text, ",\"listed\"", totals[LISTED]);
    json_tally(text, ",\"overflow\"", totals[PAST_MAX]);
    json_tally(text, ",\"not_ip\"", totals[NOT_IP]);
    json_tally(text, ",\"unparsed\"", totals[UNPARSED]);
    mr_text_put(text, '}');
}

#endif
