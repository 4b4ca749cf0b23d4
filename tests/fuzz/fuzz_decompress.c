/* The decoder of the stage decompress, with one lane. An input has a byte for the type and the
 * encoding, two for the count of pixels, and then the compressed pixels. */
#include <kernels/stages/decompress/chunk.h>

#include <stdlib.h>

#define PREFIX_BYTES 3

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* Each buffer has its exact size, so that the sanitizer sees any access outside it. */
static uint8_t *filled(size_t size, int byte)
{
    return memset(malloc(size), byte, size);
}

/* Returns the pixels, or NULL if they are damaged. */
static uint8_t *decode(struct chunk chunk, int fill)
{
    const struct mr_group lane = {MR_THREAD, 0, 1, NULL};
    uint32_t at = chunk.first_at;
    for (uint32_t block = 0; block < chunk.block_count; block++)
        if (!chunk_skip_block(&chunk, &at))
            return NULL;
    if (!chunk_may_end(&chunk, at))
        return NULL;
    chunk.out = filled(chunk.out_bytes, fill);
    memcpy(chunk.out + chunk.out_bytes - chunk.rest_bytes, chunk.in + at, chunk.rest_bytes);
    uint8_t *tile = filled(chunk.block_bytes, fill);
    struct chunk_cursor cursor = {.at = chunk.first_at};
    enum lz4_state state;
    do
        state = chunk_decode(lane, &chunk, &cursor, chunk.block_count, tile);
    while (state == LZ4_UNFINISHED);
    free(tile);
    if (state == LZ4_DONE)
        return chunk.out;
    free(chunk.out);
    return NULL;
}

/* A frame that is accepted must owe nothing to what its memory held before. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < PREFIX_BYTES)
        return 0;
    uint32_t pixel_bytes = 1U << data[0] % 3, count = 1 + (data[1] | (uint32_t)data[2] << 8);
    uint64_t tag = MR_FRAME_TAG(count * pixel_bytes, 1, MR_UNSIGNED | pixel_bytes, data[0] / 3 % 3);
    struct chunk chunk;
    require(MR_IS_FRAME(tag));
    if (!chunk_open(&chunk, tag, data + PREFIX_BYTES, (uint32_t)size - PREFIX_BYTES))
        return 0;
    uint8_t *first = decode(chunk, 0), *second = decode(chunk, 0xff);
    require(first && second ? memcmp(first, second, chunk.out_bytes) == 0 : first == second);
    free(first);
    free(second);
    return 0;
}
