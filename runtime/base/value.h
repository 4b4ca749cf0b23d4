/* Values as users write them. Each parser names `name` and the text in its error. */
#ifndef MILLRACE_RUNTIME_BASE_VALUE_H
#define MILLRACE_RUNTIME_BASE_VALUE_H

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* An empty text is true, since it comes from a bare option. */
int mr_parse_flag(const char *name, const char *text, bool *out);
int mr_parse_integer(const char *name, const char *text, int64_t least, int64_t most, int64_t *out);
int mr_parse_real(const char *name, const char *text, double *out);
int mr_parse_size(const char *name, const char *text, uint64_t *out_bytes);
int mr_parse_duration(const char *name, const char *text, uint64_t *out_ns);
int mr_parse_cpus(const char *text, cpu_set_t *out);

/* Returns the place of `text` among `choices`, which are joined by '|'. */
int mr_parse_choice(const char *name, const char *text, const char *choices);

/* Words joined by commas, for an error that lists the choices. Start it zeroed. */
struct mr_word_list {
    char text[1024];
};

void mr_word_list_add(struct mr_word_list *list, const char *word);

#endif
