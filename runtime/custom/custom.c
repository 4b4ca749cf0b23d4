#include "custom.h"

#include "build.h"

#include <runtime/pipeline.h>

#include <dlfcn.h>
#include <elf.h>
#include <stdlib.h>

static int load_library(struct mr_custom *custom, const char *path)
{
    custom->library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!custom->library)
        return mr_fail(MR_EINVAL, "cannot load it: %s", dlerror());
    const struct mr_stage *stage = dlsym(custom->library, "mr_stage_module");
    if (!stage)
        return mr_fail(MR_EINVAL, "it is no stage; build one with millrace_add_stage_module()");
    int rc = mr_check_layout("stage", stage->layout_version, MR_LAYOUT_VERSION);
    if (rc == 0)
        custom->stage = *stage;
    return rc;
}

static const void *bytes_at(struct mr_contents image, uint64_t offset, uint64_t size)
{
    return offset <= image.size && size <= image.size - offset ? image.data + offset : NULL;
}

/* A cubin is an ELF file, so a constant can be read from it without loading it on a GPU. */
static const void *find_constant(struct mr_contents image, const char *name, size_t size)
{
    const Elf64_Ehdr *header = bytes_at(image, 0, sizeof *header);
    const Elf64_Shdr *sections =
        header ? bytes_at(image, header->e_shoff, header->e_shnum * sizeof *sections) : NULL;
    for (unsigned i = 0; sections && i < header->e_shnum; i++) {
        const Elf64_Shdr *table = &sections[i];
        const Elf64_Sym *symbols = bytes_at(image, table->sh_offset, table->sh_size);
        if (table->sh_type != SHT_SYMTAB || !symbols || table->sh_link >= header->e_shnum)
            continue;
        for (const Elf64_Sym *s = symbols; s < symbols + table->sh_size / sizeof *s; s++) {
            const char *text = bytes_at(image, sections[table->sh_link].sh_offset + s->st_name, 1);
            if (text && strcmp(text, name) == 0 && s->st_shndx < header->e_shnum)
                return bytes_at(image, sections[s->st_shndx].sh_offset + s->st_value, size);
        }
    }
    return NULL;
}

static int load_image(struct mr_custom *custom, const char *path)
{
    int rc = mr_file_read(path, &custom->image);
    const void *info =
        rc < 0 ? NULL : find_constant(custom->image, "mr_stage_info", sizeof custom->info);
    if (!info)
        return rc < 0 ? rc : mr_fail(MR_EINVAL, "the cached '%s' is damaged; delete it", path);
    memcpy(&custom->info, info, sizeof custom->info);
    return 0;
}

static bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

/* On a GPU, the host's compiler is needed only for a stage that has a set-up. */
static int compile(struct mr_custom *custom, struct mr_build *build, uint32_t architecture)
{
    char path[PATH_MAX];
    bool for_cuda = architecture != 0;
    bool is_cuda_only = ends_with(build->source, ".cu");
    int rc = 0;
    if (is_cuda_only && !for_cuda)
        return mr_fail(MR_EINVAL, "a .cu file needs the cuda back end; a .c file runs on both");
    if (for_cuda) {
        rc = mr_build_for_gpu(build, architecture, path);
        rc = rc < 0 ? rc : load_image(custom, path);
    }
    if (rc == 0 && is_cuda_only && custom->info.has_setup)
        return mr_fail(MR_EINVAL, "a .cu file cannot have a set-up; use a .c file");
    if (rc == 0 && (!for_cuda || custom->info.has_setup)) {
        rc = mr_build_for_host(build, path);
        rc = rc < 0 ? rc : load_library(custom, path);
    }
    if (for_cuda) {
        custom->stage.info = &custom->info;
        custom->stage.kernel.image = custom->image.data;
    }
    return rc;
}

int mr_custom_open(const struct mr_spec *spec, uint32_t architecture, struct mr_custom **out)
{
    if (!*spec->argument)
        return mr_fail(MR_EINVAL, "write custom:FILE, giving a .c, .cu or .so file");
    struct mr_custom *custom = calloc(1, sizeof *custom);
    if (!custom)
        return mr_fail(MR_ENOMEM, "no memory for a stage");
    struct mr_build build;
    int rc = mr_build_begin(&build, spec);
    if (rc == 0 && ends_with(spec->argument, ".so"))
        rc = build.word_count
                 ? mr_fail(MR_EINVAL, "it is compiled already, so it takes no include= or define=")
                 : load_library(custom, build.source);
    else if (rc == 0)
        rc = compile(custom, &build, architecture);
    mr_build_end(&build);
    if (rc < 0) {
        mr_custom_close(custom);
        return rc;
    }
    *out = custom;
    return 0;
}

void mr_custom_close(struct mr_custom *custom)
{
    if (!custom)
        return;
    if (custom->library)
        dlclose(custom->library);
    free(custom->image.data);
    free(custom);
}

void mr_custom_strip(struct mr_spec *spec)
{
    size_t kept = 0;
    for (size_t i = 0; i < spec->option_count; i++)
        if (!mr_build_flag_for(spec->options[i].name))
            spec->options[kept++] = spec->options[i];
    spec->option_count = kept;
    spec->argument = "";
}
