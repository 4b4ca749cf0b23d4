/* The calls of liburing, libzmq, zlib, libzstd, libsndfile and libpcap. */
#include "wrap.h"

#include <pcap/pcap.h>
#include <stdio.h>
#include <zlib.h>
#include <zstd_errors.h>

bool lacks_uring;

WRAP(io_uring_queue_init, int, (unsigned entries, void *ring, unsigned flags))
{
    if (lacks_uring)
        return -ENOSYS;
    return FAILS(io_uring_queue_init, ENOMEM) ? -ENOMEM
                                              : __real_io_uring_queue_init(entries, ring, flags);
}

/* Gives libpcap's usual words. */
static int lack_memory(char *error)
{
    snprintf(error, PCAP_ERRBUF_SIZE, "out of memory");
    return PCAP_ERROR;
}

/* Its code generator has others. */
static int lack_core(pcap_t *handle)
{
    snprintf(pcap_geterr(handle), PCAP_ERRBUF_SIZE, "not enough core");
    return PCAP_ERROR;
}

/* The handle takes the stream over. */
WRAP(pcap_fopen_offline, pcap_t *, (FILE * stream, char *error))
{
    pcap_t *handle = FAILS(pcap_fopen_offline, ENOMEM) ? (lack_memory(error), NULL)
                                                       : __real_pcap_fopen_offline(stream, error);
    if (handle)
        resource_remove(STREAM, stream);
    return resource_add(MEMORY, handle, NULL);
}

WRAP(pcap_create, pcap_t *, (const char *name, char *error))
{
    return FAILS(pcap_create, ENOMEM) ? (lack_memory(error), NULL)
                                      : resource_add(MEMORY, __real_pcap_create(name, error), NULL);
}

/* Only a handle that has been through this is closed whole. */
WRAP(pcap_activate, int, (pcap_t * handle))
{
    int rc = __real_pcap_activate(handle);
    return FAILS(pcap_activate, ENOMEM) ? lack_memory(pcap_geterr(handle)) : rc;
}

WRAP(pcap_close, void, (pcap_t * handle))
{
    resource_remove(MEMORY, handle);
    __real_pcap_close(handle);
}

#ifdef MR_HAS_SNDFILE
static bool has_failed_sndfile;

WRAP(sf_open_virtual, void *, (void *calls, int mode, void *info, void *context))
{
    has_failed_sndfile = FAILS(sf_open_virtual, ENOMEM);
    return has_failed_sndfile ? NULL : __real_sf_open_virtual(calls, mode, info, context);
}

WRAP(sf_strerror, const char *, (void *file))
{
    return has_failed_sndfile ? "out of memory" : __real_sf_strerror(file);
}
#endif

#define ZSTD_LACKS_MEMORY ((size_t)-ZSTD_error_memory_allocation)

/* clang-format off */
WRAP_CALL(pcap_compile, int, (void *a, void *b, void *c, int d, unsigned e), (a, b, c, d, e), lack_core(a), ENOMEM)
WRAP_CALL(pcap_dispatch, int, (void *a, int b, void *c, void *d), (a, b, c, d), lack_memory(pcap_geterr(a)), ENOMEM)
WRAP_CALL(pcap_findalldevs, int, (void *a, char *b), (a, b), lack_memory(b), 0)
WRAP_CALL(pcap_setnonblock, int, (void *a, int b, char *c), (a, b, c), lack_memory(c), ENOMEM)
WRAP_CALL(pcap_stats, int, (void *a, void *b), (a, b), lack_memory(pcap_geterr(a)), ENOMEM)

WRAP_CALL(inflateInit2_, int, (void *a, int b, void *c, int d), (a, b, c, d), Z_MEM_ERROR, ENOMEM)
WRAP_CALL(inflate, int, (void *a, int b), (a, b), Z_MEM_ERROR, ENOMEM)
WRAP_CALL(deflateInit2_, int, (void *a, int b, int c, int d, int e, int f, void *g, int h), (a, b, c, d, e, f, g, h), Z_MEM_ERROR, ENOMEM)

/* libsystemd calls these too, and the linker refuses to hide a wrap from a shared library. */
#pragma GCC visibility push(default)
WRAP_CALL(ZSTD_createCCtx, void *, (void), (), NULL, ENOMEM)
WRAP_CALL(ZSTD_createDCtx, void *, (void), (), NULL, ENOMEM)
WRAP_CALL(ZSTD_compressStream2, size_t, (void *a, void *b, void *c, int d), (a, b, c, d), ZSTD_LACKS_MEMORY, ENOMEM)
WRAP_CALL(ZSTD_decompressStream, size_t, (void *a, void *b, void *c), (a, b, c), ZSTD_LACKS_MEMORY, ENOMEM)
#pragma GCC visibility pop

WRAP_CALL(io_uring_register_buf_ring, int, (void *a, void *b, unsigned c), (a, b, c), -ENOMEM, ENOMEM)
WRAP_CALL(io_uring_get_events, int, (void *a), (a), -EPERM, EPERM)
WRAP_PASSING(io_uring_submit, (void *a), (a), -EAGAIN, EAGAIN)
WRAP_PASSING(io_uring_submit_and_wait, (void *a, unsigned b), (a, b), -EAGAIN, EAGAIN)
WRAP_PASSING(io_uring_submit_and_get_events, (void *a), (a), -EAGAIN, EAGAIN)
WRAP_PASSING(__io_uring_get_cqe, (void *a, void *b, unsigned c, unsigned d, void *e), (a, b, c, d, e), -EINTR, EINTR)

WRAP_CALL(zmq_ctx_new, void *, (void), (), NULL, EMFILE)
WRAP_CALL(zmq_socket, void *, (void *a, int b), (a, b), NULL, EMFILE)
WRAP_CALL(zmq_setsockopt, int, (void *a, int b, void *c, size_t d), (a, b, c, d), -1, ENOMEM)
WRAP_CALL(zmq_socket_monitor, int, (void *a, void *b, int c), (a, b, c), -1, EMFILE)
WRAP_CALL(zmq_bind, int, (void *a, void *b), (a, b), -1, EMFILE)
WRAP_CALL(zmq_connect, int, (void *a, void *b), (a, b), -1, EMFILE)
WRAP_CALL(zmq_curve_keypair, int, (void *a, void *b), (a, b), -1, ENOTSUP)
WRAP_CALL(zmq_curve_public, int, (void *a, void *b), (a, b), -1, ENOTSUP)
WRAP_CALL(zmq_msg_init_size, int, (void *a, size_t b), (a, b), -1, ENOMEM)
WRAP_CALL(zmq_msg_init_data, int, (void *a, void *b, size_t c, void *d, void *e), (a, b, c, d, e), -1, ENOMEM)
/* clang-format on */
