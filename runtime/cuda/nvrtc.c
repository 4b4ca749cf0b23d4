/* Compiles a stage for the GPU with NVRTC, which is loaded only when the cache lacks the result. */
#include "driver.h"

#include <runtime/custom/build.h>

#include <dlfcn.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CALLS(X)                                                                                   \
    X(nvrtcCreateProgram)                                                                          \
    X(nvrtcDestroyProgram)                                                                         \
    X(nvrtcCompileProgram)                                                                         \
    X(nvrtcGetProgramLogSize)                                                                      \
    X(nvrtcGetProgramLog)                                                                          \
    X(nvrtcGetCUBINSize)                                                                           \
    X(nvrtcGetCUBIN)

#define SYMBOL(name) {#name, offsetof(struct nvrtc, name)},

struct nvrtc {
    CALLS(MR_DRIVER_FIELD)
};

static void *open_library(void)
{
    static const char *const names[] = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2",
                                        "libnvrtc.so", "/usr/local/cuda/lib64/libnvrtc.so"};
    void *library = NULL;
    for (size_t i = 0; !library && i < sizeof names / sizeof *names; i++)
        library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    return library;
}

static int open_nvrtc(struct nvrtc *nvrtc)
{
    static const struct mr_symbol symbols[] = {CALLS(SYMBOL)};
    void *library = open_library();
    if (!library)
        return mr_fail(MR_EINVAL, "libnvrtc.so was not found; install the CUDA toolkit, or compile "
                                  "the stage ahead of time");
    return mr_bind_symbols(library, "NVRTC", symbols, sizeof symbols / sizeof *symbols, nvrtc);
}

static int fail_in_nvrtc(nvrtcResult result)
{
    return result == NVRTC_ERROR_OUT_OF_MEMORY
               ? mr_fail(MR_ENOMEM, "no memory for NVRTC")
               : mr_fail(MR_ENOMEM, "NVRTC cannot start (error %d)", (int)result);
}

static int report(const struct nvrtc *nvrtc, nvrtcProgram program)
{
    size_t size = 0;
    nvrtc->nvrtcGetProgramLogSize(program, &size);
    char *log = calloc(1, size + 1);
    if (log)
        nvrtc->nvrtcGetProgramLog(program, log);
    int rc = mr_fail(MR_EINVAL, "it does not compile:\n%.2000s", log ? log : "");
    free(log);
    return rc;
}

static int save(const struct nvrtc *nvrtc, nvrtcProgram program, const char *output)
{
    size_t size = 0;
    char *image = nvrtc->nvrtcGetCUBINSize(program, &size) == NVRTC_SUCCESS ? malloc(size) : NULL;
    int rc = image && nvrtc->nvrtcGetCUBIN(program, image) == NVRTC_SUCCESS
                 ? mr_build_write(output, image, size)
                 : mr_fail(MR_ENOMEM, "no memory for the compiled stage");
    free(image);
    return rc;
}

/* NVRTC has no C library, and device.h gives what a stage may use of these. */
static const char *const stand_ins[] = {"limits.h", "math.h",   "stdbool.h",
                                        "stddef.h", "stdint.h", "string.h"};

static int create(const struct nvrtc *nvrtc, const struct mr_build *build, nvrtcProgram *program)
{
    size_t own = build->has_mark ? build->file_count : 0;
    size_t count = own + sizeof stand_ins / sizeof *stand_ins;
    const char **names = calloc(2 * count, sizeof *names);
    if (!names)
        return mr_fail(MR_ENOMEM, "no memory");
    const char **texts = names + count;
    for (size_t i = 0; i < count; i++) {
        names[i] = i < own ? build->files[i].name : stand_ins[i - own];
        texts[i] = i < own ? build->files[i].text : "#include <millrace/device.h>\n";
    }
    char unit[PATH_MAX];
    snprintf(unit, sizeof unit, "#include \"%s/kernels/consumer.c\"\n", build->root);
    nvrtcResult result =
        nvrtc->nvrtcCreateProgram(program, unit, "stage", (int)count, texts, names);
    free(names);
    return result == NVRTC_SUCCESS ? 0 : fail_in_nvrtc(result);
}

static int compile(const struct mr_build *build, const char *architecture, const char *output)
{
    const char *words[MR_BUILD_MAX_WORDS + 5] = {architecture, "-std=c++17", "-default-device",
                                                 "-w", "-Drestrict=__restrict__"};
    memcpy(words + 5, build->words, build->word_count * sizeof *words);
    struct nvrtc nvrtc;
    nvrtcProgram program;
    int rc = open_nvrtc(&nvrtc);
    rc = rc < 0 ? rc : create(&nvrtc, build, &program);
    if (rc < 0)
        return rc;
    nvrtcResult result = nvrtc.nvrtcCompileProgram(program, (int)build->word_count + 5, words);
    if (result == NVRTC_SUCCESS)
        rc = save(&nvrtc, program, output);
    else
        rc = result == NVRTC_ERROR_OUT_OF_MEMORY ? fail_in_nvrtc(result) : report(&nvrtc, program);
    nvrtc.nvrtcDestroyProgram(&program);
    return rc;
}

int mr_build_for_gpu(struct mr_build *build, uint32_t architecture, char path[PATH_MAX])
{
    char flag[32];
    snprintf(flag, sizeof flag, "-arch=sm_%u", architecture);
    return mr_build_cached(build, flag, "cubin", compile, path);
}
