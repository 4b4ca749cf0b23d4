#include "build.h"

#include "cache.h"

#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define OWN_WORDS 8
#define DEFAULT_FILL 0xa5
#define DIGITS "0123456789"
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"
#define SHOWN_LOG_BYTES (MR_ERROR_BYTES / 2)

/* ---- The spec ---- */

/* With a value, `debug` is left to a stage that has an option of that name. */
bool mr_build_takes(struct mr_spec_option option)
{
    if (strcmp(option.name, "debug") == 0)
        return !*option.value;
    return strcmp(option.name, "include") == 0 || strcmp(option.name, "define") == 0 ||
           strcmp(option.name, "object") == 0 || strcmp(option.name, "checked") == 0 ||
           strcmp(option.name, "checked_for_gpu") == 0;
}

static int add_word(struct mr_build *build, const char *start, const char *middle, const char *end)
{
    if (asprintf(&build->words[build->word_count], "%s%s%s", start, middle, end) < 0)
        return mr_fail(MR_ENOMEM, "no memory");
    build->word_count++;
    return 0;
}

/* Anything else could be more than a macro to a compiler: gcc reads options from "@FILE". */
static int check_definition(const char *text)
{
    size_t size = strcspn(text, "=");
    if (!strspn(text, LETTERS) || strspn(text, LETTERS DIGITS) != size)
        return mr_fail(MR_EINVAL, "define: '%.*s' is not an identifier; write define=NAME[=VALUE]",
                       (int)size, text);
    if (strpbrk(text, "\r\n"))
        return mr_fail(MR_EINVAL, "define: the value of %.*s has more than one line", (int)size,
                       text);
    return 0;
}

static int find_file(const char *path, char found[PATH_MAX])
{
    struct stat file;
    if (!realpath(path, found) || access(found, R_OK) < 0 || stat(found, &file) < 0)
        return mr_fail(MR_EINVAL, "cannot read '%s': %s", path, mr_strerror(errno));
    if (S_ISDIR(file.st_mode))
        return mr_fail(MR_EINVAL, "cannot read '%s': %s", path, mr_strerror(EISDIR));
    if (!S_ISREG(file.st_mode))
        return mr_fail(MR_EINVAL, "'%s' is not a regular file", path);
    return 0;
}

static int add_object(struct mr_build *build, const char *name)
{
    char path[PATH_MAX];
    int rc = find_file(name, path);
    if (rc < 0)
        return rc;
    struct mr_objects *objects = &build->gpu_objects;
    if (mr_ends_with(path, ".o") || mr_ends_with(path, ".a"))
        objects = &build->host_objects;
    else if (!mr_ends_with(path, ".ltoir") && !mr_ends_with(path, ".ptx") &&
             !mr_ends_with(path, ".fatbin"))
        return mr_fail(MR_EINVAL,
                       "object: '%s' must end in .o or .a for the cpu, or in .ltoir, .ptx or "
                       ".fatbin for a GPU",
                       path);
    if (objects->count == MR_BUILD_MAX_OBJECTS)
        return mr_fail(MR_EINVAL, "there are over %zu of object= for one back end", objects->count);
    if (!(objects->paths[objects->count] = strdup(path)))
        return mr_fail(MR_ENOMEM, "no memory");
    objects->count++;
    return 0;
}

static int add_option(struct mr_build *build, struct mr_spec_option option)
{
    if (!mr_build_takes(option))
        return 0;
    if (strcmp(option.name, "debug") == 0) {
        build->is_debug = true;
        return 0;
    }
    if (strcmp(option.name, "checked_for_gpu") == 0) {
        build->is_checked = build->is_checked_for_gpu = true;
        return 0;
    }
    if (strcmp(option.name, "checked") == 0) {
        int64_t fill = DEFAULT_FILL;
        int rc = *option.value ? mr_parse_integer(option.name, option.value, 0, 255, &fill) : 0;
        build->is_checked = true;
        build->fill = (uint8_t)fill;
        return rc;
    }
    if (!*option.value)
        return mr_fail(MR_EINVAL, "%s= needs a value", option.name);
    if (strcmp(option.name, "object") == 0)
        return add_object(build, option.value);
    if (build->word_count + OWN_WORDS == MR_BUILD_MAX_WORDS)
        return mr_fail(MR_EINVAL, "there are over %zu of include= and define=", build->word_count);
    if (strcmp(option.name, "define") == 0)
        return check_definition(option.value) < 0 ? MR_EINVAL
                                                  : add_word(build, "-D", option.value, "");
    char folder[PATH_MAX];
    if (!realpath(option.value, folder))
        return mr_fail(MR_EINVAL, "include: cannot read '%s': %s", option.value,
                       mr_strerror(errno));
    return add_word(build, "-I", folder, "");
}

static int find_source(struct mr_build *build, const char *path)
{
    int rc = find_file(path, build->source);
    if (rc < 0)
        return rc;
    if (strpbrk(build->source, "\"\n\\"))
        return mr_fail(MR_EINVAL, "C cannot include a path with a quote, a backslash or a newline");
    return 0;
}

int mr_build_init(struct mr_build *build, const struct mr_spec *spec)
{
    *build = (struct mr_build){.fill = DEFAULT_FILL};
    int rc = find_source(build, spec->argument);
    for (size_t i = 0; rc == 0 && i < spec->option_count; i++)
        rc = add_option(build, spec->options[i]);
    build->given_count = build->word_count;
    return rc;
}

void mr_build_free(struct mr_build *build)
{
    while (build->word_count)
        free(build->words[--build->word_count]);
    while (build->host_objects.count)
        free(build->host_objects.paths[--build->host_objects.count]);
    while (build->gpu_objects.count)
        free(build->gpu_objects.paths[--build->gpu_objects.count]);
}

