/* Compiles an expression for every link type, since a stream names its own only as it comes. */
#ifndef MILLRACE_STAGES_BPF_COMPILE_H
#define MILLRACE_STAGES_BPF_COMPILE_H

#include "live.h"

#include <endian.h>
#include <errno.h>
#include <pcap/pcap.h>
#include <stdio.h>
#include <stdlib.h>

_Static_assert(sizeof(struct bpf_insn) == sizeof(struct filter_instruction), "they are copied");

#define FILTER_NO_MEMORY "out of memory" /* as libpcap says it too, at a limit of its own */

struct filter_outcome {
    struct bpf_program program;   /* for pcap_freecode(); empty after an error */
    char error[PCAP_ERRBUF_SIZE]; /* libpcap's */
    bool lacked_memory;           /* so the error says nothing about the expression */
};

/* libpcap makes the code that `tcpdump -r` runs only for a handle on a file. So this opens the
 * header of one, which also has libpcap turn the file's number for the link type into its own. */
static pcap_t *filter_open(uint32_t link_type, bool is_big_endian, char *error)
{
    uint32_t header[] = {0xa1b2c3d4, is_big_endian ? 0x00020004 : 0x00040002, 0, 0, 0, link_type};
    for (size_t i = 0; i < sizeof header / sizeof *header; i++)
        header[i] = is_big_endian ? htobe32(header[i]) : htole32(header[i]);
    snprintf(error, PCAP_ERRBUF_SIZE, FILTER_NO_MEMORY);
    FILE *file = fmemopen(NULL, 2 * sizeof header, "w+");
    if (!file)
        return NULL;
    fwrite(header, sizeof header, 1, file);
    fseek(file, 0, SEEK_SET);
    pcap_t *handle = pcap_fopen_offline(file, error);
    if (!handle)
        fclose(file);
    return handle;
}

/* The netmask is 0, as for `tcpdump -r`. Optimising is part of the meaning: it can drop a load that
 * would have been past the packet's end. */
static struct filter_outcome filter_attempt(const char *expression, uint32_t link_type,
                                            bool is_big_endian, bool optimises)
{
    struct filter_outcome outcome = {0};
    errno = 0;
    pcap_t *handle = filter_open(link_type, is_big_endian, outcome.error);
    bool is_made = handle && pcap_compile(handle, &outcome.program, expression, optimises, 0) == 0;
    outcome.lacked_memory = errno == ENOMEM;
    if (!is_made)
        outcome.program = (struct bpf_program){0};
    if (handle) {
        snprintf(outcome.error, sizeof outcome.error, "%s", is_made ? "" : pcap_geterr(handle));
        pcap_close(handle);
    }
    outcome.lacked_memory |= strcmp(outcome.error, FILTER_NO_MEMORY) == 0;
    return outcome;
}

/* Only errno tells that an allocation has failed: libpcap may say "malloc", "not enough core" or
 * even "unknown port". But malloc() can leave ENOMEM when it succeeds, so it has to come twice. */
static struct filter_outcome filter_compile(const char *expression, uint32_t link_type,
                                            bool is_big_endian, bool optimises)
{
    struct filter_outcome outcome = filter_attempt(expression, link_type, is_big_endian, optimises);
    if (!outcome.lacked_memory)
        return outcome;
    pcap_freecode(&outcome.program);
    outcome = filter_attempt(expression, link_type, is_big_endian, optimises);
    outcome.lacked_memory &= *outcome.error != '\0';
    return outcome;
}

/* Null, PF log and IPsec headers name their protocol in the capturing host's byte order. */
static bool filter_minds_byte_order(uint32_t link_type)
{
    return link_type == DLT_NULL || link_type == DLT_PFLOG || link_type == DLT_ENC;
}

/* libpcap's optimiser takes seconds over a few hundred terms, and does so for each link type. */
#define FILTER_LONG_BYTES 512
#define FILTER_SLOW_BYTES 2048

static bool filter_is_common(uint32_t link_type)
{
    return link_type == MR_LINK_NULL || link_type == MR_LINK_ETHERNET || link_type == MR_LINK_RAW ||
           link_type == MR_LINK_SLL || link_type == MR_LINK_SLL2;
}

