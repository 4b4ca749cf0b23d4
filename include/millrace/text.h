/* A short line of text that a stage puts together, since a GPU has no snprintf. */
#ifndef MILLRACE_TEXT_H
#define MILLRACE_TEXT_H

#include "stage.h"

#define MR_TEXT_BYTES 380

/* Start from {0}. What does not fit is left off. */
struct mr_text {
    uint32_t size;
    char data[MR_TEXT_BYTES];
};

MR_FN void mr_text_put(struct mr_text *text, char character)
{
    if (text->size < MR_TEXT_BYTES)
        text->data[text->size++] = character;
}

MR_FN void mr_text_add(struct mr_text *text, const char *words)
{
    while (*words)
        mr_text_put(text, *words++);
}

/* Adds the words `before`, and then `value` in decimal. */
MR_FN void mr_text_number(struct mr_text *text, const char *before, uint64_t value)
{
    char digits[20];
    uint32_t count = 0;
    do {
        digits[count++] = (char)('0' + value % 10);
        value /= 10;
    } while (value);
    mr_text_add(text, before);
    while (count)
        mr_text_put(text, digits[--count]);
}

/* Emits the text as a message. All threads of the group give the same text. */
MR_FN void mr_text_emit(struct mr_call *call, const struct mr_text *text)
{
    struct mr_buffer out = mr_append(call, text->size);
    for (uint64_t i = mr_lane(call); i < out.size; i += mr_width(call))
        out.data[i] = (uint8_t)text->data[i];
    mr_emit(call);
}

#endif
