/* The C library's calls, and the system's. */
#include "wrap.h"

#include <dlfcn.h>
#include <iconv.h>
#include <locale.h>
#include <netdb.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

/* ---- What is held ---- */

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WRAP_ALLOCATOR(name, parameters, arguments, old)                                           \
    WRAP(name, void *, parameters)                                                                 \
    {                                                                                              \
        if (FAILS(name, ENOMEM))                                                                   \
            return NULL;                                                                           \
        resource_remove(MEMORY, old);                                                              \
        return resource_add(MEMORY, __real_##name arguments, NULL);                                \
    }

#define WRAP_STREAM(name, parameters, arguments, error, text)                                      \
    WRAP(name, FILE *, parameters)                                                                 \
    {                                                                                              \
        return FAILS(name, error) ? NULL : resource_add(STREAM, __real_##name arguments, text);    \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
WRAP_ALLOCATOR(malloc, (size_t a), (a), NULL)
WRAP_ALLOCATOR(calloc, (size_t a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(aligned_alloc, (size_t a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(strdup, (const char *a), (a), NULL)
WRAP_ALLOCATOR(strndup, (const char *a, size_t b), (a, b), NULL)
WRAP_ALLOCATOR(realloc, (void *a, size_t b), (a, b), a)
WRAP_ALLOCATOR(reallocarray, (void *a, size_t b, size_t c), (a, b, c), a)
WRAP_STREAM(fopen, (const char *a, const char *b), (a, b), EMFILE, NULL)
WRAP_STREAM(fmemopen, (void *a, size_t b, const char *c), (a, b, c), ENOMEM, NULL)
WRAP_STREAM(open_memstream, (char **a, size_t *b), (a, b), ENOMEM, a)
/* clang-format on */

WRAP(free, void, (void *memory))
{
    resource_remove(MEMORY, memory);
    __real_free(memory);
}

WRAP(asprintf, int, (char **out, const char *format, ...))
{
    if (FAILS(asprintf, ENOMEM))
        return -1;
    va_list arguments;
    va_start(arguments, format);
    int size = vasprintf(out, format, arguments);
    va_end(arguments);
    resource_add(MEMORY, size < 0 ? NULL : *out, NULL);
    return size;
}

/* A close lets go even when it fails. */
WRAP(fclose, int, (FILE * stream))
{
    char **text = resource_remove(STREAM, stream);
    int error = fileno(stream) < 0 ? ENOMEM : ENOSPC, rc = __real_fclose(stream);
    resource_add(MEMORY, text ? *text : NULL, NULL);
    return FAILS(fclose, error) ? EOF : rc;
}

WRAP(fflush, int, (FILE * stream))
{
    int error = fileno(stream) < 0 ? ENOMEM : ENOSPC;
    return FAILS(fflush, error) ? EOF : __real_fflush(stream);
}

WRAP(close, int, (int fd))
{
    int rc = __real_close(fd);
    return FAILS(close, EIO) ? -1 : rc;
}

WRAP(getaddrinfo, int, (void *host, void *port, void *hints, struct addrinfo **out))
{
    int rc = FAILS(getaddrinfo, ENOMEM) ? EAI_MEMORY : __real_getaddrinfo(host, port, hints, out);
    resource_add(MEMORY, rc ? NULL : *out, NULL);
    return rc;
}

WRAP(freeaddrinfo, void, (struct addrinfo * addresses))
{
    resource_remove(MEMORY, addresses);
    __real_freeaddrinfo(addresses);
}

WRAP(mmap, void *, (void *place, size_t size, int access, int flags, int fd, off_t offset))
{
    void *memory =
        FAILS(mmap, ENOMEM) ? MAP_FAILED : __real_mmap(place, size, access, flags, fd, offset);
    resource_add(MAPPING, memory == MAP_FAILED || is_spared ? NULL : memory, NULL);
    return memory;
}

WRAP(munmap, int, (void *memory, size_t size))
{
    resource_remove(MAPPING, memory);
    return __real_munmap(memory, size);
}

WRAP(pthread_create, int, (pthread_t * out, void *attributes, void *main, void *argument))
{
    int error = strikes_with("pthread_create", EAGAIN)
                    ? EAGAIN
                    : __real_pthread_create(out, attributes, main, argument);
    resource_add(THREAD, error ? NULL : (void *)*out, NULL);
    return error;
}

WRAP(pthread_join, int, (pthread_t thread, void **result))
{
    resource_remove(THREAD, (void *)thread);
    return __real_pthread_join(thread, result);
}

/* The mocks for NVIDIA's libraries are in this program. */
WRAP(dlopen, void *, (const char *path, int flags))
{
    if (strikes("dlopen"))
        return __real_dlopen("/", flags);
    if (strstr(path, "libnvrtc.so") && opens_compiler && !opens_compiler(path))
        return __real_dlopen("/", flags);
    bool is_here = strcmp(path, "libcuda.so.1") == 0 || strcmp(path, "libnvidia-ml.so.1") == 0 ||
                   strstr(path, "libnvrtc.so");
    return __real_dlopen(is_here ? NULL : path, flags);
}

/* ---- The rest. An argument that may be left out is passed on whether it is there or not. ---- */

/* These return their error, and leave errno alone. */
#define WRAP_QUIET(name, parameters, arguments, error)                                             \
    WRAP(name, int, parameters)                                                                    \
    {                                                                                              \
        return strikes_with(#name, error) ? (error) : __real_##name arguments;                     \
    }

/* clang-format off */
WRAP_QUIET(pthread_atfork, (void *a, void *b, void *c), (a, b, c), ENOMEM)
WRAP_QUIET(pthread_attr_setaffinity_np, (void *a, size_t b, void *c), (a, b, c), ENOMEM)
WRAP_QUIET(posix_spawn_file_actions_addopen, (void *a, int b, void *c, int d, mode_t e), (a, b, c, d, e), ENOMEM)
WRAP_QUIET(posix_spawn_file_actions_adddup2, (void *a, int b, int c), (a, b, c), ENOMEM)
WRAP_QUIET(posix_spawnp, (void *a, void *b, void *c, void *d, void *e, void *f), (a, b, c, d, e, f), EAGAIN)
WRAP_CALL(atexit, int, (void *a), (a), -1, ENOMEM)
WRAP_CALL(dlsym, void *, (void *a, void *b), (a, b), NULL, 0)
WRAP_CALL(sched_setaffinity, int, (pid_t a, size_t b, void *c), (a, b, c), -1, EINVAL)
WRAP_CALL(sched_getaffinity, int, (pid_t a, size_t b, void *c), (a, b, c), -1, EINVAL)
WRAP_CALL(syscall, long, (long a, long b, long c), (a, b, c), -1, EMFILE)
WRAP_CALL(newlocale, locale_t, (int a, void *b, locale_t c), (a, b, c), NULL, ENOMEM)
WRAP_CALL(iconv_open, iconv_t, (void *a, void *b), (a, b), (iconv_t)-1, ENOMEM)
WRAP_CALL(tsearch, void *, (void *a, void *b, void *c), (a, b, c), NULL, ENOMEM)
WRAP_CALL(memfd_create, int, (void *a, unsigned b), (a, b), -1, EMFILE)
WRAP_CALL(madvise, int, (void *a, size_t b, int c), (a, b, c), -1, ENOMEM)
WRAP_CALL(eventfd, int, (unsigned a, int b), (a, b), -1, EMFILE)
WRAP_CALL(pipe2, int, (int *a, int b), (a, b), -1, EMFILE)
WRAP_CALL(epoll_create1, int, (int a), (a), -1, EMFILE)
WRAP_CALL(epoll_ctl, int, (int a, int b, int c, void *d), (a, b, c, d), -1, ENOMEM)
WRAP_PASSING(poll, (void *a, unsigned long b, int c), (a, b, c), -1, EINTR)
WRAP_PASSING(ppoll, (void *a, unsigned long b, void *c, void *d), (a, b, c, d), -1, EINTR)
WRAP_PASSING(waitpid, (pid_t a, int *b, int c), (a, b, c), -1, EINTR)

WRAP_CALL(open, int, (void *a, int b, mode_t c), (a, b, c), -1, EMFILE)
WRAP_CALL(read, ssize_t, (int a, void *b, size_t c), (a, b, c), -1, EIO)
WRAP_CALL(pread, ssize_t, (int a, void *b, size_t c, off_t d), (a, b, c, d), -1, EIO)
WRAP_CALL(write, ssize_t, (int a, void *b, size_t c), (a, b, c), -1, ENOSPC)
WRAP_CALL(lseek, off_t, (int a, off_t b, int c), (a, b, c), -1, EIO)
WRAP_CALL(ftruncate, int, (int a, off_t b), (a, b), -1, EIO)
WRAP_CALL(fcntl, int, (int a, int b, long c), (a, b, c), -1, ENOMEM)
WRAP_CALL(ioctl, int, (int a, unsigned long b, void *c), (a, b, c), -1, EIO)
WRAP_CALL(stat, int, (void *a, void *b), (a, b), -1, EIO)
WRAP_CALL(lstat, int, (void *a, void *b), (a, b), -1, EIO)
WRAP_CALL(fstat, int, (int a, void *b), (a, b), -1, EIO)
WRAP_CALL(fstatfs, int, (int a, void *b), (a, b), -1, EIO)
WRAP_CALL(flock, int, (int a, int b), (a, b), -1, ENOLCK)
WRAP_CALL(fstatat, int, (int a, void *b, void *c, int d), (a, b, c, d), -1, EIO)
WRAP_CALL(access, int, (void *a, int b), (a, b), -1, EIO)
WRAP_CALL(eaccess, int, (void *a, int b), (a, b), -1, EIO)
WRAP_CALL(realpath, char *, (void *a, void *b), (a, b), NULL, ENOMEM)
WRAP_CALL(scandir, int, (void *a, void *b, void *c, void *d), (a, b, c, d), -1, EMFILE)
WRAP_CALL(nftw, int, (void *a, void *b, int c, int d), (a, b, c, d), -1, EMFILE)
WRAP_CALL(mkdir, int, (void *a, mode_t b), (a, b), -1, ENOSPC)
WRAP_CALL(mkdtemp, char *, (void *a), (a), NULL, ENOSPC)
WRAP_CALL(chmod, int, (void *a, mode_t b), (a, b), -1, EROFS)
WRAP_CALL(rename, int, (void *a, void *b), (a, b), -1, EROFS)
WRAP_CALL(unlink, int, (void *a), (a), -1, EROFS)
WRAP_CALL(unlinkat, int, (int a, void *b, int c), (a, b, c), -1, EROFS)

WRAP_CALL(socket, int, (int a, int b, int c), (a, b, c), -1, EMFILE)
WRAP_CALL(bind, int, (int a, void *b, socklen_t c), (a, b, c), -1, EACCES)
WRAP_CALL(listen, int, (int a, int b), (a, b), -1, EADDRINUSE)
WRAP_CALL(connect, int, (int a, void *b, socklen_t c), (a, b, c), -1, ENETUNREACH)
WRAP_CALL(accept4, int, (int a, void *b, void *c, int d), (a, b, c, d), -1, EMFILE)
WRAP_CALL(shutdown, int, (int a, int b), (a, b), -1, ENOTCONN)
WRAP_CALL(setsockopt, int, (int a, int b, int c, void *d, socklen_t e), (a, b, c, d, e), -1, ENOMEM)
WRAP_CALL(getsockopt, int, (int a, int b, int c, void *d, void *e), (a, b, c, d, e), -1, ENOMEM)
WRAP_CALL(getsockname, int, (int a, void *b, void *c), (a, b, c), -1, ENOBUFS)
WRAP_CALL(getnameinfo, int, (void *a, socklen_t b, void *c, socklen_t d, void *e, socklen_t f, int g), (a, b, c, d, e, f, g), EAI_MEMORY, ENOMEM)
WRAP_CALL(if_nametoindex, unsigned, (void *a), (a), 0, EMFILE)
WRAP_CALL(send, ssize_t, (int a, void *b, size_t c, int d), (a, b, c, d), -1, ENOBUFS)
WRAP_CALL(sendmsg, ssize_t, (int a, void *b, int c), (a, b, c), -1, ENOBUFS)
WRAP_CALL(sendmmsg, int, (int a, void *b, unsigned c, int d), (a, b, c, d), -1, ENOBUFS)
WRAP_CALL(recv, ssize_t, (int a, void *b, size_t c, int d), (a, b, c, d), -1, ENOMEM)
WRAP_CALL(recvmsg, ssize_t, (int a, void *b, int c), (a, b, c), -1, ENOMEM)
WRAP_CALL(recvmmsg, int, (int a, void *b, unsigned c, int d, void *e), (a, b, c, d, e), -1, ENOMEM)
/* clang-format on */
