/* Device memory is exported as a descriptor, not as an IPC handle. The driver then keeps it until
 * the last process lets go, and a process can import its own. */
#include "sharing.h"

#include "driver.h"

#define AS_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

int mr_cuda_pin(const struct mr_device *device, const struct mr_region *region)
{
    CUdevice gpu;
    int is_able = 0;
    const CUdevice_attribute ability = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    if (mr_driver.cuDeviceGet(&gpu, (int)device->index) ||
        mr_driver.cuDeviceGetAttribute(&is_able, ability, gpu) || !is_able)
        return mr_fail(MR_EDEVICE, "%s cannot reach pinned memory at the host's address",
                       device->name);
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    int rc = mr_driver_check(
        mr_driver.cuMemHostRegister(region->memory, region->bytes,
                                    CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        "pin host memory");
    mr_driver_leave(mode);
    return rc;
}

void mr_cuda_unpin(const struct mr_device *device, const struct mr_region *region)
{
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    mr_driver.cuMemHostUnregister(region->memory);
    mr_driver_leave(mode);
}

static CUresult create(CUmemLocation location, size_t *bytes, CUmemGenericAllocationHandle *out)
{
    const CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes = AS_DESCRIPTOR,
                                      .location = location};
    size_t unit = 1;
    CUresult result =
        mr_driver.cuMemGetAllocationGranularity(&unit, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    *bytes = (*bytes + unit - 1) / unit * unit;
    if (result)
        return result;
    return mr_driver.cuMemCreate(out, *bytes, &kind, 0);
}

static CUresult map(CUmemLocation location, CUmemGenericAllocationHandle handle, size_t bytes,
                    struct mr_region *out)
{
    const CUmemAccessDesc access = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr address;
    CUresult result = mr_driver.cuMemAddressReserve(&address, bytes, 0, 0, 0);
    if (result)
        return result;
    result = mr_driver.cuMemMap(address, bytes, 0, handle, 0);
    if (result) {
        mr_driver.cuMemAddressFree(address, bytes);
        return result;
    }
    memcpy(&out->memory, &address, sizeof address);
    out->bytes = bytes;
    return mr_driver.cuMemSetAccess(address, bytes, &access, 1);
}

int mr_cuda_share(const struct mr_device *device, size_t bytes, struct mr_region *out, int *fd)
{
    const CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = (int)device->index};
    CUmemGenericAllocationHandle handle;
    void *theirs = (void *)(intptr_t)*fd; /* NOLINT(performance-no-int-to-ptr): as CUDA takes it */
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    CUresult result =
        *fd < 0 ? create(location, &bytes, &handle)
                : mr_driver.cuMemImportFromShareableHandle(&handle, theirs, AS_DESCRIPTOR);
    if (result == CUDA_SUCCESS) {
        result = map(location, handle, bytes, out);
        if (result == CUDA_SUCCESS && *fd < 0)
            result = mr_driver.cuMemExportToShareableHandle(fd, handle, AS_DESCRIPTOR, 0);
        mr_driver.cuMemRelease(handle); /* the mapping keeps the memory */
    }
    mr_driver_leave(mode);
    return mr_driver_check(result, "share GPU memory between processes");
}

void mr_cuda_unshare(const struct mr_device *device, struct mr_region *region)
{
    CUstreamCaptureMode mode = mr_driver_enter(device->index);
    mr_driver.cuMemUnmap((CUdeviceptr)region->memory, region->bytes);
    mr_driver.cuMemAddressFree((CUdeviceptr)region->memory, region->bytes);
    mr_driver_leave(mode);
    region->memory = NULL;
}
