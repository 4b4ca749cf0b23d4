/* The key of a cached stage. NVRTC cannot list what a file includes, so this follows every #include
 * itself, whatever conditions surround it: that may rebuild in vain, but never keeps stale code. */
#include "build.h"

#include <runtime/file.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

static void keep_text(struct mr_build *build, const char *path, const char *name)
{
    struct mr_contents file;
    for (size_t i = 0; i < build->file_count; i++)
        if (strcmp(build->files[i].name, name) == 0)
            return;
    if (mr_file_read(path, &file) < 0)
        return;
    size_t mark = file.size >= 3 && memcmp(file.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    struct mr_included_file *files = realloc(build->files, (build->file_count + 1) * sizeof *files);
    if (files) {
        build->files = files;
        build->has_mark |= mark > 0;
        files[build->file_count++] = (struct mr_included_file){
            strdup(name), strndup((char *)file.data + mark, file.size - mark)};
    }
    free(file.data);
}

/* Adds FOLDER/NAME if it is a file that the list lacks. */
static void consider(struct file_list *list, const char *folder, int folder_length,
                     const char *name)
{
    char path[PATH_MAX];
    struct stat file;
    snprintf(path, sizeof path, "%.*s/%s", *name == '/' ? 0 : folder_length, folder, name);
    char *real = stat(path, &file) == 0 && S_ISREG(file.st_mode) ? realpath(path, NULL) : NULL;
    bool is_new = real;
    if (real)
        keep_text(list->build, real, name);
    for (size_t i = 0; is_new && i < list->count; i++)
        is_new = strcmp(list->paths[i], real) != 0;
    char **paths = is_new ? realloc(list->paths, (list->count + 1) * sizeof *paths) : NULL;
    if (!paths) {
        free(real);
        return;
    }
    list->paths = paths;
    paths[list->count++] = real;
}

/* Every quoted or bracketed name on a directive's line counts, so a #define of a name does too. */
static void follow(struct file_list *list, const char *from, char *line)
{
    const struct mr_build *build = list->build;
    for (char *name = line; (name = strpbrk(name, "\"<"));) {
        char *end = strchr(name + 1, *name == '<' ? '>' : '"');
        if (!end)
            return;
        *end = '\0';
        consider(list, from, (int)(strrchr(from, '/') - from), name + 1);
        for (size_t i = 0; i < build->word_count; i++)
            if (strncmp(build->words[i], "-I", 2) == 0)
                consider(list, build->words[i] + 2, PATH_MAX, name + 1);
        name = end + 1;
    }
}

void mr_key_add_source(struct mr_build *build)
{
    struct file_list list = {.build = build};
    consider(&list, "", 0, build->source);
    for (size_t i = 0; i < build->word_count; i++) {
        char word[PATH_MAX];
        snprintf(word, sizeof word, "%s", build->words[i]);
        follow(&list, build->source, word);
    }
    for (size_t i = 0; i < list.count; i++) {
        struct mr_contents text;
        if (mr_file_read_text(list.paths[i], &text) < 0)
            continue;
        mr_key_add(build->key, list.paths[i], strlen(list.paths[i]));
        mr_key_add(build->key, text.data, text.size);
        char *rest = NULL, *line = strtok_r((char *)text.data, "\n", &rest);
        for (; line; line = strtok_r(NULL, "\n", &rest))
            if (line[strspn(line, " \t")] == '#')
                follow(&list, list.paths[i], line);
        free(text.data);
    }
    while (list.count)
        free(list.paths[--list.count]);
    free(list.paths);
}
