/* One thread writes, reads and drains, and blocks only in epoll_wait: epoll [COUNT]
 * It sends numbered requests until COUNT, SIGINT or SIGTERM, and checks that each comes back. */
#include <millrace/millrace.h>

#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#define BURST 64 /* for each event, so that no descriptor starves the others */

enum event { WRITABLE, READABLE, SIGNALLED, EVENT_COUNT };

struct service {
    mr_pipeline *pipeline;
    mr_writer *writer;
    mr_reader *reader;
    int epoll_fd, writer_fd, signal_fd;
    uint64_t wanted, sent, received;
    bool has_ended;
};

static void require(bool holds, const char *failure)
{
    if (!holds) {
        fprintf(stderr, "epoll: %s\n", failure);
        exit(1);
    }
}

static int check(int rc)
{
    if (rc < 0)
        require(false, mr_last_error());
    return rc;
}

static void watch(const struct service *service, int fd, enum event event)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.u32 = event};
    require(epoll_ctl(service->epoll_fd, EPOLL_CTL_ADD, fd, &interest) == 0, "epoll_ctl failed");
}

static void start(struct service *service)
{
    /* Blocked before any thread is made, so that they all leave these to the descriptor. */
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    service->signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    service->epoll_fd = epoll_create1(EPOLL_CLOEXEC);

    /* The writer keeps the ring full, and a drain has to finish all that is in it. */
    const struct mr_options options = {.struct_size = sizeof options, .stop_timeout_ms = 120000};
    check(mr_pipeline_create(&service->pipeline, &options));
    check(mr_writer_open(service->pipeline, &service->writer));
    check(mr_reader_open(service->pipeline, MR_READ_OUTPUTS, &service->reader));
    check(mr_pipeline_start(service->pipeline));
    service->writer_fd = check(mr_writer_fd(service->writer));
    watch(service, service->writer_fd, WRITABLE);
    watch(service, check(mr_reader_fd(service->reader)), READABLE);
    watch(service, service->signal_fd, SIGNALLED);
}

/* The writer's descriptor is ready whenever there is space, so watch it only while there is work.
 * The reader goes on until it has seen all that was accepted. */
static void drain(const struct service *service)
{
    epoll_ctl(service->epoll_fd, EPOLL_CTL_DEL, service->writer_fd, NULL);
    epoll_ctl(service->epoll_fd, EPOLL_CTL_DEL, service->signal_fd, NULL);
    mr_pipeline_stop(service->pipeline, MR_DRAIN);
}

static void write_some(struct service *service)
{
    for (int i = 0; i < BURST && service->sent < service->wanted; i++) {
        int rc = mr_writer_send(service->writer, &service->sent, sizeof service->sent, 0);
        if (rc == MR_EAGAIN || rc == MR_ECLOSED)
            return;
        check(rc);
        service->sent++;
    }
    if (service->sent == service->wanted)
        drain(service);
}

static void read_some(struct service *service)
{
    struct mr_message results[BURST];
    int count = mr_reader_borrow(service->reader, results, BURST, 0);
    service->has_ended = count == MR_ECLOSED;
    if (count == MR_EAGAIN || count == MR_ECLOSED)
        return;
    check(count);
    for (int i = 0; i < count; i++, service->received++)
        require(results[i].size == sizeof service->received &&
                    memcmp(results[i].data, &service->received, results[i].size) == 0,
                "a request came back changed or out of order");
    mr_reader_release(service->reader);
}

int main(int argc, char **argv)
{
    struct service service = {.wanted = argc > 1 ? strtoull(argv[1], NULL, 10) : UINT64_MAX};
    start(&service);
    while (!service.has_ended) {
        struct epoll_event events[EVENT_COUNT];
        int count = epoll_wait(service.epoll_fd, events, EVENT_COUNT, -1);
        for (int i = 0; i < count; i++) {
            switch (events[i].data.u32) {
            case WRITABLE: write_some(&service); break;
            case READABLE: read_some(&service); break;
            default: drain(&service); break;
            }
        }
    }
    check(mr_pipeline_wait(service.pipeline, MR_FOREVER));
    printf("sent %" PRIu64 " and received %" PRIu64 " on %s\n", service.sent, service.received,
           mr_pipeline_backend(service.pipeline));
    mr_pipeline_destroy(service.pipeline);
    close(service.signal_fd);
    close(service.epoll_fd);
    return service.received != service.sent;
}
