/* A message is a function of the seed and its id, so whoever gets one can check every byte. */
#ifndef MILLRACE_TESTS_SOAK_CONTENT_H
#define MILLRACE_TESTS_SOAK_CONTENT_H

#include "soak.h"

#include <millrace/millrace.h>

#define MOST_PARTS 5
#define BURST 64 /* messages in a row that are of one class of sizes */

/* An id is its author, which is a writer or one life of the sender, and a number from 0. */
#define NUMBER_BITS 40
#define FIRST_ID(author) ((uint64_t)(author) << NUMBER_BITS)
#define AUTHOR_OF(id) ((id) >> NUMBER_BITS)
#define NUMBER_OF(id) ((id) & (FIRST_ID(1) - 1))
#define WRITERS 2 /* the first authors; the senders follow */

/* For printf. */
#define ID_FORMAT "message %llu of author %llu"
#define ID_WORDS(id) (unsigned long long)NUMBER_OF(id), (unsigned long long)AUTHOR_OF(id)

struct content {
    uint32_t part_count;
    struct mr_part parts[MOST_PARTS];
};

/* Makes the noise that all parts are pieces of. */
void content_prepare(void);

void content_of(uint64_t id, struct content *out);
bool content_is_filtered(const struct content *content);

/* The first id, from this one on, that the stage does not filter. */
uint64_t content_next_passed(uint64_t id);

/* Fails unless `parts` are what one version of the stage makes of `content`. Returns which. */
uint64_t content_check(uint64_t id, const struct content *content, const struct mr_part *parts,
                       uint32_t part_count);

/* A sender puts the id in a part of its own, ahead of the content. */
uint64_t content_id_in(const struct mr_part *parts, uint32_t part_count);

#endif
