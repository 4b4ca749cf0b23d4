/* Reads the files that configure stages. */
#ifndef MILLRACE_RUNTIME_FILE_H
#define MILLRACE_RUNTIME_FILE_H

#include <stddef.h>
#include <stdint.h>

/* The caller frees `data`, which has a zero byte after its end. */
struct mr_contents {
    uint8_t *data;
    size_t size;
};

int mr_file_read(const char *path, struct mr_contents *out);

/* The same for text however it was saved: byte order marks are dropped, UTF-16 and UTF-32 become
 * UTF-8, and every line ends in one newline. All other bytes stay as they are. */
int mr_file_read_text(const char *path, struct mr_contents *out);

#endif
