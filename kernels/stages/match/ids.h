/* The set of ids that a message holds, to which all its lanes and slices add at once.
 *
 * It is a bitmap in words of 32 bits, of which only those in use are stored. A cell has a word's
 * number above its bits. A word's first choice of cell rises with its number, and a lesser word
 * pushes a greater one on to the next cell. So the cells end up sorted, and the same in whatever
 * order the ids came. If the file is short enough, each word has a cell of its own. */
#ifndef MILLRACE_MATCH_IDS_H
#define MILLRACE_MATCH_IDS_H

#include <millrace/setup.h>

#define MATCH_NO_CELL ((uint64_t)UINT32_MAX << 32) /* after every word, and with no bits */

/* First choices are among the first `room` cells, so `room` words never reach the last. */
#define MATCH_SET_BYTES(room) ((2 * (room) + 1) * (uint32_t)sizeof(uint64_t))

struct match_set {
    uint64_t *cells; /* and one more, which only an overflow reaches */
    uint32_t count;
    uint32_t shift; /* from a word to its first choice */
};

/* Ids are less than `id_limit`. */
MR_FN struct match_set match_set_at(void *memory, uint32_t room, uint32_t id_limit)
{
    uint32_t last_word = (id_limit - 1) / 32;
    struct match_set set = {(uint64_t *)memory, last_word + 1, 0};
    if (set.count > 2 * room) {
        set.count = 2 * room;
        set.shift = mr_log2(last_word / room) + 1;
    }
    return set;
}

MR_FN uint32_t match_cell_word(uint64_t cell)
{
    return (uint32_t)(cell >> 32);
}

/* Returns false if the id was there already, or has no room. A cell's word only ever falls, so no
 * word comes to rest in two cells. */
MR_FN bool match_set_add(struct match_set set, uint32_t id)
{
    uint64_t carried = (uint64_t)(id / 32) << 32 | 1U << id % 32;
    bool is_new = false;
    for (uint32_t at = id / 32 >> set.shift; at <= set.count && carried != MATCH_NO_CELL;) {
        uint64_t cell = mr_load_relaxed(&set.cells[at]);
        if (match_cell_word(cell) < match_cell_word(carried)) {
            at++;
        } else if (match_cell_word(cell) == match_cell_word(carried)) {
            if ((cell | carried) == cell)
                return is_new;
            if (mr_atomic_swap_if(&set.cells[at], cell, cell | carried))
                return true;
        } else if (mr_atomic_swap_if(&set.cells[at], cell, carried)) {
            is_new = true;
            carried = cell;
            at++;
        }
    }
    return is_new;
}

MR_FN bool match_set_has_overflowed(struct match_set set)
{
    return mr_load_relaxed(&set.cells[set.count]) != MATCH_NO_CELL;
}

#endif
