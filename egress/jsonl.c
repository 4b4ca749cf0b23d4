/* The sink jsonl:PATH, which writes each message as a JSON object on a line of its own. */
#include "output.h"

#include <transport/file/magic.h>
#include <transport/file/text.h>

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define VERSION 1
#define LINE_START "{\"version\":"
#define HEAD_BYTES 192         /* is enough for all that comes before the parts */
#define KEPT_BYTES (16U << 20) /* of a buffer that a long line has grown */
#define MAX_LINE_BYTES INT32_MAX

struct jsonl_writer {
    struct mr_output output;
    char *line; /* the one that is being made */
    size_t size, capacity;
    bool is_too_long;
    bool was_full;          /* the latest message found no space */
    bool ends_in_torn_line; /* a file that is appended to */
};

/* ---- Making a line ---- */

/* Returns NULL if there is no memory, or the line would be too long. */
static char *extend(struct jsonl_writer *writer, size_t size)
{
    writer->is_too_long = size > MAX_LINE_BYTES - writer->size;
    if (writer->is_too_long)
        return NULL;
    if (writer->size + size > writer->capacity) {
        size_t capacity = mr_max(2 * writer->capacity, writer->size + size);
        char *line = realloc(writer->line, capacity);
        if (!line)
            return NULL;
        writer->line = line;
        writer->capacity = capacity;
    }
    writer->size += size;
    return writer->line + writer->size - size;
}

/* This is jansson's callback too. It and the other put_ functions return 0 or -1. */
static int put_bytes(const char *bytes, size_t size, void *writer)
{
    char *to = extend(writer, size);
    if (!to)
        return -1;
    memcpy(to, bytes, size);
    return 0;
}

static int put_text(struct jsonl_writer *writer, const char *text)
{
    return put_bytes(text, strlen(text), writer);
}

static int put_base64(struct jsonl_writer *writer, const uint8_t *bytes, size_t size)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    char *to = extend(writer, (size + 2) / 3 * 4);
    if (!to)
        return -1;
    for (size_t at = 0; at < size; at += 3, to += 4) {
        size_t count = mr_min(size - at, 3);
        uint32_t bits = 0;
        for (size_t i = 0; i < count; i++)
            bits |= (uint32_t)bytes[at + i] << (16 - 8 * i);
        memset(to, '=', 4);
        for (size_t i = 0; i <= count; i++)
            to[i] = digits[bits >> (18 - 6 * i) & 63];
    }
    return 0;
}

/* JSON lets U+0080 to U+009F, U+2028 and U+2029 stand as they are. But a terminal obeys some, and
 * some readers end a line at others. `text` is UTF-8. */
static bool has_control_beyond_ascii(const uint8_t *text, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        if (text[i] == 0xc2 && text[i + 1] < 0xa0)
            return true;
        if (text[i] == 0xe2 && text[i + 1] == 0x80 && (text[i + 2] & 0xfe) == 0xa8)
            return true;
    }
    return false;
}

/* jansson makes no string of bytes that are not UTF-8. Nor does it without memory, and base64 is
 * just as exact then. */
static int put_part(struct jsonl_writer *writer, struct mr_part part)
{
    json_t *string = json_stringn(part.size ? part.data : "", part.size);
    if (!string) {
        if (put_text(writer, "{\"base64\":\"") < 0 || put_base64(writer, part.data, part.size) < 0)
            return -1;
        return put_text(writer, "\"}");
    }
    size_t flags = has_control_beyond_ascii(part.data, part.size) ? JSON_ENSURE_ASCII : 0;
    int rc = json_dump_callback(string, put_bytes, writer, JSON_ENCODE_ANY | flags);
    json_decref(string);
    return rc;
}

/* The time is text, since a double holds only about a quarter of a microsecond. */
static int put_head(struct jsonl_writer *writer, const struct mr_message *message)
{
    time_t seconds = (time_t)(message->time_ns / MR_SECOND);
    struct tm utc;
    char date[sizeof "1970-01-01T00:00:00"], head[HEAD_BYTES];
    strftime(date, sizeof date, "%FT%T", gmtime_r(&seconds, &utc));
    const char *verdict = "";
    if (message->status == MR_FAILED)
        verdict = "\"verdict\":\"failed\",";
    if (message->status == MR_DROPPED)
        verdict = "\"verdict\":\"dropped\",";
    snprintf(head, sizeof head,
             LINE_START "%d,\"time\":\"%s.%09uZ\",\"source\":%u,\"sequence\":%" PRIu64
                        ",%s\"parts\":[",
             VERSION, date, (unsigned)(message->time_ns % MR_SECOND), message->source,
             message->sequence, verdict);
    return put_text(writer, head);
}

