#include "file.h"

#include "error.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_BYTES ((size_t)2 << 30)
#define SPARE_BYTES 2 /* for a last newline and the zero */
#define UTF8_MARK "\xef\xbb\xbf"

static int read_all(int fd, struct mr_contents *out)
{
    struct stat file;
    size_t known = fstat(fd, &file) == 0 && S_ISREG(file.st_mode) ? (size_t)file.st_size : 0;
    for (size_t capacity = 0;;) {
        if (known > MAX_BYTES || out->size > MAX_BYTES)
            return mr_fail(MR_EINVAL, "it is over the limit of 2 GiB");
        if (out->size == capacity) {
            capacity = capacity <= known ? known + 65536 : 2 * capacity;
            capacity = capacity > MAX_BYTES ? MAX_BYTES + 1 : capacity;
            uint8_t *data = realloc(out->data, capacity + SPARE_BYTES);
            if (!data)
                return mr_fail(MR_ENOMEM, "no memory");
            out->data = data;
        }
        ssize_t got = read(fd, out->data + out->size, capacity - out->size);
        if (got == 0)
            return 0;
        if (got < 0 && errno != EINTR)
            return mr_fail(MR_EINVAL, "%s", mr_strerror(errno));
        out->size += got > 0 ? (size_t)got : 0;
    }
}

static int give_up(int code, const char *path, struct mr_contents *contents)
{
    free(contents->data);
    *contents = (struct mr_contents){0};
    return mr_fail(code, "cannot read '%s': %s", path, mr_last_error());
}

int mr_file_read(const char *path, struct mr_contents *out)
{
    *out = (struct mr_contents){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int rc = fd < 0 ? mr_fail(MR_EINVAL, "%s", mr_strerror(errno)) : read_all(fd, out);
    if (fd >= 0)
        close(fd);
    if (rc < 0)
        return give_up(rc, path, out);
    out->data[out->size] = '\0';
    return 0;
}

static bool has_at(struct mr_contents text, size_t at, const char *bytes, size_t size)
{
    return text.size - at >= size && memcmp(text.data + at, bytes, size) == 0;
}

static const char *wide_encoding(struct mr_contents text)
{
    if (has_at(text, 0, "\xff\xfe\0\0", 4) || has_at(text, 0, "\0\0\xfe\xff", 4))
        return "UTF-32";
    return has_at(text, 0, "\xff\xfe", 2) || has_at(text, 0, "\xfe\xff", 2) ? "UTF-16" : NULL;
}

/* ASCII saved as UTF-16 has a zero in every other byte, which no list of patterns or numbers has.
 */
static bool looks_like_bare_utf16(struct mr_contents text)
{
    size_t zeros[2] = {0, 0};
    for (size_t i = 0; i < text.size; i++)
        zeros[i % 2] += text.data[i] == 0;
    return text.size >= 4 && text.size % 2 == 0 && (zeros[0] == 0 || zeros[1] == 0) &&
           zeros[0] + zeros[1] > text.size * 2 / 5;
}

static int convert(const char *encoding, struct mr_contents *text)
{
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1 && errno != EINVAL)
        return mr_fail(MR_EIO, "cannot convert %s: %s", encoding, mr_strerror(errno));
    if ((intptr_t)converter == -1)
        return mr_fail(MR_EINVAL, "this system cannot convert %s; save it as UTF-8", encoding);
    size_t left = text->size, capacity = 2 * text->size, room = capacity;
    char *from = (char *)text->data, *converted = malloc(capacity + SPARE_BYTES), *to = converted;
    bool is_sound = converted && iconv(converter, &from, &left, &to, &room) != (size_t)-1;
    iconv_close(converter);
    if (!converted)
        return mr_fail(MR_ENOMEM, "no memory");
    size_t offset = text->size - left;
    free(text->data);
    *text = (struct mr_contents){(uint8_t *)converted, capacity - room};
    return is_sound ? 0 : mr_fail(MR_EINVAL, "it is not valid %s at byte %zu", encoding, offset);
}

/* A lone CR ends a line only in a file with no LF. A mark can start any line of joined files. */
static void tidy_lines(struct mr_contents *text)
{
    uint8_t *data = text->data, newline = memchr(data, '\n', text->size) ? '\n' : '\r';
    size_t size = 0;
    for (size_t at = 0; at < text->size;) {
        while (has_at(*text, at, UTF8_MARK, 3))
            at += 3;
        const uint8_t *end = memchr(data + at, newline, text->size - at);
        size_t length = end ? (size_t)(end - data) - at : text->size - at, kept = length;
        while (kept && data[at + kept - 1] == '\r')
            kept--;
        memmove(data + size, data + at, kept);
        size += kept;
        data[size++] = '\n';
        at += length + 1;
    }
    data[size] = '\0';
    text->size = size;
}

int mr_file_read_text(const char *path, struct mr_contents *out)
{
    int rc = mr_file_read(path, out);
    if (rc < 0)
        return rc;
    const char *encoding = wide_encoding(*out);
    if (encoding)
        rc = convert(encoding, out);
    else if (looks_like_bare_utf16(*out))
        rc = mr_fail(MR_EINVAL, "it looks like UTF-16 with no byte order mark; save it as UTF-8");
    else if (has_at(*out, 0, "\x1f\x8b\x08", 3))
        rc = mr_fail(MR_EINVAL, "it is compressed with gzip; unpack it first");
    if (rc < 0)
        return give_up(rc, path, out);
    tidy_lines(out);
    return 0;
}
