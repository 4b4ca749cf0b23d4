/* However a stream is cut, the framer must find what a plain reading of the whole finds.
 * An input is a byte of flags, the limit, the sizes of the pieces, and then the stream. */
#include <transport/net/framing.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define CUTS 6
#define PREFIX_BYTES (2 + CUTS)
#define FRAMING_BITS 3
#define PASSES_OVER 4
#define ELEMENT_SHIFT 3

/* The plain reading. */
struct model {
    const uint8_t *stream;
    size_t size, at; /* `at` is past the end once a frame that was passed over is */
    enum mr_framing framing;
    bool was_line; /* the latest frame */
};

static void require(bool condition)
{
    if (!condition)
        abort();
}

static struct mr_part pass(struct model *model, size_t header, size_t size, bool is_line)
{
    struct mr_part payload = {model->stream + model->at + header, size};
    model->at += header + size + is_line;
    model->was_line = is_line;
    return payload;
}

/* Moves past a frame, which may be cut short. */
static struct mr_part read_plainly(struct model *model)
{
    const uint8_t *frame = model->stream + model->at;
    size_t left = model->size - model->at, size = 0, digits = 0;
    if (model->framing == MR_FRAMING_U32BE && left < 4)
        return pass(model, left, 0, true);
    if (model->framing == MR_FRAMING_U32BE) {
        size = (size_t)frame[0] << 24 | (size_t)frame[1] << 16 | (size_t)frame[2] << 8 | frame[3];
        return pass(model, 4, size, false);
    }
    if (model->framing == MR_FRAMING_SYSLOG) {
        for (; digits < left && digits < 10 && isdigit(frame[digits]); digits++)
            size = size * 10 + (size_t)(frame[digits] - '0');
        if (digits == left)
            return pass(model, left, 0, true);
        if (digits && frame[digits] == ' ')
            return pass(model, digits + 1, size, false);
    }
    for (size = 0; size < left && frame[size] != '\n';)
        size++;
    return pass(model, 0, size, true);
}

/* Raw bytes may be cut between any two elements. */
static struct mr_part read_raw(struct model *model, const struct mr_framer *framer, size_t size)
{
    require(size && size % framer->element_bytes == 0);
    require(size <= framer->limit_bytes || size == framer->element_bytes);
    return pass(model, 0, size, false);
}

static void check_round_trip(const struct mr_framer *like, struct mr_part payload)
{
    uint8_t written[UINT8_MAX + 4];
    struct mr_framer framer = {.framing = like->framing,
                               .limit_bytes = like->limit_bytes,
                               .element_bytes = like->element_bytes};
    struct mr_part input = {written, mr_frame_bytes(like->framing, payload.size)}, again;
    mr_frame_write(like->framing, payload, written);
    require(mr_framer_next(&framer, &input, &again) == MR_FRAME_WHOLE && input.size == 0);
    require(again.size == payload.size && memcmp(again.data, payload.data, again.size) == 0);
}

static void check_frame(struct model *model, const struct mr_framer *framer, int found,
                        struct mr_part payload)
{
    require(model->at < model->size);
    struct mr_part expected = model->framing == MR_FRAMING_RAW
                                  ? read_raw(model, framer, payload.size)
                                  : read_plainly(model);
    if (expected.size > framer->limit_bytes) {
        require(found == MR_FRAME_TOO_BIG);
        require(payload.size > framer->limit_bytes && payload.size <= expected.size);
        return;
    }
    bool is_blank = model->framing == MR_FRAMING_SYSLOG && model->was_line && !expected.size;
    require(found == (is_blank ? MR_FRAME_BLANK : MR_FRAME_WHOLE));
    require(model->at <= model->size && payload.size == expected.size);
    require(memcmp(payload.data, expected.data, payload.size) == 0);
    check_round_trip(framer, payload);
}

/* The piece is a copy, so that a read outside it is caught. Payloads are checked only after the
 * last is found, since they must all be valid until then. */
static void feed(struct model *model, struct mr_framer *framer, const uint8_t *data, size_t size)
{
    uint8_t *piece = malloc(size);
    struct mr_part input = {memcpy(piece, data, size), size}, payloads[UINT8_MAX + 3];
    int found[UINT8_MAX + 3];
    size_t count = 0;
    if (mr_framer_meets_octet_count(framer, input) && !framer->skip_bytes && !framer->skips_line)
        require(isdigit(model->stream[model->at]));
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
    if (model->framing == MR_FRAMING_RAW)
        require(left < framer->element_bytes);
    else
        require(read_plainly(model).size <= framer->limit_bytes && model->at > model->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < PREFIX_BYTES)
        return 0;
    struct model model = {data + PREFIX_BYTES, size - PREFIX_BYTES, 0, data[0] & FRAMING_BITS,
                          false};
    struct mr_framer framer = {.framing = model.framing,
                               .limit_bytes = data[1],
                               .element_bytes = 1U << (data[0] >> ELEMENT_SHIFT) % 5};
    for (size_t at = 0, cut = 0, piece; at < model.size; at += piece, cut = (cut + 1) % CUTS) {
        piece = data[2 + cut] + 1U;
        piece = piece < model.size - at ? piece : model.size - at;
        feed(&model, &framer, model.stream + at, piece);
        if (data[0] & PASSES_OVER && cut == 0 && mr_framer_burden(&framer)) {
            mr_framer_pass_over(&framer);
            if (model.framing == MR_FRAMING_RAW)
                read_raw(&model, &framer, framer.element_bytes);
            else
                read_plainly(&model);
        }
    }
    check_end(&model, &framer);
    mr_framer_free(&framer);
    return 0;
}
