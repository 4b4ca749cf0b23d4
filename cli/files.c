/* Keeps a run from overwriting its own files. The library checks sources and sinks against each
 * other; the summary, the stages' files and key files are checked here. */
#include "cli.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct path {
    char text[PATH_MAX];
};

/* `c` is the separator before the field, or NULL. */
static struct path field_after(const char *c)
{
    struct path path = {""};
    size_t length = 0;
    for (c = c ? c + 1 : ""; *c && *c != ',' && length + 1 < sizeof path.text; c++) {
        c += c[0] == '\\' && c[1] == ',';
        path.text[length++] = *c;
    }
    return path;
}

static struct path argument_of(const struct spec *spec)
{
    if (strcmp(spec->text, "-") == 0)
        return (struct path){"-"};
    return field_after(strchr(spec->text, ':'));
}

static int doubt; /* the errno of a look that could not tell what a path names, or 0 */

static bool look_at(const char *path, struct stat *out)
{
    if (stat(path, out) == 0)
        return true;
    if (errno == EIO || errno == ENOMEM)
        doubt = errno;
    return false;
}

static bool is_same_inode(const struct stat *one, const struct stat *other)
{
    return one->st_dev == other->st_dev && one->st_ino == other->st_ino;
}

static const char *last_name(const char *path)
{
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

static bool find_folder(const char *path, struct stat *out)
{
    struct path folder;
    snprintf(folder.text, sizeof folder.text, "%.*s.", (int)(last_name(path) - path), path);
    return look_at(folder.text, out);
}

/* Whether both name one regular file, or would once it is made. */
static bool is_same_file(const char *path, const char *other_path)
{
    struct stat one, other;
    if (look_at(path, &one) && look_at(other_path, &other))
        return S_ISREG(one.st_mode) && is_same_inode(&one, &other);
    return *path && strcmp(last_name(path), last_name(other_path)) == 0 &&
           find_folder(path, &one) && find_folder(other_path, &other) &&
           is_same_inode(&one, &other);
}

static bool has_key_in(const struct spec *spec, const char *path)
{
    for (const char *c = spec->text; (c = strstr(c, ",curve_")); c++) {
        struct path key = field_after(strchr(c, '='));
        if (is_same_file(path, key.text))
            return true;
    }
    return false;
}

/* Whether the spec names the file: as its argument, or for a key. */
static bool uses(const struct spec *spec, const char *path)
{
    struct path used = argument_of(spec);
    if (strcmp(used.text, "-") == 0)
        used = is_sink(*spec) ? (struct path){"/dev/stdout"} : (struct path){"/dev/stdin"};
    return is_same_file(path, used.text) || has_key_in(spec, path);
}

/* Returns 0 or an errno. */
static int check_writable(const char *path)
{
    struct stat file;
    if (stat(path, &file) == 0) {
        if (S_ISDIR(file.st_mode))
            return EISDIR;
        return access(path, W_OK) < 0 ? errno : 0;
    }
    if (errno != ENOENT || !*path)
        return errno;
    struct path folder;
    snprintf(folder.text, sizeof folder.text, "%s", path);
    return access(dirname(folder.text), W_OK | X_OK) < 0 ? errno : 0;
}

static bool check_summary(const struct request *request, const char *path)
{
    int error = check_writable(path);
    if (error) {
        say("--summary: cannot write '%s': %s", path, strerror(error));
        return false;
    }
    for (size_t i = 0; i < request->spec_count; i++) {
        if (uses(&request->specs[i], path)) {
            say("--summary: '%s' is the same file as one that %.*s uses", path,
                name_length(request->specs[i].text), request->specs[i].text);
            return false;
        }
    }
    return true;
}

static bool check_sink(const struct request *request, const struct spec *sink)
{
    struct path written = argument_of(sink);
    for (size_t i = 0; i < request->spec_count; i++) {
        const struct spec *other = &request->specs[i];
        if ((is_stage(*other) ? uses : has_key_in)(other, written.text)) {
            say("%.*s: it is the same file as one that %.*s uses", name_length(sink->text),
                sink->text, name_length(other->text), other->text);
            return false;
        }
    }
    return true;
}

bool check_files(const struct request *request)
{
    for (size_t i = 0; i < request->spec_count; i++)
        if (is_sink(request->specs[i]) && !check_sink(request, &request->specs[i]))
            return false;
    if (request->summary_path && !check_summary(request, request->summary_path))
        return false;
    if (doubt)
        say("cannot tell whether an output would replace an input: %s", strerror(doubt));
    return !doubt;
}
