/* Reads the files that configure stages. */
#ifndef MILLRACE_RUNTIME_BASE_FILE_H
#define MILLRACE_RUNTIME_BASE_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The caller frees `data`, which has a zero byte after its end. */
struct mr_contents {
    uint8_t *data;
    size_t size;
};

/* A file that changes while it is read is read again, and after 2 s refused. */
int mr_file_read(const char *path, struct mr_contents *out);

/* The same for text however it was saved: byte order marks are dropped, UTF-16 and UTF-32 become
 * UTF-8, and every line ends in one newline. A NUL is an error, and all other bytes stay. */
int mr_file_read_text(const char *path, struct mr_contents *out);

enum mr_file_wait {
    MR_AS_IT_IS,
    MR_ONCE_WRITTEN, /* also waits, as long, until nothing has been writing it for a moment */
};

/* Either of the above. */
int mr_file_load(const char *path, bool is_text, enum mr_file_wait wait, struct mr_contents *out);

#endif
