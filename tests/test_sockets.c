/* What only an application sees of udp: and tcp:, before a start and after a destroy. */
#include "support.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

#define EARLY_DATAGRAMS 500
#define CYCLES 20

static struct sockaddr_in free_address(int type)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, type, 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    close(fd);
    return address;
}

/* The rig's writer is source 0, and this is source 1. */
static struct rig rig_with_source(const char *kind, struct sockaddr_in address, const char *option)
{
    char spec[64];
    snprintf(spec, sizeof spec, "%s:127.0.0.1:%d,%s", kind, ntohs(address.sin_port), option);
    struct rig rig = rig_make((struct mr_options){0}, "pass", MR_READ_OUTPUTS);
    ok(mr_source_open(rig.pipeline, spec));
    return rig;
}

static int connect_to(struct sockaddr_in address, int type)
{
    int fd = socket(AF_INET, type, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static void datagrams_dropped_before_the_start_are_counted(void **state)
{
    (void)state;
    struct sockaddr_in address = free_address(SOCK_DGRAM);
    struct rig rig = rig_with_source("udp", address, "rcvbuf=16KiB");
    int fd = connect_to(address, SOCK_DGRAM);
    uint32_t figures[16];
    bool kernel_tells =
        getsockopt(fd, SOL_SOCKET, SO_MEMINFO, figures, &(socklen_t){sizeof figures}) == 0;
    for (int i = 0; i < EARLY_DATAGRAMS; i++)
        assert_int_equal(send(fd, "early", 5, 0), 5);
    close(fd);
    ok(mr_pipeline_start(rig.pipeline));
    mr_pipeline_stop(rig.pipeline, MR_DRAIN);
    int rc = mr_pipeline_wait(rig.pipeline, WAIT_MS);
    struct mr_source_counters source = {.struct_size = sizeof source};
    ok(mr_source_counters(rig.pipeline, 1, &source));
    mr_pipeline_destroy(rig.pipeline);
    if (!kernel_tells)
        skip();
    assert_int_equal(rc, MR_ELOST);
    assert_in_range(source.accepted, 1, EARLY_DATAGRAMS - 1);
    assert_int_equal(source.accepted + source.dropped, EARLY_DATAGRAMS);
}

static void cycle(const char *kind, int type, const char *option)
{
    struct sockaddr_in address = free_address(type);
    for (int i = 0; i < CYCLES; i++) {
        struct rig rig = rig_with_source(kind, address, option);
        ok(mr_pipeline_start(rig.pipeline));
        int fd = connect_to(address, type);
        assert_int_equal(send(fd, "hello\n", 6, 0), 6);
        assert_memory_equal(borrow_one(rig.reader).data, "hello", 5);
        mr_pipeline_destroy(rig.pipeline);
        close(fd);
    }
}

/* A request left in an io_uring would keep its socket for a while after the close. */
static void a_port_is_free_as_soon_as_its_pipeline_is_destroyed(void **state)
{
    (void)state;
    cycle("udp", SOCK_DGRAM, "threads=2");
    cycle("tcp", SOCK_STREAM, "bind");
}

int test_sockets_main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(datagrams_dropped_before_the_start_are_counted),
        cmocka_unit_test(a_port_is_free_as_soon_as_its_pipeline_is_destroyed),
    };
    return run_on_backend(tests);
}
