/* The classic BPF machine, with the results that libpcap's own gives for a saved packet. */
#ifndef MILLRACE_STAGES_BPF_MACHINE_H
#define MILLRACE_STAGES_BPF_MACHINE_H

#include <millrace/headers.h>

#define FILTER_LINK_TYPES 512
#define FILTER_MEMORY_WORDS 16
#define FILTER_MAX_LAPS 16384
#define FILTER_TAG_BYTES 4
#define FILTER_TCI_AT 0x7ffffff0 /* where a program finds the last two bytes of a hidden tag */

struct MR_ALIGNED(8) filter_instruction {
    uint16_t code;
    uint8_t if_true, if_false;
    uint32_t k;
};

/* No instructions: the expression does not apply. */
struct filter_program {
    uint32_t first, count;
};

/* The instructions of all programs follow. */
struct MR_ALIGNED(8) filter_table {
    struct filter_program programs[FILTER_LINK_TYPES][2]; /* for a little- and a big-endian host */
    struct filter_program tagged;                         /* for Ethernet with a hidden VLAN tag */
};

/* The fields of a code. */
enum filter_class { LOAD, LOAD_X, STORE, STORE_X, COMPUTE, JUMP, RETURN, TRANSFER };
enum filter_mode { IMMEDIATE, ABSOLUTE, INDEXED, MEMORY, LENGTH, HEADER_LENGTH };
enum filter_operation {
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    OR,
    AND,
    LEFT,
    RIGHT,
    NEGATE,
    MODULO,
    XOR
};
enum filter_test { ALWAYS, EQUAL, GREATER, AT_LEAST, ANY_BIT };

struct filter_packet {
    struct mr_bytes bytes;
    uint32_t wire_length;
    uint32_t tag_at; /* of a VLAN tag that the program does not see, or 0 */
};

struct filter_machine {
    struct filter_packet packet;
    uint32_t a, x;
    uint32_t *memory; /* apart, so that the rest can stay in registers */
    uint32_t laps_left;
    bool has_faulted; /* which rejects the packet */
};

MR_FN uint32_t filter_fetch(struct filter_machine *machine, uint64_t at, uint32_t bytes)
{
    machine->has_faulted = at + bytes > machine->packet.bytes.size;
    return mr_big_endian(machine->packet.bytes, at, bytes);
}

MR_FN uint32_t filter_read(struct filter_machine *machine, uint64_t at, uint32_t bytes)
{
    uint32_t tag_at = machine->packet.tag_at;
    if (!tag_at || at + bytes <= tag_at)
        return filter_fetch(machine, at, bytes);
    if (at >= tag_at)
        return filter_fetch(machine, at == FILTER_TCI_AT ? tag_at + 2 : at + FILTER_TAG_BYTES,
                            bytes);
    uint32_t after = (uint32_t)(at + bytes - tag_at);
    uint32_t front = filter_fetch(machine, at, bytes - after);
    return front << 8 * after | filter_fetch(machine, tag_at + FILTER_TAG_BYTES, after);
}

MR_FN uint32_t filter_load(struct filter_machine *machine, struct filter_instruction instruction)
{
    uint32_t k = instruction.k, bytes = 4U >> (instruction.code >> 3 & 3);
    switch (instruction.code >> 5) {
    case ABSOLUTE: return filter_read(machine, k, bytes);
    case INDEXED: return filter_read(machine, (uint64_t)machine->x + k, bytes);
    case MEMORY: return machine->memory[k % FILTER_MEMORY_WORDS];
    case LENGTH: return machine->packet.wire_length;
    case HEADER_LENGTH: return 4 * (filter_read(machine, k, 1) & 15);
    default: return k;
    }
}

MR_FN uint32_t filter_compute(struct filter_machine *machine, uint32_t operation, uint32_t b)
{
    uint32_t a = machine->a;
    machine->has_faulted = b == 0 && (operation == DIVIDE || operation == MODULO);
    switch (operation) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return b ? a / b : 0;
    case MODULO: return b ? a % b : 0;
    case OR: return a | b;
    case AND: return a & b;
    case XOR: return a ^ b;
    case LEFT: return b < 32 ? a << b : 0;
    case RIGHT: return b < 32 ? a >> b : 0;
    default: return 0 - a;
    }
}

/* Returns how many instructions to skip, which wraps round to go back. Only protochain does that,
 * once for each header, and a crafted chain of authentication headers would keep it going. */
MR_FN uint32_t filter_jump(struct filter_machine *machine, struct filter_instruction instruction,
                           uint32_t b)
{
    bool holds;
    switch (instruction.code >> 4) {
    case EQUAL: holds = machine->a == b; break;
    case GREATER: holds = machine->a > b; break;
    case AT_LEAST: holds = machine->a >= b; break;
    case ANY_BIT: holds = (machine->a & b) != 0; break;
    default:
        machine->has_faulted = instruction.k >> 31 && machine->laps_left-- == 0;
        return instruction.k;
    }
    return holds ? instruction.if_true : instruction.if_false;
}

MR_FN bool filter_accepts(const struct filter_table *table, struct filter_program program,
                          struct filter_packet packet)
{
    const struct filter_instruction *instructions =
        (const struct filter_instruction *)(table + 1) + program.first;
    uint32_t memory[FILTER_MEMORY_WORDS] = {0};
    uint32_t laps = (uint32_t)mr_min(packet.bytes.size, FILTER_MAX_LAPS);
    struct filter_machine machine = {packet, 0, 0, memory, laps, false};
    for (uint32_t at = 0; at < program.count && !machine.has_faulted; at++) {
        struct filter_instruction instruction = instructions[at];
        uint32_t code = instruction.code, k = instruction.k, operand = code & 8 ? machine.x : k;
        switch (code & 7) {
        case LOAD: machine.a = filter_load(&machine, instruction); break;
        case LOAD_X: machine.x = filter_load(&machine, instruction); break;
        case STORE: memory[k % FILTER_MEMORY_WORDS] = machine.a; break;
        case STORE_X: memory[k % FILTER_MEMORY_WORDS] = machine.x; break;
        case COMPUTE: machine.a = filter_compute(&machine, code >> 4, operand); break;
        case JUMP: at += filter_jump(&machine, instruction, operand); break;
        case RETURN: return (code & 16 ? machine.a : k) != 0;
        default: machine.a = machine.x = code & 128 ? machine.x : machine.a;
        }
    }
    return false;
}

#endif
