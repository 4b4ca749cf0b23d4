/* What the linker's --wrap puts in place of the library's calls. The build reads the names here. */
#include "strike.h"

#include <dlfcn.h>
#include <errno.h>
#include <iconv.h>
#include <liburing.h>
#include <locale.h>
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <zmq.h>

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, cert-dcl*,
 * performance-no-int-to-ptr) */

#define WRAP(name, type, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP_CALL(name, type, parameters, arguments, failure, code)                                \
    WRAP(name, type, parameters)                                                                   \
    {                                                                                              \
        return strikes(#name) ? (errno = code, failure) : __real_##name arguments;                 \
    }

/* ---- Memory ---- */

#define MOST_ALLOCATIONS 4096

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *allocations[MOST_ALLOCATIONS];
static int count;

static void *remember(void *memory)
{
    pthread_mutex_lock(&mutex);
    if (count == MOST_ALLOCATIONS)
        abort();
    if (memory)
        allocations[count++] = memory;
    pthread_mutex_unlock(&mutex);
    return memory;
}

/* What the C library allocated for itself is not in the list. */
static void forget(const void *memory)
{
    pthread_mutex_lock(&mutex);
    for (int i = count; i--;)
        if (allocations[i] == memory)
            allocations[i] = allocations[--count];
    pthread_mutex_unlock(&mutex);
}

int live_allocations(void)
{
    pthread_mutex_lock(&mutex);
    int live = count;
    pthread_mutex_unlock(&mutex);
    return live;
}

#define WRAP_ALLOCATOR(name, parameters, arguments, old)                                           \
    WRAP(name, void *, parameters)                                                                 \
    {                                                                                              \
        if (strikes(#name))                                                                        \
            return errno = ENOMEM, NULL;                                                           \
        forget(old);                                                                               \
        return remember(__real_##name arguments);                                                  \
    }

/* clang-format off */
WRAP_ALLOCATOR(malloc, (size_t a), (a), NULL)
WRAP_ALLOCATOR(calloc, (size_t a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(aligned_alloc, (size_t a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(strdup, (const char *a), (a), NULL)
WRAP_ALLOCATOR(strndup, (const char *a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(realloc, (void *a, size_t b), (a, b), a)
WRAP_ALLOCATOR(reallocarray, (void *a, size_t b, size_t c), (a, b, c), a)

/* ---- Threads, system calls and other libraries ---- */

WRAP_CALL(pthread_create, int, (void *a, void *b, void *c, void *d), (a, b, c, d), EAGAIN, 0)
WRAP_CALL(eventfd, int, (unsigned a, int b), (a, b), -1, EMFILE)
WRAP_CALL(pipe2, int, (int *a, int b), (a, b), -1, EMFILE)
WRAP_CALL(fstat, int, (int a, void *b), (a, b), -1, EIO)
WRAP_CALL(ftruncate, int, (int a, off_t b), (a, b), -1, EIO)
WRAP_CALL(read, ssize_t, (int a, void *b, size_t c), (a, b, c), -1, EIO)
WRAP_CALL(pread, ssize_t, (int a, void *b, size_t c, off_t d), (a, b, c, d), -1, EIO)
WRAP_CALL(write, ssize_t, (int a, const void *b, size_t c), (a, b, c), -1, ENOSPC)
WRAP_CALL(socket, int, (int a, int b, int c), (a, b, c), -1, EMFILE)
WRAP_CALL(bind, int, (int a, void *b, socklen_t c), (a, b, c), -1, EADDRINUSE)
WRAP_CALL(listen, int, (int a, int b), (a, b), -1, EADDRINUSE)
WRAP_CALL(connect, int, (int a, void *b, socklen_t c), (a, b, c), -1, ENETUNREACH)
WRAP_CALL(setsockopt, int, (int a, int b, int c, void *d, socklen_t e), (a, b, c, d, e), -1, ENOMEM)
WRAP_CALL(getsockopt, int, (int a, int b, int c, void *d, void *e), (a, b, c, d, e), -1, ENOMEM)
WRAP_CALL(getaddrinfo, int, (void *a, void *b, void *c, void *d), (a, b, c, d), EAI_MEMORY, 0)
WRAP_CALL(accept4, int, (int a, void *b, void *c, int d), (a, b, c, d), -1, EMFILE)
WRAP_CALL(realpath, char *, (void *a, void *b), (a, b), NULL, ENOMEM)
WRAP_CALL(posix_spawnp, int, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f), EAGAIN, 0)
WRAP_CALL(chmod, int, (void *a, mode_t b), (a, b), -1, EROFS)
WRAP_CALL(memfd_create, int, (void *a, unsigned b), (a, b), -1, EMFILE)
WRAP_CALL(mmap, void *, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), MAP_FAILED, ENOMEM)
WRAP_CALL(epoll_create1, int, (int a), (a), -1, EMFILE)
WRAP_CALL(epoll_ctl, int, (int a, int b, int c, void *d), (a, b, c, d), -1, ENOMEM)
WRAP_CALL(fmemopen, FILE *, (void *a, size_t b, void *c), (a, b, c), NULL, ENOMEM)
WRAP_CALL(newlocale, locale_t, (int a, void *b, locale_t c), (a, b, c), NULL, ENOMEM)
WRAP_CALL(iconv_open, iconv_t, (void *a, void *b), (a, b), (iconv_t)-1, ENOMEM)
WRAP_CALL(io_uring_queue_init, int, (unsigned a, void *b, unsigned c), (a, b, c), -ENOMEM, 0)
WRAP_CALL(io_uring_register_buf_ring, int, (void *a, void *b, unsigned c), (a, b, c), -ENOMEM, 0)
WRAP_CALL(zmq_ctx_new, void *, (void), (), NULL, EMFILE)
WRAP_CALL(zmq_socket, void *, (void *a, int b), (a, b), NULL, EMFILE)
WRAP_CALL(zmq_setsockopt, int, (void *a, int b, void *c, size_t d), (a, b, c, d), -1, ENOMEM)
WRAP_CALL(zmq_socket_monitor, int, (void *a, void *b, int c), (a, b, c), -1, EMFILE)
WRAP_CALL(zmq_bind, int, (void *a, void *b), (a, b), -1, EMFILE)
WRAP_CALL(zmq_connect, int, (void *a, void *b), (a, b), -1, EMFILE)
/* clang-format on */

WRAP(free, void, (void *memory))
{
    forget(memory);
    __real_free(memory);
}

WRAP(open, int, (const char *path, int flags, mode_t mode))
{
    return strikes("open") ? (errno = EMFILE, -1) : __real_open(path, flags, mode);
}

/* The stand-ins for the driver and NVML are in this program. */
WRAP(dlopen, void *, (const char *path, int flags))
{
    if (strikes("dlopen"))
        return __real_dlopen("/", flags);
    bool is_here = strcmp(path, "libcuda.so.1") == 0 || strcmp(path, "libnvidia-ml.so.1") == 0;
    return __real_dlopen(is_here ? NULL : path, flags);
}

/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, cert-dcl*,
 * performance-no-int-to-ptr) */
