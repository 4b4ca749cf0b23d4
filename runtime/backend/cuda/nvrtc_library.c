/* A driver loads cubins from an NVRTC of its own major version or an older one, and compiles PTX
 * only from one that is no newer than itself. The first copy that knows the GPU is taken. Failing
 * that, it is the first whose PTX the driver can compile. */
#include "nvrtc_library.h"

#include "toolkit.h"

#include <runtime/base/error.h>

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define OLDEST_MAJOR 11
#define OLDEST_VERSION 11040 /* the first with -dlto */
#define MOST_ARCHITECTURES 256

#define SYMBOL(name) {#name, offsetof(struct mr_nvrtc, name)},

struct search {
    struct mr_toolkit_search toolkit;
    uint32_t architecture;
    struct mr_nvrtc best; /* its library is NULL until one will do */
    char refusal[512];    /* why the first that was found would not do */
};

static int bind_calls(struct mr_nvrtc *nvrtc)
{
    static const struct mr_symbol symbols[] = {MR_NVRTC_CALLS(SYMBOL)};
    int rc =
        mr_bind_symbols(nvrtc->library, "NVRTC", symbols, sizeof symbols / sizeof *symbols, nvrtc);
    if (rc < 0)
        return rc;
    int major, minor;
    if (nvrtc->nvrtcVersion(&major, &minor) != NVRTC_SUCCESS)
        return mr_fail(MR_EINVAL, "NVRTC does not give its version");
    nvrtc->version = 1000 * major + 10 * minor;
    if (nvrtc->version < OLDEST_VERSION)
        return mr_fail(MR_EINVAL, "NVRTC %d.%d is older than 11.4", major, minor);
    const struct mr_symbol for_ir[] = {
        {major < 12 ? "nvrtcGetNVVMSize" : "nvrtcGetLTOIRSize",
         offsetof(struct mr_nvrtc, get_ir_size)},
        {major < 12 ? "nvrtcGetNVVM" : "nvrtcGetLTOIR", offsetof(struct mr_nvrtc, get_ir)}};
    return mr_bind_symbols(nvrtc->library, "NVRTC", for_ir, 2, nvrtc);
}

static int pick_architecture(struct mr_nvrtc *nvrtc, uint32_t wanted)
{
    int count = 0, known[MOST_ARCHITECTURES];
    if (nvrtc->nvrtcGetNumSupportedArchs(&count) != NVRTC_SUCCESS || count > MOST_ARCHITECTURES ||
        nvrtc->nvrtcGetSupportedArchs(known) != NVRTC_SUCCESS)
        return mr_fail(MR_EINVAL, "NVRTC does not list its architectures");
    for (int i = 0; i < count && (uint32_t)known[i] <= wanted; i++) /* they ascend */
        nvrtc->architecture = (uint32_t)known[i];

    int major = nvrtc->version / 1000, minor = nvrtc->version % 1000 / 10;
    if (major > mr_driver.version / 1000)
        return mr_fail(MR_EINVAL, "NVRTC %d.%d is too new for the driver", major, minor);
    if (nvrtc->architecture == wanted)
        return 0;
    if (!nvrtc->architecture || nvrtc->version > mr_driver.version)
        return mr_fail(MR_EINVAL, "NVRTC %d.%d makes no code for this GPU that the driver can load",
                       major, minor);
    return 0;
}

static bool consider(struct mr_toolkit_search *toolkit, const char *name)
{
    struct search *search = (struct search *)toolkit;
    struct mr_nvrtc nvrtc = {.library = dlopen(name, RTLD_NOW | RTLD_LOCAL)};
    if (!nvrtc.library)
        return false;
    int rc = bind_calls(&nvrtc);
    if (rc == 0)
        rc = pick_architecture(&nvrtc, search->architecture);
    if (rc < 0 && !*search->refusal)
        snprintf(search->refusal, sizeof search->refusal, " (%.300s: %.150s)", name,
                 mr_last_error());
    if (rc < 0 || (search->best.library && nvrtc.architecture != search->architecture)) {
        dlclose(nvrtc.library);
        return false;
    }
    if (search->best.library)
        dlclose(search->best.library);
    search->best = nvrtc;
    return nvrtc.architecture == search->architecture;
}

/* NVRTC loads its built-in functions by their library's bare name, and not every wheel tells the
 * loader where that is. A library that is loaded already is found by that name. */
static void finish_loading(struct mr_nvrtc *nvrtc)
{
    void *address;
    memcpy(&address, &nvrtc->nvrtcVersion, sizeof address);
    Dl_info where;
    const char *slash = dladdr(address, &where) ? strrchr(where.dli_fname, '/') : NULL;
    if (!slash)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - where.dli_fname),
             where.dli_fname, nvrtc->version / 1000, nvrtc->version % 1000 / 10);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
    struct stat file;
    if (stat(where.dli_fname, &file) == 0)
        nvrtc->file_bytes = (uint64_t)file.st_size;
}

int mr_nvrtc_open(uint32_t architecture, struct mr_nvrtc *out)
{
    struct search search = {.toolkit.consider = consider, .architecture = architecture};
    int major = mr_driver.version / 1000;
    for (int each = major; each >= OLDEST_MAJOR && !search.toolkit.is_over; each--) {
        char name[32];
        snprintf(name, sizeof name, "libnvrtc.so.%d%s", each, each == 11 ? ".2" : "");
        mr_toolkit_look_for(&search.toolkit, name);
    }
    if (search.best.library) {
        *out = search.best;
        finish_loading(out);
        return 0;
    }
    char wheel[48];
    snprintf(wheel, sizeof wheel, major < 13 ? "nvidia-cuda-nvrtc-cu%d" : "nvidia-cuda-nvrtc~=%d.0",
             major);
    return mr_fail(MR_EINVAL,
                   "no NVRTC was found that suits sm_%u and a driver for CUDA %d.%d%s; install a "
                   "CUDA %d toolkit, or pip's %s, or compile the stage ahead of time",
                   architecture, major, mr_driver.version % 1000 / 10, search.refusal, major,
                   wheel);
}