static int put_line(struct jsonl_writer *writer, const struct mr_message *message)
{
    if (writer->capacity > KEPT_BYTES) {
        free(writer->line);
        writer->line = NULL;
        writer->capacity = 0;
    }
    writer->size = 0;
    if (put_head(writer, message) < 0)
        return -1;
    for (uint32_t i = 0; i < message->part_count; i++)
        if ((i && put_text(writer, ",") < 0) || put_part(writer, message->parts[i]) < 0)
            return -1;
    return put_text(writer, "]}\n");
}

/* A message that found no space is offered again and again, and is not encoded each time. */
static int jsonl_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct jsonl_writer *writer = endpoint->self;
    if (writer->was_full) {
        int64_t held = mr_output_flush(endpoint);
        if (held < 0)
            return (int)held;
        if (writer->output.filling->size)
            return 0;
    }
    writer->was_full = false;
    if (put_line(writer, message) < 0) {
        if (!writer->is_too_long)
            return mr_fail(MR_ENOMEM, "no memory for a message as JSON");
        mr_sink_reject(endpoint, message, "a message would take over 2 GiB as JSON; use record:");
        return 1;
    }
    int rc = mr_output_write(endpoint, writer->line, writer->size);
    writer->was_full = rc == 0;
    return rc;
}

/* ---- Appending ---- */

/* Whether a line with no newline is one of ours, cut short. A file system that lost power may have
 * left zeros in place of its last bytes, or of all. Returns 1, 0 or a failure. */
static int is_torn(const char *line, size_t size)
{
    if (memcmp(line, LINE_START, strnlen(line, mr_min(size, strlen(LINE_START)))) != 0)
        return 0;
    errno = 0;
    json_t *whole = json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    if (!whole)
        return errno == ENOMEM ? mr_fail(MR_ENOMEM, "no memory") : 1;
    json_decref(whole);
    return 0;
}

/* The last call for an unfinished line has all of it. */
static int64_t parse(void *endpoint, const uint8_t *bytes, size_t size)
{
    struct jsonl_writer *writer = ((struct mr_endpoint *)endpoint)->self;
    const uint8_t *newline = memrchr(bytes, '\n', size);
    if (newline)
        return newline + 1 - bytes;
    int rc = is_torn((const char *)bytes, size);
    writer->ends_in_torn_line = rc > 0;
    return rc < 0 ? rc : 0;
}

static bool is_whole(const struct mr_tail *tail)
{
    return tail->last[MR_TAIL_LAST_BYTES - 1] == '\n';
}

/* Readers of JSON stop at half an object, so a torn line is removed. Any other gets its newline. */
static int resume(struct mr_endpoint *endpoint, struct mr_tail *tail)
{
    const struct jsonl_writer *writer = endpoint->self;
    const struct mr_encoding *encoding = mr_encoding_of(tail->first, tail->first_size, true);
    if (encoding->unit_bytes > 1)
        return mr_fail(MR_EINVAL, "it is %s text", encoding->name);
    if (tail->first[encoding->mark_bytes] != '{')
        return mr_magic_refuse("JSON Lines", tail->first, tail->first_size);
    if (tail->whole_bytes < tail->size && !writer->ends_in_torn_line) {
        tail->whole_bytes = tail->size;
        tail->patch[tail->patch_size++] = '\n';
    }
    return 0;
}

static int jsonl_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_output_format format = {.parser = {parse, is_whole}, .resume = resume};
    return mr_output_open(endpoint, spec, &format, sizeof(struct jsonl_writer));
}

static void jsonl_close(struct mr_endpoint *endpoint)
{
    free(((struct jsonl_writer *)endpoint->self)->line);
    mr_output_close(endpoint);
}

const struct mr_kind mr_jsonl_sink = {
    .name = "jsonl",
    .argument = "PATH, or jsonl:- for standard output",
    .options = (const char *const[]){"append", "overwrite", NULL},
    .open = jsonl_open,
    .close = jsonl_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink = MR_OUTPUT_OPS(jsonl_send),
};
