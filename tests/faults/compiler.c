/* A mock of NVRTC. Whatever it is given, it makes an image of the stage `pass`. */
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include "driver.h"
#include "wrap.h"

#include <runtime/stage/instance.h>

#include <elf.h>
#include <errno.h>
#include <string.h>

extern const struct mr_stage mr_stage_pass;

/* The least of an ELF file in which the library can find a stage's declarations. */
struct image {
    Elf64_Ehdr header;
    Elf64_Shdr sections[2];
    Elf64_Sym symbol;
    char name[sizeof "mr_stage_info"];
    struct mr_stage_info info;
};

static const int architectures[] = {75, 80, 90, 100, 120};
static struct nvrtc_copy opened; /* the latest */

bool opens_compiler(const char *name)
{
    opened = (struct nvrtc_copy){NULL, CUDA_VERSION, 120};
    if (!machine.compilers[0].name)
        return true;
    for (int i = 0; i < MOCK_COMPILERS; i++) {
        opened = machine.compilers[i];
        if (opened.name && strcmp(opened.name, name) == 0)
            return true;
    }
    return false;
}

bool is_compiled_image(const void *image)
{
    return memcmp(image, ELFMAG, SELFMAG) == 0;
}

static nvrtcResult outcome(const char *name)
{
    return strikes_with(name, ENOMEM) ? NVRTC_ERROR_OUT_OF_MEMORY : NVRTC_SUCCESS;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

nvrtcResult nvrtcVersion(int *major, int *minor)
{
    *major = opened.version / 1000;
    *minor = opened.version % 1000 / 10;
    return strikes(__func__) ? NVRTC_ERROR_INVALID_INPUT : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int *count)
{
    *count = 0;
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++)
        *count += architectures[i] <= opened.newest_architecture;
    return strikes(__func__) ? NVRTC_ERROR_INVALID_INPUT : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *out)
{
    for (size_t i = 0; i < sizeof architectures / sizeof *architectures; i++)
        if (architectures[i] <= opened.newest_architecture)
            out[i] = architectures[i];
    return strikes(__func__) ? NVRTC_ERROR_INVALID_INPUT : NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *out, const char *source, const char *name, int count,
                               const char *const *texts, const char *const *names)
{
    (void)source, (void)name, (void)count, (void)texts, (void)names;
    nvrtcResult result = outcome(__func__);
    *out = NULL;
    mock_driver.resources += result == NVRTC_SUCCESS;
    return result;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program)
{
    (void)program;
    mock_driver.resources--;
    return outcome(__func__);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char *const *words)
{
    (void)program, (void)count, (void)words;
    return outcome(__func__);
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t *size)
{
    (void)program;
    *size = 1;
    return outcome(__func__);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char *log)
{
    (void)program;
    *log = '\0';
    return outcome(__func__);
}

/* The IR is the same text as the PTX. A toolkit's header has only one of the IR's two names. */
#define TEXT_GETTERS(kind)                                                                         \
    __attribute__((visibility("default")))                                                         \
    nvrtcResult nvrtcGet##kind##Size(nvrtcProgram program, size_t *size)                           \
    {                                                                                              \
        (void)program;                                                                             \
        *size = sizeof MOCK_PTX;                                                                   \
        return outcome(__func__);                                                                  \
    }                                                                                              \
    __attribute__((visibility("default")))                                                         \
    nvrtcResult nvrtcGet##kind(nvrtcProgram program, char *out)                                    \
    {                                                                                              \
        (void)program;                                                                             \
        memcpy(out, MOCK_PTX, sizeof MOCK_PTX);                                                    \
        return outcome(__func__);                                                                  \
    }

TEXT_GETTERS(PTX)
TEXT_GETTERS(LTOIR)
TEXT_GETTERS(NVVM)

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t *size)
{
    (void)program;
    *size = sizeof(struct image);
    return outcome(__func__);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char *out)
{
    const struct image image = {
        {ELFMAG, .e_shoff = offsetof(struct image, sections), .e_shnum = 2},
        {{0},
         {.sh_type = SHT_SYMTAB,
          .sh_offset = offsetof(struct image, symbol),
          .sh_size = sizeof image.symbol}},
        {.st_name = offsetof(struct image, name), .st_value = offsetof(struct image, info)},
        "mr_stage_info",
        *mr_stage_pass.info,
    };
    (void)program;
    memcpy(out, &image, sizeof image);
    return outcome(__func__);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
