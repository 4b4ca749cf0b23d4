#include "message.h"

#include <stdlib.h>
#include <string.h>

struct mr_message *mr_message_copy(const struct mr_message *message)
{
    const struct mr_part only = {message->data, message->size};
    const struct mr_part *given = message->parts && message->part_count ? message->parts : &only;
    uint32_t count = given == &only ? 1 : message->part_count;
    size_t bytes = sizeof *message + count * sizeof *given;
    for (uint32_t i = 0; i < count; i++)
        bytes += given[i].size;
    struct mr_message *copy = malloc(bytes);
    if (!copy)
        return NULL;
    struct mr_part *parts = (struct mr_part *)(copy + 1);
    uint8_t *data = (uint8_t *)(parts + count);
    *copy = *message;
    copy->parts = parts;
    copy->part_count = count;
    for (uint32_t i = 0; i < count; data += copy->size, i++) {
        copy->size = given[i].size;
        copy->data = copy->size ? memcpy(data, given[i].data, copy->size) : data;
        parts[i] = (struct mr_part){copy->data, copy->size};
    }
    return copy;
}
