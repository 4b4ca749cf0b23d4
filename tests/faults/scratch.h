/* The files of a sweep. None of the calls made here is counted. */
#ifndef MILLRACE_TESTS_FAULTS_SCRATCH_H
#define MILLRACE_TESTS_FAULTS_SCRATCH_H

#include <stdbool.h>
#include <stddef.h>

/* Empties or makes the folder, and goes there. */
void enter_scratch(const char *folder);

void remove_tree(const char *path);
void save(const char *path, const void *bytes, size_t size);
void save_text(const char *path, const char *text);

/* Valid until the next call, and "" for a file that is missing. */
const char *text_of(const char *path);

#endif
