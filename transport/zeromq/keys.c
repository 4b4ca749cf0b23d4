#include "keys.h"

#include <runtime/base/file.h>
#include <runtime/endpoint/redact.h>

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#define BLANKS " \t"

struct parser {
    const char *wanted, *unwanted; /* names in a certificate */
    bool is_in_metadata;
    struct mr_keys *keys;
};

static const char *skip_blanks(const char *text)
{
    return text + strspn(text, BLANKS);
}

/* No key starts with #, whose value is too high for the first of five digits. */
static bool is_over(const char *text)
{
    text = skip_blanks(text);
    return !*text || *text == '#';
}

static bool is_heading(const char *line, const char *name)
{
    return strncmp(line, name, strlen(name)) == 0 && is_over(line + strlen(name));
}

/* Returns what follows "name =", or NULL. */
static const char *value_of(const char *line, const char *name)
{
    if (strncmp(line, name, strlen(name)) != 0)
        return NULL;
    line = skip_blanks(line + strlen(name));
    return *line == '=' ? skip_blanks(line + 1) : NULL;
}

static bool parse_key(const char *text, struct mr_key *key)
{
    const char *quotes = "\"'";
    uint8_t bytes[MR_KEY_DIGITS * 4 / 5];
    text += strspn(text, quotes);
    if (strspn(text, MR_Z85_DIGITS) != MR_KEY_DIGITS)
        return false;
    memcpy(key->text, text, MR_KEY_DIGITS);
    key->text[MR_KEY_DIGITS] = '\0';
    text += MR_KEY_DIGITS;
    return is_over(text + strspn(text, quotes)) && zmq_z85_decode(bytes, key->text);
}

static int add_key(struct mr_keys *keys, const char *text)
{
    struct mr_key *grown = reallocarray(keys->keys, keys->count + 1, sizeof *grown);
    if (!grown)
        return mr_fail(MR_ENOMEM, "no memory");
    keys->keys = grown;
    if (!parse_key(text, &grown[keys->count++]))
        return mr_fail(MR_EINVAL, "it is not a key of %d Z85 characters", MR_KEY_DIGITS);
    return 0;
}

static int parse_line(struct parser *parser, const char *line)
{
    const char *text = skip_blanks(line);
    bool is_metadata = is_heading(text, "metadata"), is_curve = is_heading(text, "curve");
    if (is_over(text) || (parser->is_in_metadata && text != line && !is_curve))
        return 0;
    parser->is_in_metadata = is_metadata;
    if (is_metadata || is_curve || value_of(text, parser->unwanted))
        return 0;
    const char *value = value_of(text, parser->wanted);
    return add_key(parser->keys, value ? value : text);
}

static int read_file(const char *path, bool is_secret, struct mr_keys *keys)
{
    static const char *const names[] = {"public-key", "secret-key"};
    struct parser parser = {names[is_secret], names[!is_secret], .keys = keys};
    struct mr_contents contents;
    int rc = mr_file_read_text(path, &contents);
    if (rc < 0)
        return rc;
    char *rest = (char *)contents.data; /* in which every line has its newline */
    for (size_t number = 1; rc == 0 && *rest; number++) {
        rc = parse_line(&parser, strsep(&rest, "\n"));
        if (rc < 0)
            mr_describe_failure("line %zu of '%s': %s", number, path, mr_last_error());
    }
    explicit_bzero(contents.data, contents.size);
    free(contents.data);
    return rc;
}

int mr_key_read(const char *path, bool is_secret, struct mr_key *out)
{
    struct mr_keys keys = {0};
    int rc = read_file(path, is_secret, &keys);
    if (rc == 0 && keys.count == 1)
        *out = keys.keys[0];
    else if (rc == 0 && keys.count)
        rc = mr_fail(MR_EINVAL, "'%s' holds %zu keys, and should hold one", path, keys.count);
    else if (rc == 0)
        rc = mr_fail(MR_EINVAL, "'%s' holds no %s", path,
                     is_secret ? "secret key; a certificate's is in its .key_secret file"
                               : "public key");
    mr_keys_free(&keys);
    return rc;
}

static int is_key_file(const struct dirent *entry)
{
    return fnmatch("*.key", entry->d_name, FNM_PERIOD) == 0;
}

static int read_folder(const char *folder, struct mr_keys *keys)
{
    struct dirent **entries;
    int rc = 0, count = scandir(folder, &entries, is_key_file, alphasort);
    if (count < 0)
        return mr_fail(MR_EINVAL, "cannot read '%s': %s", folder, mr_strerror(errno));
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        if (rc >= 0)
            rc = read_file(path, false, keys);
        free(entries[i]);
    }
    free(entries);
    return rc;
}

int mr_keys_read(const char *path, struct mr_keys *keys)
{
    struct stat file;
    if (stat(path, &file) < 0)
        return mr_fail(MR_EINVAL, "cannot read '%s': %s", path, mr_strerror(errno));
    bool is_folder = S_ISDIR(file.st_mode);
    int rc = is_folder ? read_folder(path, keys) : read_file(path, false, keys);
    if (rc == 0 && keys->count == 0)
        return mr_fail(MR_EINVAL, "'%s' holds no public key%s", path,
                       is_folder ? " in a file named *.key" : "");
    return rc;
}

bool mr_keys_have(const struct mr_keys *keys, const struct mr_key *key)
{
    for (size_t i = 0; i < keys->count; i++)
        if (strcmp(keys->keys[i].text, key->text) == 0)
            return true;
    return false;
}

void mr_keys_free(struct mr_keys *keys)
{
    if (keys->keys)
        explicit_bzero(keys->keys, keys->count * sizeof *keys->keys);
    free(keys->keys);
    *keys = (struct mr_keys){0};
}
