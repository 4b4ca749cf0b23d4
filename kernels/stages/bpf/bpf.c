/* bpf:EXPRESSION keeps the packets that tcpdump would. */
#define MR_STAGE_HELP "keeps the packets that an expression in tcpdump's language selects"
#define MR_STAGE_OUTPUTS 0
#define MR_STAGE_SETUP
#define MR_STAGE_ARGUMENT "expression"
#define MR_STAGE_REASONS                                                                           \
    "the expression cannot apply to its link type; link=TYPE says why, and unsupported=filter "    \
    "leaves such packets out"
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(text, expression, "", "an expression in tcpdump's language")                                 \
    X(text, link, "ethernet", "the link type of messages that are not from a capture")             \
    X(choice, unsupported, "fail|filter", "for link types that the expression cannot apply to")    \
    X(table, link_type, "", "")                                                                    \
    X(table, programs, "", "")

#include "live.h"

MR_FN int mr_stage_run(struct mr_call *call)
{
    const struct filter_table *table = (const struct filter_table *)mr_option(call, programs).data;
    uint32_t link_type = mr_link_type(call, *(const uint32_t *)mr_option(call, link_type).data);
    bool is_big_endian = mr_has_packet_tag(call) && (mr_tag(call) & MR_PACKET_BIG_ENDIAN);
    struct filter_program program = {0, 0};
    if (link_type < FILTER_LINK_TYPES)
        program = table->programs[link_type][is_big_endian];
    if (!program.count)
        return mr_option(call, unsupported) ? MR_FILTER : mr_fail_for(call, 0);
    struct filter_packet packet = {mr_input(call), mr_wire_length(call), 0};
    if (call->is_live_capture)
        packet = live_view(packet, link_type);
    if (packet.tag_at && link_type == MR_LINK_ETHERNET)
        program = table->tagged;
    return filter_accepts(table, program, packet) ? MR_PASS : MR_FILTER;
}

#ifndef __CUDACC__
#include "../packet/link.h"
#include "compile.h"
#include "names.h"

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    char *expression = NULL;
    int rc = link_read(setup, options->link, &options->link_type);
    if (rc == 0)
        rc = names_resolve(setup, options->expression, &expression);
    if (rc == 0)
        rc = filter_compile_all(setup, expression, *(const uint32_t *)options->link_type.data,
                                &options->programs);
    free(expression);
    return rc;
}
#endif
