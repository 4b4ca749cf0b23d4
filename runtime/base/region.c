#include "region.h"

#include "error.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int mr_region_make(size_t bytes, struct mr_region *out, int *fd)
{
    int file = memfd_create("millrace", MFD_CLOEXEC | MFD_ALLOW_SEALING), rc;
    if (file < 0 || ftruncate(file, (off_t)bytes) < 0 ||
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)
        rc = mr_fail(MR_ENOMEM, "cannot share %zu bytes: %s", bytes, mr_strerror(errno));
    else
        rc = mr_region_map(file, bytes, out);
    if (rc == 0)
        *fd = file;
    else if (file >= 0)
        close(file);
    return rc;
}

int mr_region_map(int fd, size_t bytes, struct mr_region *out)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return mr_fail(MR_ENOMEM, "cannot map %zu shared bytes: %s", bytes, mr_strerror(errno));
    madvise(memory, bytes, MADV_DONTFORK);
    *out = (struct mr_region){memory, bytes};
    return 0;
}

void mr_region_unmap(struct mr_region *region)
{
    if (region->memory)
        munmap(region->memory, region->bytes);
    region->memory = NULL;
}

void *mr_allocate_lines(size_t bytes)
{
    bytes = (bytes + 127) & ~(size_t)127;
    void *memory = aligned_alloc(128, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}
