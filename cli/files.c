/* Keeps a run from overwriting its own files. The library checks sources and sinks against each
 * other; the summary and the stages' files are checked here. */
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

static struct path argument_of(const struct spec *spec)
{
    struct path path = {""};
    const char *c = strchr(spec->text, ':');
    size_t length = 0;
    for (c = c ? c + 1 : ""; *c && *c != ',' && length + 1 < sizeof path.text; c++) {
        c += c[0] == '\\' && c[1] == ',';
        path.text[length++] = *c;
    }
    return path;
}

/* Whether both name one regular file, or would once it is made. */
static bool is_same_file(const char *path, const char *other_path)
{
    struct stat one, other;
    if (stat(path, &one) < 0 || stat(other_path, &other) < 0)
        return *path && strcmp(path, other_path) == 0;
    return S_ISREG(one.st_mode) && one.st_dev == other.st_dev && one.st_ino == other.st_ino;
}

/* Returns 0 or an errno. */
static int check_writable(const char *path)
{
    struct stat file;
    if (stat(path, &file) == 0)
        return S_ISDIR(file.st_mode) ? EISDIR : access(path, W_OK) < 0 ? errno : 0;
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
        struct path used = argument_of(&request->specs[i]);
        if (is_same_file(path, used.text)) {
            say("--summary: '%s' is the same file as %s", path, request->specs[i].text);
            return false;
        }
    }
    return true;
}

static bool check_sink(const struct request *request, const struct spec *sink)
{
    struct path written = argument_of(sink);
    for (size_t i = 0; i < request->spec_count; i++) {
        struct path used = argument_of(&request->specs[i]);
        if (is_stage(request->specs[i]) && is_same_file(written.text, used.text)) {
            say("%s: it is the same file as the stage %s", sink->text, request->specs[i].text);
            return false;
        }
    }
    return true;
}

bool check_files(const struct request *request)
{
    for (size_t i = 0; i < request->spec_count; i++)
        if (request->specs[i].role == SINK && !check_sink(request, &request->specs[i]))
            return false;
    return !request->summary_path || check_summary(request, request->summary_path);
}
