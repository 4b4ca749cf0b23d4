#include "build.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OWN_WORDS 8

const char *mr_build_flag_for(const char *option)
{
    return strcmp(option, "include") == 0 ? "-I" : strcmp(option, "define") == 0 ? "-D" : NULL;
}

static int add_word(struct mr_build *build, const char *start, const char *middle, const char *end)
{
    char **word = &build->words[build->word_count];
    if (asprintf(word, "%s%s%s", start, middle, end) < 0)
        return mr_fail(MR_ENOMEM, "no memory");
    build->word_count++;
    mr_key_add(build->key, *word, strlen(*word));
    return 0;
}

static int add_option(struct mr_build *build, struct mr_spec_option option)
{
    char folder[PATH_MAX];
    const char *flag = mr_build_flag_for(option.name);
    if (!flag)
        return 0;
    if (!*option.value)
        return mr_fail(MR_EINVAL, "%s= needs a value", option.name);
    if (build->word_count + OWN_WORDS == MR_BUILD_MAX_WORDS)
        return mr_fail(MR_EINVAL, "there are over %zu of include= and define=", build->word_count);
    if (flag[1] == 'I' && !realpath(option.value, folder))
        return mr_fail(MR_EINVAL, "include: cannot read '%s': %s", option.value,
                       mr_strerror(errno));
    return add_word(build, flag, flag[1] == 'I' ? folder : option.value, "");
}

int mr_build_begin(struct mr_build *build, const struct mr_spec *spec)
{
    *build = (struct mr_build){0};
    struct stat file;
    int error =
        !realpath(spec->argument, build->source) || access(build->source, R_OK) < 0 ? errno : 0;
    if (!error && stat(build->source, &file) == 0 && S_ISDIR(file.st_mode))
        error = EISDIR;
    if (error)
        return mr_fail(MR_EINVAL, "cannot read '%s': %s", spec->argument, mr_strerror(error));
    if (strpbrk(build->source, "\"\n\\"))
        return mr_fail(MR_EINVAL, "C cannot include a path with a quote, a backslash or a newline");
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < spec->option_count; i++)
        rc = add_option(build, spec->options[i]);
    return rc;
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)type, (void)place;
    return remove(path);
}

void mr_build_end(struct mr_build *build)
{
    while (build->word_count)
        free(build->words[--build->word_count]);
    while (build->file_count--) {
        free(build->files[build->file_count].name);
        free(build->files[build->file_count].text);
    }
    free(build->files);
    if (build->is_cache_temporary)
        nftw(build->cache, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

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

int mr_build_write(const char *path, const void *data, size_t size)
{
    FILE *file = fopen(path, "we");
    bool is_written = file && fwrite(data, 1, size, file) == size;
    if (file && fclose(file) != 0)
        is_written = false;
    return is_written ? 0 : mr_fail(MR_EIO, "cannot write '%s': %s", path, mr_strerror(errno));
}

/* Files are made under a name of their own and then renamed, so that processes can race. */
static void name_draft(char draft[PATH_MAX + 32], const char *path)
{
    snprintf(draft, PATH_MAX + 32, "%s.%d.draft", path, (int)gettid());
}

static int publish(int rc, const char *draft, const char *path)
{
    if (rc == 0 && rename(draft, path) < 0)
        rc = mr_fail(MR_EIO, "cannot write '%s': %s", path, mr_strerror(errno));
    if (rc < 0)
        unlink(draft);
    return rc;
}

static int unpack_sources(const struct mr_build *build)
{
    int rc = 0;
    for (const struct mr_embedded_file *file = mr_embedded_files; rc == 0 && file->name; file++) {
        char path[PATH_MAX], draft[PATH_MAX + 32];
        snprintf(path, sizeof path, "%s/%s", build->root, file->name);
        if (access(path, R_OK) == 0)
            continue;
        make_folders_above(path);
        name_draft(draft, path);
        rc = publish(mr_build_write(draft, file->start, (size_t)(file->end - file->start)), draft,
                     path);
    }
    return rc;
}

static int prepare(struct mr_build *build)
{
    uint64_t own[2] = {0, 0};
    for (const struct mr_embedded_file *file = mr_embedded_files; file->name; file++)
        mr_key_add(own, file->start, (size_t)(file->end - file->start));
    mr_key_add(build->key, own, sizeof own);
    int rc = mr_key_add_source(build);
    rc = rc < 0 ? rc : find_cache(build);
    snprintf(build->root, sizeof build->root, "%s/source-%016" PRIx64, build->cache, own[1]);
    rc = rc < 0 ? rc : add_word(build, "-I", build->root, "/include");
    return rc < 0 ? rc : add_word(build, "-DMR_STAGE_FILE=\"", build->source, "\"");
}

int mr_build_cached(struct mr_build *build, const char *target, const char *extension,
                    mr_compiler *compile, char path[PATH_MAX])
{
    int rc = *build->root ? 0 : prepare(build);
    uint64_t key[2] = {build->key[0], build->key[1]};
    mr_key_add(key, target, strlen(target));
    snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ".%s", build->cache, key[0], key[1],
             extension);
    if (rc < 0 || access(path, R_OK) == 0)
        return rc;
    char draft[PATH_MAX + 32];
    name_draft(draft, path);
    rc = unpack_sources(build);
    return publish(rc < 0 ? rc : compile(build, target, draft), draft, path);
}
