/* The common case of lending. Completions, descriptors and outputs are all in other caches, so a
 * first pass over what has arrived asks for their lines side by side, and a second lends them. */
#include "lend.h"

#define RUN_ENTRIES 32       /* of one pass, which is about as many misses as a core can await */
#define PREFETCH_BYTES 1536U /* of an output; the processor sees the rest coming */
#define LINE_BYTES 64
#define TO_L2 2 /* a core can await more lines there than in its first cache */

/* Entries in a row, with no wrap among them. */
struct run {
    const struct mr_vector *completions;
    const struct mr_descriptor *inputs;
    size_t count;
};

/* As in the writer's loop, all that the passes need stays in registers. */
struct rings {
    const uint8_t *bytes, *eager_bytes;
    uint32_t ring_bytes;
};

static inline const uint8_t *find_part(struct rings rings, struct mr_completion completion,
                                       const struct mr_descriptor *input)
{
    uint32_t at = completion.at & ~MR_IN_OUTPUT, mask = rings.ring_bytes - 1;
    if (completion.is_eager)
        return rings.eager_bytes + sizeof(struct mr_vector) * completion.eager_at + at;
    if (completion.at & MR_IN_OUTPUT)
        return rings.bytes + rings.ring_bytes + (input->output_at & mask) + at;
    return rings.bytes + (input->at & mask) + at;
}

/* Cuts the run at the first completion that has not arrived. */
static inline void find_arrived(struct run *run, struct rings rings, uint64_t phase)
{
    size_t i = 0;
    for (; i < run->count; i++) {
        /* [complete] */
        struct mr_vector words = mr_poll_vector(&run->completions[i]);
        if (((words.low ^ phase) | (words.high ^ phase)) >> 63)
            break;
        struct mr_completion completion = mr_completion_of(words);
        if (!completion.has_parts)
            continue;
        __builtin_prefetch(&run->inputs[i]);
        if (!completion.is_eager)
            continue;
        const uint8_t *data = find_part(rings, completion, NULL);
        const uint8_t *end = data + mr_min(completion.size, PREFETCH_BYTES);
        for (; data < end; data += LINE_BYTES)
            __builtin_prefetch(data, 0, TO_L2);
    }
    run->count = i;
}

/* In a backlog, the next run has arrived too. */
static inline void prefetch_next(struct run run)
{
    for (size_t i = 0; i < RUN_ENTRIES; i += LINE_BYTES / sizeof *run.completions)
        __builtin_prefetch(&run.completions[2 * RUN_ENTRIES + i], 0, TO_L2);
    for (size_t i = 0; i < RUN_ENTRIES; i += LINE_BYTES / sizeof *run.inputs)
        __builtin_prefetch(&run.inputs[RUN_ENTRIES + i], 0, TO_L2);
}

/* Returns how many outputs, and cuts the run at the first entry that is not plain. */
static inline size_t lend_run(struct run *run, struct rings rings, struct mr_cursor *cursor,
                              struct mr_message *restrict out, struct mr_part *restrict parts)
{
    const uint32_t branch = cursor->branch;
    const uint64_t first = cursor->counts.sequence;
    const uint16_t source = (uint16_t)cursor->writer->index;
    uint32_t eager_at = cursor->eager_at;
    size_t i = 0, filtered = 0;
    struct mr_part *part = parts;
    for (; i < run->count; i++) {
        const struct mr_descriptor *input = &run->inputs[i];
        struct mr_completion completion = mr_completion_of(mr_poll_vector(&run->completions[i]));
        if (completion.has_parts) {
            if (completion.is_table || input->is_pooled || (branch && branch != completion.branch))
                break;
            const uint8_t *data = find_part(rings, completion, input);
            if (!completion.is_eager)
                for (uint32_t at = 0; at < mr_min(completion.size, PREFETCH_BYTES);
                     at += LINE_BYTES)
                    __builtin_prefetch(data + at, 0, TO_L2);
            else if (!completion.is_fenced && !mr_has_arrived(data, completion.size))
                break;
            *part = (struct mr_part){data, completion.size};
            *out++ = (struct mr_message){.data = data,
                                         .size = completion.size,
                                         .parts = part++,
                                         .tag = input->tag,
                                         .time_ns = input->time_ns,
                                         .sequence = first + i,
                                         .part_count = 1,
                                         .word = completion.word,
                                         .source = source};
        } else if (completion.status > MR_FILTERED) {
            break;
        } else {
            filtered += completion.status == MR_FILTERED;
        }
        if (completion.branch || !completion.has_parts)
            mr_cursor_count_by_stage(cursor, completion);
        if (completion.eager_at)
            eager_at = completion.eager_at;
    }
    cursor->counts.verdicts[MR_FILTERED] += filtered;
    cursor->counts.verdicts[MR_PASSED] += i - filtered;
    cursor->counts.sequence += i;
    cursor->eager_at = eager_at;
    run->count = i;
    return (size_t)(part - parts);
}

size_t mr_lend_plain(mr_reader *reader, struct mr_cursor *cursor, struct mr_message *out,
                     size_t capacity, bool *has_caught_up)
{
    const struct mr_queue_view *view = &cursor->writer->queues->view;
    const struct rings rings = {view->host_bytes, view->eager_bytes, view->ring_bytes};
    size_t count = 0;
    for (bool is_whole = true; is_whole && count < capacity;) {
        uint64_t sequence = cursor->counts.sequence, entry = sequence & view->entry_mask;
        size_t most = mr_min(mr_min(capacity - count, view->entry_mask + 1 - entry), RUN_ENTRIES);
        struct run run = {&view->completions[entry], &view->descriptors[entry], most};
        find_arrived(&run, rings, (uint64_t)mr_phase_of(sequence, view->entry_mask) << 63);
        size_t arrived = run.count;
        if (run.count == RUN_ENTRIES)
            prefetch_next(run);
        mr_acquire_descriptors(cursor->writer);
        count +=
            lend_run(&run, rings, cursor, out + count, reader->parts + reader->parts_lent + count);
        is_whole = run.count == most;
        *has_caught_up = !is_whole && run.count == arrived;
    }
    cursor->counts.verdicts[MR_OUTPUT] += count;
    reader->parts_lent += count;
    return count;
}
