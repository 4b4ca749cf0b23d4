/* Feeds a parser its bytes whole and then in pieces, and aborts unless both tell the same story. */
#ifndef MILLRACE_TESTS_FUZZ_PIECES_H
#define MILLRACE_TESTS_FUZZ_PIECES_H

#include <millrace/millrace.h>

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* `parse` and `end` return what the parser does. The second also makes ready for another file. */
struct target {
    int64_t (*parse)(const uint8_t *bytes, size_t size);
    int (*end)(const uint8_t *bytes, size_t size);
};

static uLong story; /* a checksum of all that the parser has said */

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void tell(const void *bytes, size_t size)
{
    story = size ? crc32_z(story, bytes, size) : story;
}

static void tell_number(uint64_t number)
{
    tell(&number, sizeof number);
}

static void tell_failure(int64_t rc)
{
    tell(mr_last_error(), rc < 0 ? strlen(mr_last_error()) : 0);
}

/* A copy that ends where the bytes do, so that the sanitizer sees any look beyond them. */
static uint8_t *copy_of(const uint8_t *bytes, size_t size)
{
    uint8_t *copy = malloc(size + (size == 0));
    require(copy != NULL);
    return size ? memcpy(copy, bytes, size) : copy;
}

static uLong read_in_pieces(struct target target, const uint8_t *bytes, size_t size, size_t piece)
{
    size_t start = 0, end = 0;
    int64_t used = 0;
    story = 0;
    while (used >= 0 && end < size) {
        end += piece < size - end ? piece : size - end;
        size_t first = start;
        uint8_t *copy = copy_of(bytes + first, end - first);
        while ((used = target.parse(copy + start - first, end - start)) > 0) {
            require((size_t)used <= end - start);
            start += (size_t)used;
        }
        free(copy);
    }
    tell_failure(used);
    int rc = target.end(bytes + start, end - start);
    tell_failure(used < 0 ? 0 : rc);
    require(start == size || used < 0 || rc < 0);
    return story;
}

static void compare_cuts(struct target target, const uint8_t *bytes, size_t size, size_t piece)
{
    uLong whole = read_in_pieces(target, bytes, size, size);
    require(whole == read_in_pieces(target, bytes, size, piece));
}

#endif
