/* A detector's messages, in both versions. An input is the parts of one, joined by SEPARATOR. */
#include <ingress/dectris.h>

#include <stdlib.h>

#define SEPARATOR "\n--\n"
#define MOST_PARTS 12

#ifdef MR_HAS_CBOR

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void check_lies_within(struct mr_part bytes, const struct mr_message *received)
{
    bool is_within = false;
    for (uint32_t i = 0; i < received->part_count; i++) {
        uintptr_t offset = (uintptr_t)bytes.data - (uintptr_t)received->parts[i].data;
        is_within |=
            offset <= received->parts[i].size && bytes.size <= received->parts[i].size - offset;
    }
    require(is_within);
}

static void check_json(struct mr_dectris_message *message, const struct mr_dectris_channel *channel)
{
    char *text = mr_dectris_describe(message, channel);
    require(text);
    json_t *again = json_loads(text, JSON_ALLOW_NUL, NULL);
    require(json_equal(again, message->metadata));
    json_decref(again);
    free(text);
}

static void check(struct mr_dectris_message *message, const struct mr_message *received)
{
    for (uint32_t i = 0; i < message->array_count; i++)
        check_lies_within(message->arrays[i], received);
    if (!message->channel_count)
        check_json(message, NULL);
    for (uint32_t i = 0; i < message->channel_count; i++) {
        const struct mr_dectris_channel *channel = &message->channels[i];
        check_lies_within(channel->pixels.bytes, received);
        require(MR_IS_FRAME(channel->tag) &&
                MR_FRAME_WIDTH(channel->tag) == channel->pixels.width &&
                MR_FRAME_HEIGHT(channel->tag) == channel->pixels.height);
        check_json(message, channel);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct mr_dectris_message message;
    struct mr_part parts[MOST_PARTS];
    struct mr_message received = {.parts = parts};
    for (const uint8_t *end = data + size; data && received.part_count < MOST_PARTS;) {
        const uint8_t *next = memmem(data, (size_t)(end - data), SEPARATOR, strlen(SEPARATOR));
        size = (size_t)((next ? next : end) - data);
        parts[received.part_count++] = (struct mr_part){memcpy(malloc(size), data, size), size};
        data = next ? next + strlen(SEPARATOR) : NULL;
    }
    if (received.part_count && mr_dectris_parse(&received, &message) == 0)
        check(&message, &received);
    json_decref(message.metadata);
    message.metadata = NULL;
    for (uint32_t i = 0; i < received.part_count; i++)
        free((void *)parts[i].data);
    return 0;
}

#else

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    (void)data, (void)size;
    return 0;
}

#endif