/* ---- The cache's folder ---- */

static void make_folders_above(const char *path)
{
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        snprintf(folder, sizeof folder, "%.*s", (int)(slash - path), path);
        mkdir(folder, 0700);
    }
}

/* Code is loaded from the cache, so it must be a folder that nobody else can write to. */
static bool try_cache(struct mr_build *build, const char *variable, const char *below)
{
    const char *base = secure_getenv(variable);
    struct stat folder;
    if (!base || !*base ||
        snprintf(build->cache, sizeof build->cache, "%s%s/", base, below) >=
            (int)sizeof build->cache)
        return false;
    make_folders_above(build->cache);
    return stat(build->cache, &folder) == 0 && folder.st_uid == geteuid() &&
           !(folder.st_mode & (S_IWGRP | S_IWOTH)) && access(build->cache, W_OK) == 0;
}

static int find_cache(struct mr_build *build)
{
    /* NVRTC's IR depends on the headers' paths, so an update must read them in the same place. */
    if (build->is_cache_temporary && mkdir(build->cache, 0700) == 0)
        return 0;
    build->is_cache_temporary = false;
    if (try_cache(build, "MILLRACE_CACHE", "/stages") ||
        try_cache(build, "XDG_CACHE_HOME", "/millrace/stages") ||
        try_cache(build, "HOME", "/.cache/millrace/stages"))
        return 0;
    const char *base = secure_getenv("TMPDIR");
    snprintf(build->cache, sizeof build->cache, "%s/millrace-XXXXXX", base ? base : "/tmp");
    if (!mkdtemp(build->cache))
        return mr_fail(MR_EIO,
                       "there is nowhere to compile it: set MILLRACE_CACHE to a folder (%s: %s)",
                       base ? base : "/tmp", mr_strerror(errno));
    build->is_cache_temporary = true;
    return 0;
}

/* Containers that share a cache can have the same thread ids, so the time is in it too. */
void mr_build_name_draft(const struct mr_build *build, char draft[MR_DRAFT_BYTES])
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(draft, MR_DRAFT_BYTES, "%s/%d-%ld.draft", build->cache, (int)gettid(), now.tv_nsec);
}

static bool write_file(const char *path, const void *data, size_t size)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return false;
    bool is_written = fwrite(data, 1, size, file) == size;
    return fclose(file) == 0 && is_written;
}

int mr_build_publish(const struct mr_build *build, const char *path, const void *data, size_t size)
{
    char draft[MR_DRAFT_BYTES];
    mr_build_name_draft(build, draft);
    if (write_file(draft, data, size) && rename(draft, path) == 0)
        return 0;
    int rc = mr_fail(MR_EIO, "cannot write '%s': %s", path, mr_strerror(errno));
    unlink(draft);
    return rc;
}

/* ---- The consumer's own source ---- */

static int unpack(const struct mr_build *build, const struct mr_embedded_file *file)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", build->root, file->name);
    size_t size = (size_t)(file->end - file->start);
    struct mr_contents found;
    bool is_whole = mr_file_read(path, &found) == 0 && found.size == size &&
                    memcmp(found.data, file->start, size) == 0;
    free(found.data);
    if (is_whole)
        return 0;
    make_folders_above(path);
    return mr_build_publish(build, path, file->start, size);
}

static int unpack_all(struct mr_build *build)
{
    struct mr_digest digest = {0};
    for (const struct mr_embedded_file *file = mr_embedded_files; file->name; file++)
        mr_digest_add(&digest, file->start, (size_t)(file->end - file->start));
    snprintf(build->root, sizeof build->root, "%s/source-%016" PRIx64, build->cache, digest.low);
    int rc = 0;
    for (const struct mr_embedded_file *file = mr_embedded_files; rc == 0 && file->name; file++)
        rc = unpack(build, file);
    return rc;
}

int mr_build_enter(struct mr_build *build)
{
    int rc = find_cache(build);
    if (rc == 0)
        rc = unpack_all(build);
    if (rc == 0)
        rc = add_word(build, "-I", build->root, "/include");
    if (rc == 0)
        rc = add_word(build, "-DMR_STAGE_FILE=\"", build->source, "\"");
    return rc;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)type, (void)place;
    return remove(path);
}

void mr_build_leave(struct mr_build *build)
{
    while (build->word_count > build->given_count)
        free(build->words[--build->word_count]);
    if (build->is_cache_temporary)
        nftw(build->cache, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* ---- Errors ---- */

/* No compiler reads UTF-16, and none says that this is what is wrong. */
static bool is_wide(const char *path)
{
    struct mr_contents file;
    bool has_mark = mr_file_read(path, &file) == 0 && file.size >= 2 &&
                    (!memcmp(file.data, "\xff\xfe", 2) || !memcmp(file.data, "\xfe\xff", 2));
    free(file.data);
    return has_mark;
}

int mr_build_reject(const struct mr_build *build, const char *log)
{
    int rc = build->is_checked ? MR_EDEVICE : MR_EINVAL;
    if (is_wide(build->source))
        return mr_fail(rc, "it is saved as UTF-16 or UTF-32; save it as UTF-8");
    const char *error = strstr(log, "error: ");
    if (error && error - log > SHOWN_LOG_BYTES / 2) {
        const char *end_of_line = memrchr(log, '\n', (size_t)(error - log));
        log = end_of_line ? end_of_line + 1 : log;
    }
    size_t size = strnlen(log, SHOWN_LOG_BYTES);
    while (size && log[size - 1] == '\n')
        size--;
    return mr_fail(rc, "it does not compile:\n%.*s", (int)size, log);
}