struct filter_builder {
    const char *expression;
    uint32_t usual_type; /* from link= */
    char usual_error[PCAP_ERRBUF_SIZE];
    bool can_accept, lacked_memory;
    struct filter_table table;
    FILE *instructions;
    uint32_t count;
};

static struct filter_program filter_add(struct filter_builder *builder, const char *expression,
                                        uint32_t link_type, bool is_big_endian)
{
    struct filter_outcome outcome = filter_compile(expression, link_type, is_big_endian, true);
    struct bpf_program code = outcome.program;
    builder->can_accept |= code.bf_len > 0;
    builder->lacked_memory |= outcome.lacked_memory;
    if (link_type == builder->usual_type && expression == builder->expression)
        memcpy(builder->usual_error, outcome.error, sizeof outcome.error);
    /* To libpcap, `arp` on raw IP is an error. In a mixed capture it only selects nothing there. */
    struct bpf_insn reject = BPF_STMT(BPF_RET | BPF_K, 0);
    if (strstr(outcome.error, "rejects all packets"))
        code = (struct bpf_program){1, &reject};
    struct filter_program program = {builder->count, code.bf_len};
    if (code.bf_len)
        fwrite(code.bf_insns, sizeof *code.bf_insns, code.bf_len, builder->instructions);
    builder->count += code.bf_len;
    pcap_freecode(&outcome.program);
    return program;
}

static struct filter_program filter_add_tagged(struct filter_builder *builder)
{
    struct filter_program program = builder->table.programs[MR_LINK_ETHERNET][0];
    const char *expression = builder->expression, *vlan = live_find_vlan(expression);
    if (!vlan || !program.count)
        return program;
    char *rewritten = live_rewrite(expression, vlan);
    builder->lacked_memory |= !rewritten;
    if (rewritten)
        program = filter_add(builder, rewritten, MR_LINK_ETHERNET, false);
    free(rewritten);
    return program;
}

static void filter_add_all(struct filter_builder *builder)
{
    bool is_long = strlen(builder->expression) > FILTER_LONG_BYTES;
    for (uint32_t type = 0; type < FILTER_LINK_TYPES; type++) {
        if (is_long && type != builder->usual_type && !filter_is_common(type))
            continue;
        struct filter_program *pair = builder->table.programs[type];
        pair[0] = pair[1] = filter_add(builder, builder->expression, type, false);
        if (filter_minds_byte_order(type))
            pair[1] = filter_add(builder, builder->expression, type, true);
    }
    builder->table.tagged = filter_add_tagged(builder);
}

/* An expression that suits no link type is wrong. One that does not suit the usual one may be. */
static int filter_compile_all(struct mr_setup *setup, const char *expression, uint32_t usual_type,
                              struct mr_bytes *out)
{
    if (strlen(expression) > FILTER_SLOW_BYTES)
        setup->note(setup, "libpcap may take minutes to compile this; use portrange or net, or "
                           "share the terms among several branches");
    char *instructions = NULL;
    size_t bytes = 0;
    struct filter_builder builder = {expression, usual_type, "libpcap does not know the link type",
                                     .instructions = open_memstream(&instructions, &bytes)};
    if (!builder.instructions)
        return setup->fail(setup, "no memory for the programs");
    filter_add_all(&builder);
    bool is_whole = fclose(builder.instructions) == 0 && instructions && !builder.lacked_memory &&
                    bytes == builder.count * sizeof(struct bpf_insn);
    struct filter_table *table = is_whole ? setup->allocate(setup, sizeof *table + bytes) : NULL;
    if (table) {
        *table = builder.table;
        memcpy(table + 1, instructions, bytes);
        *out = (struct mr_bytes){(const uint8_t *)table, sizeof *table + bytes};
    }
    free(instructions);
    if (!table || !builder.can_accept)
        return setup->fail(setup, "%s", table ? builder.usual_error : "no memory for the programs");
    if (*builder.usual_error)
        setup->note(setup, "for link type %u: %s", usual_type, builder.usual_error);
    return 0;
}

#endif
