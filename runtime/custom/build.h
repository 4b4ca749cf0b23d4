/* Compiles a stage's source into the consumer, through a cache on disk. */
#ifndef MILLRACE_RUNTIME_CUSTOM_BUILD_H
#define MILLRACE_RUNTIME_CUSTOM_BUILD_H

#include <runtime/error.h>
#include <runtime/spec.h>

#include <limits.h>

#define MR_BUILD_MAX_WORDS 160

/* One of the user's files. NVRTC does not skip a byte order mark, so it may be given these. */
struct mr_included_file {
    char *name; /* as it is included */
    char *text; /* without any mark */
};

struct mr_build {
    char source[PATH_MAX]; /* absolute */
    char cache[PATH_MAX / 2];
    bool is_cache_temporary;
    char root[PATH_MAX / 2 + 64];    /* where the consumer's own source is unpacked */
    char *words[MR_BUILD_MAX_WORDS]; /* the flags that both compilers take */
    size_t word_count;
    uint64_t key[2]; /* of the words, and of every file that the source may include */
    struct mr_included_file *files;
    size_t file_count;
    bool has_mark;
};

/* mr_build_end() is due whatever this returns. */
int mr_build_begin(struct mr_build *build, const struct mr_spec *spec);
void mr_build_end(struct mr_build *build);

/* "-I" for include, "-D" for define, else NULL. */
const char *mr_build_flag_for(const char *option);

/* Each gives the path of the result in the cache. */
int mr_build_for_host(struct mr_build *build, char path[PATH_MAX]);
int mr_build_for_gpu(struct mr_build *build, uint32_t architecture, char path[PATH_MAX]);

/* ---- For the two compilers ---- */

typedef int mr_compiler(const struct mr_build *build, const char *target, const char *output);

/* Runs `compile` unless the cache has its result. `target` is all else that the result depends on.
 */
int mr_build_cached(struct mr_build *build, const char *target, const char *extension,
                    mr_compiler *compile, char path[PATH_MAX]);

int mr_build_write(const char *path, const void *data, size_t size);

/* The source of the consumer and its headers, which the build embeds. Ended by a NULL name. */
struct mr_embedded_file {
    const char *name;
    const char *start, *end;
};

extern const struct mr_embedded_file mr_embedded_files[];

/* Adds the source to the key, with all that it includes from beside it or from the -I folders. */
int mr_key_add_source(struct mr_build *build);
void mr_key_add(uint64_t key[2], const void *data, size_t size);

#endif
