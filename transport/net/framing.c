#include "framing.h"

#include <runtime/error.h>

#include <millrace/device.h>

#include <arpa/inet.h>
#include <stdlib.h>

#define LENGTH_BYTES sizeof(uint32_t)

int mr_spec_framing(const struct mr_spec *spec, enum mr_framing *out)
{
    const char *text = mr_spec_value(spec, "frame");
    int choice = text ? mr_parse_choice("frame", text, "lines|u32be") : MR_FRAMING_LINES;
    if (choice < 0)
        return choice;
    *out = (enum mr_framing)choice;
    return 0;
}

static size_t header_bytes(enum mr_framing framing)
{
    return framing == MR_FRAMING_U32BE ? LENGTH_BYTES : 0;
}

size_t mr_frame_bytes(enum mr_framing framing, size_t payload_bytes)
{
    return header_bytes(framing) + payload_bytes + (framing == MR_FRAMING_LINES);
}

void mr_frame_write(enum mr_framing framing, struct mr_part payload, uint8_t *to)
{
    uint32_t length = htonl((uint32_t)payload.size);
    if (framing == MR_FRAMING_U32BE)
        memcpy(to, &length, sizeof length);
    else
        to[payload.size] = '\n';
    if (payload.size)
        memcpy(to + header_bytes(framing), payload.data, payload.size);
}

/* ---- Parsing ---- */

static struct mr_part take(struct mr_part *input, size_t size)
{
    struct mr_part front = {input->data, size};
    *input = (struct mr_part){(const uint8_t *)input->data + size, input->size - size};
    return front;
}

static size_t bytes_before_newline(struct mr_part input)
{
    const uint8_t *newline = memchr(input.data, '\n', input.size);
    return newline ? (size_t)(newline - (const uint8_t *)input.data) : input.size;
}

/* The least size that the next payload can have, given what is held and then `input`. */
static size_t measure(const struct mr_framer *framer, struct mr_part input)
{
    size_t held = framer->held_bytes, length = 0;
    if (framer->framing == MR_FRAMING_LINES)
        return held + bytes_before_newline(input);
    if (held + input.size < LENGTH_BYTES)
        return 0;
    for (size_t i = 0; i < LENGTH_BYTES; i++)
        length =
            length << 8 | (i < held ? framer->held[i] : ((const uint8_t *)input.data)[i - held]);
    return length;
}

static void begin_skip(struct mr_framer *framer, size_t payload_bytes)
{
    framer->skip_bytes = mr_frame_bytes(framer->framing, payload_bytes) - framer->held_bytes;
    framer->held_bytes = 0;
}

static void skip(struct mr_framer *framer, struct mr_part *input)
{
    if (framer->framing == MR_FRAMING_LINES)
        framer->skip_bytes = bytes_before_newline(*input) + 1;
    framer->skip_bytes -= take(input, mr_min(framer->skip_bytes, input->size)).size;
}

static int hold(struct mr_framer *framer, struct mr_part bytes)
{
    size_t size = framer->held_bytes + bytes.size;
    if (size > framer->capacity) {
        size_t capacity = mr_max(size, framer->capacity + framer->capacity / 2);
        uint8_t *held = realloc(framer->held, capacity);
        if (!held)
            return mr_fail(MR_ENOMEM, "no memory for a frame of %zu bytes", size);
        framer->held = held;
        framer->capacity = capacity;
    }
    memcpy(framer->held + framer->held_bytes, bytes.data, bytes.size);
    framer->held_bytes = size;
    return 0;
}

int mr_framer_next(struct mr_framer *framer, struct mr_part *input, struct mr_part *payload)
{
    if (framer->skip_bytes)
        skip(framer, input);
    *payload = (struct mr_part){.size = measure(framer, *input)};
    if (payload->size > framer->limit_bytes) {
        begin_skip(framer, payload->size);
        return MR_FRAME_TOO_BIG;
    }
    size_t missing = mr_frame_bytes(framer->framing, payload->size) - framer->held_bytes;
    if (missing > input->size)
        return MR_FRAME_NONE;
    struct mr_part frame = take(input, missing);
    if (framer->held_bytes) {
        if (hold(framer, frame) < 0)
            return MR_ENOMEM;
        frame.data = framer->held;
        framer->held_bytes = 0;
    }
    payload->data = (const uint8_t *)frame.data + header_bytes(framer->framing);
    return MR_FRAME_WHOLE;
}

int mr_framer_keep(struct mr_framer *framer, struct mr_part rest)
{
    if (!framer->held_bytes)
        mr_framer_free(framer);
    return rest.size ? hold(framer, rest) : 0;
}

size_t mr_framer_burden(const struct mr_framer *framer)
{
    return framer->held_bytes - mr_min(framer->held_bytes, header_bytes(framer->framing));
}

void mr_framer_pass_over(struct mr_framer *framer)
{
    begin_skip(framer, measure(framer, (struct mr_part){"", 0}));
    mr_framer_free(framer);
}

void mr_framer_free(struct mr_framer *framer)
{
    free(framer->held);
    framer->held = NULL;
    framer->held_bytes = framer->capacity = 0;
}
