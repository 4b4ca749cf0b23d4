#include "scratch.h"

#include "strike.h"

#include <tests/support.h>

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *place)
{
    (void)file, (void)type, (void)place;
    return remove(path);
}

void remove_tree(const char *path)
{
    bool was_spared = is_spared;
    is_spared = true;
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    is_spared = was_spared;
}

void enter_scratch(const char *folder)
{
    remove_tree(folder);
    assert_int_equal(mkdir(folder, 0700), 0);
    assert_int_equal(chdir(folder), 0);
}

void save(const char *path, const void *bytes, size_t size)
{
    bool was_spared = is_spared;
    is_spared = true;
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    is_spared = was_spared;
}

void save_text(const char *path, const char *text)
{
    save(path, text, strlen(text));
}

const char *text_of(const char *path)
{
    static char text[16384];
    bool was_spared = is_spared;
    is_spared = true;
    FILE *file = fopen(path, "re");
    text[file ? fread(text, 1, sizeof text - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    is_spared = was_spared;
    return text;
}
