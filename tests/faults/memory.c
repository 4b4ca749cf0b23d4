/* The mock driver's memory. What can be exported is a memfd, and its handle a descriptor. */
#pragma GCC visibility push(default)
#include "driver.h"
#pragma GCC visibility pop

#include "strike.h"

#include <runtime/backend/backend.h>

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_BLOCKS 1024
#define UNIT_BYTES 8192U

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct block {
    CUdeviceptr first, end;
    CUcontext context; /* NULL for host memory that is registered, which is every GPU's */
} blocks[MOST_BLOCKS];
static size_t block_count;

static void note_block(CUdeviceptr first, size_t bytes, CUcontext context)
{
    pthread_mutex_lock(&mutex);
    if (block_count == MOST_BLOCKS)
        abort();
    blocks[block_count++] = (struct block){first, first + bytes, context};
    pthread_mutex_unlock(&mutex);
}

static void forget_block(CUdeviceptr first, const char *name)
{
    pthread_mutex_lock(&mutex);
    size_t i = 0;
    while (i < block_count && blocks[i].first != first)
        i++;
    if (i < block_count)
        blocks[i] = blocks[--block_count];
    else
        mock_driver.offence = name;
    pthread_mutex_unlock(&mutex);
}

/* All zero if no block has any of those bytes. */
static struct block find_block(CUdeviceptr first, size_t bytes)
{
    struct block found = {0};
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < block_count; i++)
        if (blocks[i].first < first + bytes && first < blocks[i].end)
            found = blocks[i];
    pthread_mutex_unlock(&mutex);
    return found;
}

void check_memory(const void *memory, const char *name)
{
    CUcontext owner = find_block((CUdeviceptr)memory, 1).context;
    if (memory && !owner)
        mock_driver.offence = name;
    check_owner(owner, name);
}

void check_pinned(const void *memory, size_t bytes, const char *name)
{
    for (CUdeviceptr at = (CUdeviceptr)memory; at < (CUdeviceptr)memory + bytes;) {
        struct block block = find_block(at, 1);
        if (!block.end || block.context) {
            mock_driver.offence = name;
            return;
        }
        at = block.end;
    }
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */

CUresult cuMemHostAlloc(void **out, size_t bytes, unsigned flags)
{
    if (admit(__func__) || flags != (CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = acquire(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *out, size_t bytes)
{
    if (admit(__func__))
        return CUDA_ERROR_OUT_OF_MEMORY;
    *out = (CUdeviceptr)acquire(bytes);
    note_block(*out, bytes, current_context());
    current_context()->allocations++;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *memory)
{
    return release(memory, admit_after_kernels(__func__));
}

CUresult cuMemFree(CUdeviceptr memory)
{
    check_memory((void *)memory, __func__);
    current_context()->allocations--;
    forget_block(memory, __func__);
    return release((void *)memory, admit_after_kernels(__func__));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream)
{
    CUresult result = stream ? admit(__func__) : CUDA_ERROR_INVALID_HANDLE;
    check_memory((void *)to, __func__);
    if (result == CUDA_SUCCESS)
        memcpy((void *)to, from, bytes);
    return result;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    CUresult result = stream ? admit(__func__) : CUDA_ERROR_INVALID_HANDLE;
    check_memory((void *)from, __func__);
    if (result == CUDA_SUCCESS)
        mr_cpu_backend.peek(NULL, to, (const uint64_t *)from, bytes, NULL);
    return result;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream)
{
    CUresult result = stream ? admit(__func__) : CUDA_ERROR_INVALID_HANDLE;
    check_memory((void *)to, __func__);
    if (result == CUDA_SUCCESS)
        memset((void *)to, value, bytes);
    return result;
}

/* ---- Sharing ---- */

static CUresult count_in(CUresult result)
{
    mock_driver.resources += result == CUDA_SUCCESS;
    return result;
}

CUresult cuMemHostRegister(void *memory, size_t bytes, unsigned flags)
{
    if (!memory || !bytes || flags != (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
        return CUDA_ERROR_INVALID_VALUE;
    if (find_block((CUdeviceptr)memory, bytes).end)
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    for (uint32_t spins = 0; mock_driver.stalls_pinning; spins++) {
        mock_driver.has_stalled = true;
        mr_pause(spins);
    }
    if (mock_driver.pins_after_kernels ? admit_after_kernels(__func__) : admit(__func__))
        return CUDA_ERROR_OUT_OF_MEMORY;
    note_block((CUdeviceptr)memory, bytes, NULL);
    return count_in(CUDA_SUCCESS);
}

CUresult cuMemHostUnregister(void *memory)
{
    forget_block((CUdeviceptr)memory, __func__);
    return release(NULL, admit_after_kernels(__func__));
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags which)
{
    (void)kind, (void)which;
    *out = UNIT_BYTES;
    return admit(__func__);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t bytes,
                     const CUmemAllocationProp *kind, unsigned long long flags)
{
    if (admit(__func__) || bytes % UNIT_BYTES || flags || !kind->requestedHandleTypes)
        return CUDA_ERROR_OUT_OF_MEMORY;
    is_spared = true;
    int fd = memfd_create("device", MFD_CLOEXEC), rc = ftruncate(fd, (off_t)bytes);
    is_spared = false;
    *out = (CUmemGenericAllocationHandle)fd;
    return rc < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    close((int)handle);
    return admit(__func__);
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    if (admit(__func__) || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || flags)
        return CUDA_ERROR_NOT_SUPPORTED;
    *(int *)out = dup((int)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, void *fd,
                                        CUmemAllocationHandleType type)
{
    if (admit(__func__) || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_NOT_SUPPORTED;
    *out = (CUmemGenericAllocationHandle)dup((int)(intptr_t)fd);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    if (admit(__func__) || alignment || hint || flags)
        return CUDA_ERROR_OUT_OF_MEMORY;
    is_spared = true;
    *out = (CUdeviceptr)mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    is_spared = false;
    return count_in(CUDA_SUCCESS);
}

CUresult cuMemAddressFree(CUdeviceptr first, size_t bytes)
{
    munmap((void *)first, bytes);
    return release(NULL, admit(__func__));
}

CUresult cuMemMap(CUdeviceptr first, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    if (admit(__func__) || offset || flags)
        return CUDA_ERROR_OUT_OF_MEMORY;
    is_spared = true;
    void *memory = mmap((void *)first, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)handle, 0);
    is_spared = false;
    note_block(first, bytes, current_context());
    return count_in(memory == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS);
}

CUresult cuMemSetAccess(CUdeviceptr first, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    if (admit(__func__) || count != 1 || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return CUDA_ERROR_OUT_OF_MEMORY;
    mprotect((void *)first, bytes, PROT_READ | PROT_WRITE);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr first, size_t bytes)
{
    (void)bytes;
    forget_block(first, __func__);
    return release(NULL, admit(__func__));
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */
