#include "driver.h"

#include <runtime/base/error.h>

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define QUOTE_EXPANDED(name) #name
#define SYMBOL(name) {QUOTE_EXPANDED(name), offsetof(struct mr_driver, name)},

struct mr_driver mr_driver;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

int mr_bind_symbols(void *library, const char *title, const struct mr_symbol *symbols, size_t count,
                    void *table)
{
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return mr_fail(MR_EDEVICE, "%s is too old: it lacks %s", title, symbols[i].name);
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return 0;
}

int mr_driver_check(CUresult result, const char *what)
{
    const char *text = NULL;
    if (result == CUDA_SUCCESS)
        return 0;
    mr_driver.cuGetErrorString(result, &text);
    return mr_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? MR_ENOMEM : MR_EDEVICE,
                   "cannot %s: %s (CUDA error %d)", what, text ? text : "unknown", (int)result);
}

static int refuse_driver(const char *need)
{
    return mr_fail(MR_EDEVICE,
                   "the NVIDIA driver is for CUDA %d.%d, and this build is for CUDA %d.%d; install "
                   "%s, or rebuild with a toolkit no newer than the driver",
                   mr_driver.version / 1000, mr_driver.version % 1000 / 10, CUDA_VERSION / 1000,
                   CUDA_VERSION % 1000 / 10, need);
}

/* cuInit succeeds on a driver that cannot load the build's cubins. Those load on any driver of the
 * toolkit's major version, and the calls that are made here are all in 11.4. */
static int check_version(void *library)
{
#if CUDA_VERSION >= 14000
    const char *need = "a newer driver";
#elif CUDA_VERSION >= 13000
    const char *need = "driver 580 or later";
#elif CUDA_VERSION >= 12000
    const char *need = "driver 525 or later";
#else
    const char *need = "driver 470 or later";
#endif
    static const struct mr_symbol symbol[] = {SYMBOL(cuDriverGetVersion) SYMBOL(cuGetErrorString)};
    int rc = mr_bind_symbols(library, "the NVIDIA driver", symbol, 2, &mr_driver);
    if (rc == 0)
        rc = mr_driver_check(mr_driver.cuDriverGetVersion(&mr_driver.version),
                             "learn the driver's version");
    if (rc < 0)
        return rc;
    if (mr_driver.version / 1000 < CUDA_VERSION / 1000 || mr_driver.version < 11040)
        return refuse_driver(need);
    return 0;
}

/* A cubin runs on GPUs of its own major version, from its minor one on. */
int mr_driver_check_architecture(uint32_t architecture)
{
    static const uint32_t built[] = {MR_BUILT_ARCHITECTURES};
    if (mr_driver.version >= CUDA_VERSION)
        return 0;
    for (size_t i = 0; i < sizeof built / sizeof *built; i++)
        if (built[i] / 10 == architecture / 10 && built[i] <= architecture)
            return 0;
    char need[96];
    snprintf(need, sizeof need, "a newer driver, add %u to MILLRACE_ARCHITECTURES", architecture);
    return refuse_driver(need);
}

static int start_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return mr_fail(MR_EDEVICE, "no NVIDIA driver: libcuda.so.1 was not found");
    static const struct mr_symbol symbols[] = { MR_DRIVER_CALLS(SYMBOL) };
    int rc = check_version(library); /* first, since an old driver lacks some of the symbols */
    if (rc == 0)
        rc = mr_bind_symbols(library, "the NVIDIA driver", symbols,
                             sizeof symbols / sizeof *symbols, &mr_driver);
    if (rc < 0)
        return rc;
    return mr_driver_check(mr_driver.cuInit(0), "start CUDA");
}

int mr_driver_open(void)
{
    static _Atomic pid_t owner; /* the process that has started CUDA, or is starting it */
    pid_t self = getpid(), first = owner;
    if (first && first != self)
        return mr_fail(MR_EDEVICE, "CUDA was started before this process was forked, and cannot be "
                                   "used in it; fork first, or run a new program");
    owner = self;
    pthread_mutex_lock(&mutex);
    int rc = mr_driver.is_open ? 0 : start_driver();
    mr_driver.is_open = rc == 0;
    owner = rc == 0 ? self : 0;
    pthread_mutex_unlock(&mutex);
    return rc;
}

static int make_context(uint32_t index)
{
    CUdevice device;
    CUcontext context;
    int rc = mr_driver_check(mr_driver.cuDeviceGet(&device, (int)index), "find a GPU");
    if (rc == 0)
        rc = mr_driver_check(mr_driver.cuDevicePrimaryCtxRetain(&context, device),
                             "make a context on the GPU");
    if (rc == 0)
        mr_driver.contexts[index] = context;
    return rc;
}

int mr_driver_connect(uint32_t index)
{
    pthread_mutex_lock(&mutex);
    int rc = mr_driver.contexts[index] ? 0 : make_context(index);
    pthread_mutex_unlock(&mutex);
    return rc;
}

CUstreamCaptureMode mr_driver_enter(uint32_t index)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    mr_driver.cuCtxPushCurrent(mr_driver.contexts[index]);
    mr_driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void mr_driver_leave(CUstreamCaptureMode before)
{
    CUcontext popped;
    mr_driver.cuThreadExchangeStreamCaptureMode(&before);
    mr_driver.cuCtxPopCurrent(&popped);
}
