/* A stand-in for NVRTC. Whatever it is given, it makes an image of the stage `pass`. */
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include "driver.h"
#include "strike.h"

#include <runtime/step.h>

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

bool is_compiled_image(const void *image)
{
    return memcmp(image, ELFMAG, SELFMAG) == 0;
}

static nvrtcResult outcome(const char *name)
{
    return strikes_with(name, ENOMEM) ? NVRTC_ERROR_OUT_OF_MEMORY : NVRTC_SUCCESS;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

nvrtcResult nvrtcCreateProgram(nvrtcProgram *out, const char *source, const char *name, int count,
                               const char *const *texts, const char *const *names)
{
    (void)source, (void)name, (void)count, (void)texts, (void)names;
    nvrtcResult result = outcome(__func__);
    *out = NULL;
    stand_in.resources += result == NVRTC_SUCCESS;
    return result;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *program)
{
    (void)program;
    stand_in.resources--;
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
