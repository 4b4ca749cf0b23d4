/* An entry is its sections, one after another, and then a trailer. */
#include "cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define MOST_ATTEMPTS 3
#define THIN_ARCHIVE "!<thin>\n" /* which only names its members, and so hides their changes */

struct trailer {
    uint64_t sizes[MR_SECTION_COUNT];
    struct mr_digest checksum; /* of the key, and of every byte before this */
};

void mr_digest_add(struct mr_digest *digest, const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(data, size);
    const uint64_t both[] = {digest->low, digest->high, hash.low64, hash.high64};
    hash = XXH3_128bits(both, sizeof both);
    *digest = (struct mr_digest){hash.low64, hash.high64};
}

void mr_digest_add_text(struct mr_digest *digest, const struct mr_build *build, const char *text,
                        size_t size)
{
    const char *end = text + size, *found;
    size_t root_size = strlen(build->root);
    while ((found = memmem(text, (size_t)(end - text), build->root, root_size))) {
        mr_digest_add(digest, text, (size_t)(found - text));
        text = found + root_size;
    }
    mr_digest_add(digest, text, (size_t)(end - text));
}

int mr_digest_add_objects(struct mr_digest *digest, const struct mr_objects *objects)
{
    for (size_t i = 0; i < objects->count; i++) {
        struct mr_contents file;
        int rc = mr_file_read(objects->paths[i], &file);
        if (rc < 0)
            return rc;
        mr_digest_add(digest, file.data, file.size);
        bool is_thin = strncmp((const char *)file.data, THIN_ARCHIVE, strlen(THIN_ARCHIVE)) == 0;
        free(file.data);
        if (is_thin)
            return mr_fail(MR_EINVAL, "object: '%s' is a thin archive; give its members instead",
                           objects->paths[i]);
    }
    return 0;
}

void mr_compiled_free(struct mr_compiled *compiled)
{
    for (int i = 0; i < MR_SECTION_COUNT; i++)
        free(compiled->sections[i].data);
    *compiled = (struct mr_compiled){0};
}

static struct mr_digest checksum_of(struct mr_digest key, struct mr_contents file)
{
    mr_digest_add(&key, file.data, file.size - sizeof key);
    return key;
}

static bool is_sound(struct mr_digest key, struct mr_contents file, struct trailer *trailer)
{
    if (file.size < sizeof *trailer)
        return false;
    memcpy(trailer, file.data + file.size - sizeof *trailer, sizeof *trailer);
    return mr_digest_equals(trailer->checksum, checksum_of(key, file));
}

static int split(const uint8_t *data, const struct trailer *trailer, struct mr_compiled *out)
{
    for (int i = 0; i < MR_SECTION_COUNT; i++) {
        size_t size = trailer->sizes[i];
        if (!size)
            continue;
        uint8_t *copy = calloc(1, size + 1);
        if (!copy)
            return mr_fail(MR_ENOMEM, "no memory for the compiled stage");
        out->sections[i] = (struct mr_contents){memcpy(copy, data, size), size};
        data += size;
    }
    return 0;
}

/* Returns 1 if the entry is there and sound, and 0 if it has to be made. */
static int load(struct mr_digest key, struct mr_cache_entry *entry)
{
    struct mr_contents file;
    if (mr_file_read(entry->path, &file) < 0)
        return 0;
    struct trailer trailer;
    int rc = 0;
    if (!is_sound(key, file, &trailer))
        entry->was_damaged = true;
    else
        rc = split(file.data, &trailer, &entry->compiled) < 0 ? MR_ENOMEM : 1;
    free(file.data);
    return rc;
}

static int store(const struct mr_build *build, struct mr_digest key,
                 const struct mr_cache_entry *entry)
{
    const struct mr_contents *sections = entry->compiled.sections;
    struct trailer trailer = {0};
    struct mr_contents file = {NULL, sizeof trailer};
    for (int i = 0; i < MR_SECTION_COUNT; i++) {
        trailer.sizes[i] = sections[i].size;
        file.size += sections[i].size;
    }
    uint8_t *next = file.data = malloc(file.size);
    if (!next)
        return mr_fail(MR_ENOMEM, "no memory for the compiled stage");
    for (int i = 0; i < MR_SECTION_COUNT; i++)
        if (sections[i].size)
            next = mempcpy(next, sections[i].data, sections[i].size);
    next = mempcpy(next, trailer.sizes, sizeof trailer.sizes);
    trailer.checksum = checksum_of(key, file);
    memcpy(next, &trailer.checksum, sizeof trailer.checksum);
    int rc = mr_build_publish(build, entry->path, file.data, file.size);
    free(file.data);
    return rc;
}

static struct mr_digest name_entry(const struct mr_build *build, const struct mr_compiler *compiler,
                                   struct mr_cache_entry *entry)
{
    struct mr_digest key = compiler->version;
    mr_digest_add(&key, &entry->source, sizeof entry->source);
    snprintf(entry->path, sizeof entry->path, "%s/%016" PRIx64 "%016" PRIx64 ".%s", build->cache,
             key.high, key.low, compiler->extension);
    return key;
}

int mr_cache_fetch(const struct mr_build *build, struct mr_compiler *compiler,
                   struct mr_cache_entry *out)
{
    *out = (struct mr_cache_entry){0};
    int rc = compiler->read(compiler, build, &out->source);
    if (rc < 0)
        return rc;
    for (int attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
        struct mr_digest key = name_entry(build, compiler, out);
        rc = load(key, out);
        if (rc != 0)
            return rc < 0 ? rc : 0;
        rc = compiler->compile(compiler, build, &out->compiled);
        if (rc < 0)
            return rc;

        /* A file that was saved meanwhile would put new code under the old key. */
        struct mr_digest after = {0};
        rc = compiler->read(compiler, build, &after);
        if (rc < 0)
            return rc;
        if (mr_digest_equals(after, out->source))
            return store(build, key, out);
        out->source = after;
        mr_compiled_free(&out->compiled);
    }
    return mr_fail(MR_EINVAL, "its source is different each time that the compiler reads it");
}
