/* nvJitLink reads LTO-IR from a compiler of its own major version that is no newer than itself.
 * Nothing says which compiler made a user's IR, so the newest copy is taken. */
#include "nvjitlink_library.h"

#include "driver.h"
#include "toolkit.h"

#include <runtime/base/error.h>

#include <dlfcn.h>
#include <stdio.h>

#define OLDEST_VERSION 12030 /* the first that gives its version, and has these names */

#define SYMBOL(name, field)                                                                        \
    {                                                                                              \
        "nvJitLink" name, offsetof(struct mr_nvjitlink, field)                                     \
    }

static const struct mr_symbol symbols[] = {
    SYMBOL("Version", get_version),       SYMBOL("Create", create),
    SYMBOL("Destroy", destroy),           SYMBOL("AddData", add),
    SYMBOL("Complete", complete),         SYMBOL("GetLinkedCubinSize", cubin.get_size),
    SYMBOL("GetLinkedCubin", cubin.get),  SYMBOL("GetLinkedPtxSize", ptx.get_size),
    SYMBOL("GetLinkedPtx", ptx.get),      SYMBOL("GetErrorLogSize", error_log.get_size),
    SYMBOL("GetErrorLog", error_log.get),
};

struct search {
    struct mr_toolkit_search toolkit;
    struct mr_nvjitlink newest;
};

static bool consider(struct mr_toolkit_search *toolkit, const char *path)
{
    struct mr_nvjitlink *newest = &((struct search *)toolkit)->newest;
    struct mr_nvjitlink copy = {.library = dlopen(path, RTLD_NOW | RTLD_LOCAL)};
    if (!copy.library)
        return false;
    unsigned major, minor;
    size_t count = sizeof symbols / sizeof *symbols;
    if (mr_bind_symbols(copy.library, "nvJitLink", symbols, count, &copy) == 0 &&
        copy.get_version(&major, &minor) == 0)
        copy.version = (int)(1000 * major + 10 * minor);
    if (copy.version <= newest->version) {
        dlclose(copy.library);
        return false;
    }
    if (newest->library)
        dlclose(newest->library);
    *newest = copy;
    return false;
}

int mr_nvjitlink_open(int nvrtc_version, struct mr_nvjitlink *out)
{
    int major = nvrtc_version / 1000;
    if (major < OLDEST_VERSION / 1000)
        return mr_fail(MR_EINVAL, "object= needs CUDA 12.3 or later, and NVRTC is version %d",
                       major);
    char name[32];
    snprintf(name, sizeof name, "libnvJitLink.so.%d", major);
    struct search search = {.toolkit.consider = consider};
    mr_toolkit_look_for(&search.toolkit, name);
    int least = nvrtc_version > OLDEST_VERSION ? nvrtc_version : OLDEST_VERSION;
    if (search.newest.version >= least) {
        *out = search.newest;
        return 0;
    }
    if (search.newest.library)
        dlclose(search.newest.library);
    int minor = least % 1000 / 10;
    return mr_fail(MR_EINVAL,
                   "object= needs nvJitLink %d.%d or a later %d.x, and none was found; install "
                   "such a CUDA toolkit, or pip's nvidia-nvjitlink%s~=%d.%d",
                   major, minor, major, major == 12 ? "-cu12" : "", major, minor);
}
