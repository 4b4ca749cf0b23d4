#include "content.h"

#include "mask.h"

#include <millrace/detail/queue.h>

#include <endian.h>
#include <string.h>

#define OFFSETS (1U << 17) /* at which a part may start; few enough to stay in the cache */
#define MOST_BYTES (3 * MIB)
#define SENTINEL_GAP_WORDS 32 /* on average; a part finds one in eight of them aligned */

static uint8_t noise[8 + OFFSETS + MOST_BYTES];
static uint64_t salt;

void content_prepare(void)
{
    salt = hash(plan.seed);
    for (size_t at = 0; at < sizeof noise; at += 8) {
        uint64_t word = hash(salt + at);
        if (word % SENTINEL_GAP_WORDS == 0)
            word = MR_SENTINEL;
        memcpy(noise + at, &word, 8);
    }
}

static void add_part(struct content *content, uint64_t dice, size_t size)
{
    content->parts[content->part_count++] = (struct mr_part){noise + 8 + dice % OFFSETS, size};
}

static size_t size_below(uint64_t dice, uint64_t limit)
{
    return (dice >> 32) * limit >> 32;
}

static void add_several_parts(struct content *content, uint64_t dice)
{
    size_t count = 2 + size_below(dice, MOST_PARTS - 1);
    do {
        dice = hash(dice);
        add_part(content, dice, dice >> 20 & 3 ? size_below(dice, 120) : 0);
    } while (content->part_count < count);
}

/* The mean is about 120 bytes, so that one thread can check over ten million a second. Each author
 * starts with a large message, so that even the shortest run uses the pool. */
void content_of(uint64_t id, struct content *out)
{
    uint64_t dice = hash(id ^ salt), burst = hash(id / BURST + salt) % 2048;
    bool is_in_middle = id % BURST == BURST / 2;
    out->part_count = 0;
    if (is_in_middle && (burst == 0 || NUMBER_OF(id) < BURST))
        add_part(out, dice, MIB + size_below(dice, MOST_BYTES - MIB));
    else if (is_in_middle && burst < 12)
        add_part(out, dice, size_below(dice, 300000));
    else if (burst < 20)
        add_part(out, dice, size_below(dice, 8192));
    else if (burst < 100)
        add_several_parts(out, dice);
    else if (burst < 500)
        add_part(out, dice, size_below(dice, 200));
    else
        add_part(out, dice, 64);
}

bool content_is_filtered(const struct content *content)
{
    return MASK_FILTERS(content->parts[content->part_count - 1].size);
}

uint64_t content_next_passed(uint64_t id)
{
    for (struct content content;; id++) {
        content_of(id, &content);
        if (!content_is_filtered(&content))
            return id;
    }
}

static uint64_t word_at(const void *data, size_t at)
{
    uint64_t word;
    memcpy(&word, (const uint8_t *)data + at, sizeof word);
    return word;
}

static bool is_masked(const uint8_t *got, struct mr_part plain, uint64_t mask)
{
    uint64_t difference = 0;
    size_t at = 0;
    for (; at + 8 <= plain.size; at += 8)
        difference |= word_at(got, at) ^ word_at(plain.data, at) ^ mask;
    /* The rest ends a word too, since the header comes before `got` and noise before `plain`. */
    size_t rest_bits = 8 * (plain.size - at);
    uint64_t last =
        word_at(got - 8, plain.size) ^ word_at((const uint8_t *)plain.data - 8, plain.size);
    last = le64toh(last) >> 1 >> (63 - rest_bits);
    return (difference | ((last ^ le64toh(mask)) & ((UINT64_C(1) << rest_bits) - 1))) == 0;
}

uint64_t content_check(uint64_t id, const struct content *content, const struct mr_part *parts,
                       uint32_t part_count)
{
    uint32_t last = content->part_count - 1;
    if (part_count != content->part_count)
        fail(ID_FORMAT " has %u parts, not %u", ID_WORDS(id), part_count, content->part_count);
    for (uint32_t i = 0; i <= last; i++) {
        size_t size = content->parts[i].size + (i == last ? MASK_HEADER_BYTES : 0);
        if (parts[i].size != size)
            fail(ID_FORMAT " has %zu bytes in part %u, not %zu", ID_WORDS(id), parts[i].size, i,
                 size);
        if (i < last && size && memcmp(parts[i].data, content->parts[i].data, size) != 0)
            fail(ID_FORMAT " has wrong bytes in part %u", ID_WORDS(id), i);
    }
    const uint8_t *got = parts[last].data;
    uint64_t version = word_at(got, 0), mask = MASK_OF(version);
    if (word_at(got, 8) != mask || !is_masked(got + MASK_HEADER_BYTES, content->parts[last], mask))
        fail(ID_FORMAT ", of %zu bytes, is damaged or saw two versions", ID_WORDS(id),
             content->parts[last].size);
    return version;
}

uint64_t content_id_in(const struct mr_part *parts, uint32_t part_count)
{
    if (part_count < 2 || parts[0].size != sizeof(uint64_t))
        fail("a sender's message is torn: it has %u parts, and no id", part_count);
    return word_at(parts[0].data, 0);
}
