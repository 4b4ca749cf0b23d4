/* The key of a cached stage. NVRTC cannot list what a file includes, so this follows every #include
 * itself, whatever conditions surround it: that may rebuild in vain, but never keeps stale code. */
#include "build.h"

#include <runtime/file.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct file_list {
    struct mr_build *build;
    char **paths;
    size_t count;
};

void mr_key_add(uint64_t key[2], const void *data, size_t size)
{
    for (size_t i = 0; i <= size; i++) {
        uint64_t value = i < size ? ((const uint8_t *)data)[i] : 256 + size;
        key[0] = (key[0] ^ value) * 0x9e3779b97f4a7c15 + 1;
        key[0] ^= key[0] >> 29;
        key[1] = (key[1] + key[0]) * 0xbf58476d1ce4e5b9;
        key[1] ^= key[1] >> 31;
    }
}

static int lack_memory(void)
{
    return mr_fail(MR_ENOMEM, "no memory");
}

static int keep_text(struct mr_build *build, const char *path, const char *name)
{
    struct mr_contents file;
    for (size_t i = 0; i < build->file_count; i++)
        if (strcmp(build->files[i].name, name) == 0)
            return 0;
    int rc = mr_file_read(path, &file);
    if (rc < 0)
        return rc;
    size_t mark = file.size >= 3 && memcmp(file.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    struct mr_included_file kept = {strdup(name),
                                    strndup((char *)file.data + mark, file.size - mark)};
    struct mr_included_file *files =
        kept.name && kept.text ? realloc(build->files, (build->file_count + 1) * sizeof kept)
                               : NULL;
    free(file.data);
    if (!files) {
        free(kept.name);
        free(kept.text);
        return lack_memory();
    }
    build->files = files;
    build->has_mark |= mark > 0;
    files[build->file_count++] = kept;
    return 0;
}

/* Any other failure leaves it open whether the compiler will find the file. */
static bool means_absent(int error)
{
    return error == ENOENT || error == ENOTDIR || error == EACCES || error == EPERM ||
           error == ELOOP || error == ENAMETOOLONG || error == EINVAL;
}

/* Adds FOLDER/NAME if it is a file that the list lacks. One that may not be read is left for the
 * compiler to complain of, if it is really included. */
static int consider(struct file_list *list, const char *folder, int folder_length, const char *name)
{
    char path[PATH_MAX], real[PATH_MAX];
    struct stat file;
    snprintf(path, sizeof path, "%.*s/%s", *name == '/' ? 0 : folder_length, folder, name);
    bool is_readable = stat(path, &file) == 0 && access(path, R_OK) == 0;
    if (is_readable ? !S_ISREG(file.st_mode) : means_absent(errno))
        return 0;
    if (!is_readable || !realpath(path, real))
        return mr_fail(MR_EIO, "cannot read '%s': %s", path, mr_strerror(errno));
    int rc = keep_text(list->build, real, name);
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->paths[i], real) == 0)
            return rc;
    char **paths = rc < 0 ? NULL : realloc(list->paths, (list->count + 1) * sizeof *paths);
    if (!paths)
        return rc < 0 ? rc : lack_memory();
    list->paths = paths;
    paths[list->count] = strdup(real);
    if (!paths[list->count])
        return lack_memory();
    list->count++;
    return 0;
}

/* Every quoted or bracketed name on a directive's line counts, so a #define of a name does too. */
static int follow(struct file_list *list, const char *from, char *line)
{
    const struct mr_build *build = list->build;
    int rc = 0;
    for (char *name = line, *end; rc == 0 && (name = strpbrk(name, "\"<")); name = end + 1) {
        end = strchr(name + 1, *name == '<' ? '>' : '"');
        if (!end)
            return 0;
        *end = '\0';
        rc = consider(list, from, (int)(strrchr(from, '/') - from), name + 1);
        for (size_t i = 0; rc == 0 && i < build->word_count; i++)
            if (strncmp(build->words[i], "-I", 2) == 0)
                rc = consider(list, build->words[i] + 2, PATH_MAX, name + 1);
    }
    return rc;
}

static int add_file(struct file_list *list, const char *path)
{
    struct mr_contents text;
    int rc = mr_file_read_text(path, &text);
    if (rc < 0)
        return rc;
    mr_key_add(list->build->key, path, strlen(path));
    mr_key_add(list->build->key, text.data, text.size);
    char *rest = NULL, *line = strtok_r((char *)text.data, "\n", &rest);
    for (; rc == 0 && line; line = strtok_r(NULL, "\n", &rest))
        if (line[strspn(line, " \t")] == '#')
            rc = follow(list, path, line);
    free(text.data);
    return rc;
}

int mr_key_add_source(struct mr_build *build)
{
    struct file_list list = {.build = build};
    int rc = consider(&list, "", 0, build->source);
    for (size_t i = 0; rc == 0 && i < build->word_count; i++) {
        char word[PATH_MAX];
        snprintf(word, sizeof word, "%s", build->words[i]);
        rc = follow(&list, build->source, word);
    }
    for (size_t i = 0; rc == 0 && i < list.count; i++)
        rc = add_file(&list, list.paths[i]);
    while (list.count)
        free(list.paths[--list.count]);
    free(list.paths);
    return rc;
}
