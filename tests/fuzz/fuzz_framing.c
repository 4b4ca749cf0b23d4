/* However a stream is cut, the framer must find what a plain reading of the whole finds.
 * An input is a byte of flags, the limit, the sizes of the pieces, and then the stream. */
#include <transport/net/framing.h>

#include <stdlib.h>
#include <string.h>

#define CUTS 6
#define PREFIX_BYTES (2 + CUTS)

enum flag { IS_U32BE = 1, PASSES_OVER = 2 };

/* The plain reading. */
struct model {
    const uint8_t *stream;
    size_t size, at; /* `at` is past the end once a frame that was passed over is */
    bool is_u32be;
};

static void require(bool condition)
{
    if (!condition)
        abort();
}

/* Moves past a frame, which may be cut short. */
static struct mr_part read_plainly(struct model *model)
{
    const uint8_t *frame = model->stream + model->at;
    size_t left = model->size - model->at, size = 0;
    if (model->is_u32be && left >= 4)
        size = (size_t)frame[0] << 24 | (size_t)frame[1] << 16 | (size_t)frame[2] << 8 | frame[3];
    while (!model->is_u32be && size < left && frame[size] != '\n')
        size++;
    model->at += size + (model->is_u32be ? 4 : 1);
    return (struct mr_part){model->is_u32be && left >= 4 ? frame + 4 : frame, size};
}

static void check_frame(struct model *model, const struct mr_framer *framer, int found,
                        struct mr_part payload)
{
    size_t start = model->at;
    require(start < model->size);
    struct mr_part expected = read_plainly(model);
    require(found == (expected.size > framer->limit_bytes ? MR_FRAME_TOO_BIG : MR_FRAME_WHOLE));
    if (found == MR_FRAME_TOO_BIG) {
        require(payload.size > framer->limit_bytes && payload.size <= expected.size);
        return;
    }
    uint8_t written[UINT8_MAX + 4];
    require(model->at <= model->size && payload.size == expected.size);
    mr_frame_write(framer->framing, payload, written);
    require(mr_frame_bytes(framer->framing, payload.size) == model->at - start);
    require(memcmp(written, model->stream + start, model->at - start) == 0);
}

/* The piece is a copy, so that a read outside it is caught. Payloads are checked only after the
 * last is found, since they must all be valid until then. */
static void feed(struct model *model, struct mr_framer *framer, const uint8_t *data, size_t size)
{
    uint8_t *piece = malloc(size);
    struct mr_part input = {memcpy(piece, data, size), size}, payloads[UINT8_MAX + 3];
    int found[UINT8_MAX + 3];
    size_t count = 0;
    while ((found[count] = mr_framer_next(framer, &input, &payloads[count])) != MR_FRAME_NONE)
        count++;
    for (size_t i = 0; i < count; i++)
        check_frame(model, framer, found[i], payloads[i]);
    require(mr_framer_keep(framer, input) == 0);
    require(mr_framer_burden(framer) <= framer->limit_bytes);
    require(framer->capacity <= 2 * framer->held_bytes);
    free(piece);
}

/* What is held must be the start of the one frame that is left. */
static void check_end(struct model *model, const struct mr_framer *framer)
{
    size_t left = model->at < model->size ? model->size - model->at : 0;
    require(framer->held_bytes == left);
    if (!left)
        return;
    require(memcmp(framer->held, model->stream + model->at, left) == 0);
    require(read_plainly(model).size <= framer->limit_bytes && model->at > model->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < PREFIX_BYTES)
        return 0;
    struct model model = {data + PREFIX_BYTES, size - PREFIX_BYTES, 0, data[0] & IS_U32BE};
    struct mr_framer framer = {.framing = model.is_u32be ? MR_FRAMING_U32BE : MR_FRAMING_LINES,
                               .limit_bytes = data[1]};
    for (size_t at = 0, cut = 0, piece; at < model.size; at += piece, cut = (cut + 1) % CUTS) {
        piece = data[2 + cut] + 1U;
        piece = piece < model.size - at ? piece : model.size - at;
        feed(&model, &framer, model.stream + at, piece);
        if (data[0] & PASSES_OVER && cut == 0 && mr_framer_burden(&framer)) {
            mr_framer_pass_over(&framer);
            read_plainly(&model);
        }
    }
    check_end(&model, &framer);
    mr_framer_free(&framer);
    return 0;
}
