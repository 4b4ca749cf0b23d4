#include <runtime/base/spec.h>
#include <runtime/queue/reader.h>
#include <runtime/queue/writer.h>
#include <runtime/stage/instance.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define LEAST_PATIENCE_NS (10 * MR_SECOND) /* the server may be starting, or busy with others */

/* ---- Meeting the server ---- */

static int check_reply(const struct mr_reply *reply, int size)
{
    if (size < 0)
        return size == MR_ECLOSED ? mr_fail(MR_EIO, "the server hung up") : size;
    if (size < (int)sizeof reply->preamble || reply->preamble.magic != MR_WIRE_MAGIC)
        return mr_fail(MR_EIO, "what listens there is not a Millrace server");
    if (reply->preamble.layout_version != MR_LAYOUT_VERSION || size != sizeof *reply)
        return mr_fail(MR_EINVAL,
                       "this client was compiled for layout %d, and the server has layout %u; "
                       "rebuild it with the server's release",
                       MR_LAYOUT_VERSION, reply->preamble.layout_version);
    return reply->failure < 0 ? mr_fail(reply->failure == MR_EAGAIN ? MR_EIO : reply->failure,
                                        "%.*s", (int)sizeof reply->text, reply->text)
                              : 0;
}

/* Connects, and fills in the reply. `fds` may be NULL. */
static int greet(mr_pipeline *pipeline, uint64_t wishes, struct mr_reply *reply, int *fds)
{
    struct mr_shm_client *shm_client = pipeline->shm_client;
    const struct mr_hello hello = {
        {MR_WIRE_MAGIC, MR_LAYOUT_VERSION}, wishes, pipeline->settings.max_message_bytes};
    uint64_t patience_ns = mr_max(pipeline->settings.stop_timeout_ns, LEAST_PATIENCE_NS);
    uint64_t deadline_ns = mr_clock_ns() + patience_ns;
    int fd = mr_wire_connect(&shm_client->address, patience_ns);
    if (fd < 0)
        return fd;
    shm_client->fd = fd;
    int size = mr_wire_send(fd, &hello, sizeof hello, NULL) ? MR_EAGAIN : mr_wire_fail_to_send();
    while (size == MR_EAGAIN) {
        if (mr_clock_ns() >= deadline_ns)
            return mr_fail(MR_EIO, "the server has not answered within %" PRIu64 " s",
                           patience_ns / MR_SECOND);
        mr_poll_until(fd, POLLIN, -1, deadline_ns);
        size = mr_wire_receive(fd, reply, sizeof *reply, fds);
    }
    return check_reply(reply, size);
}

static int parse(const char *text, struct sockaddr_un *address)
{
    struct mr_spec spec;
    int rc = mr_spec_parse(text, &spec);
    if (rc == 0 && strcmp(spec.kind, "shm") != 0)
        rc = mr_fail(MR_EINVAL, "write shm:SOCKET_PATH");
    rc = rc < 0 ? rc : mr_spec_check(&spec, NULL, 0);
    rc = rc < 0 ? rc : mr_wire_address(spec.argument, address);
    mr_spec_free(&spec);
    return rc;
}

static int take_after_server(mr_pipeline *pipeline)
{
    const struct mr_reply *reply = &pipeline->shm_client->reply;
    const struct mr_backend_ops *ops = reply->is_cuda ? &mr_cuda_backend : &mr_cpu_backend;
    if (pipeline->settings.backend == (reply->is_cuda ? MR_BACKEND_CPU : MR_BACKEND_CUDA))
        return mr_fail(MR_EDEVICE, "the server's back end is %s, and not the one asked for",
                       ops->name);
    pipeline->device = (struct mr_device){.ops = ops, .shares_cores = !reply->is_cuda};
    pipeline->settings.max_message_bytes = reply->max_bytes;
    snprintf(pipeline->device_detail, sizeof pipeline->device_detail, "%s, through shm:%s",
             reply->device_name, pipeline->shm_client->address.sun_path);
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < mr_min(reply->chain.count, MR_MAX_STAGES); i++)
        rc = mr_instance_stand_in(pipeline, &reply->stages[i]);
    if (rc == 0)
        pipeline->chain = reply->chain;
    return rc;
}

int mr_shm_client_open(mr_pipeline *pipeline, const char *spec)
{
    struct mr_shm_client *shm_client = pipeline->shm_client = calloc(1, sizeof *shm_client);
    if (!shm_client)
        return mr_fail(MR_ENOMEM, "no memory");
    shm_client->fd = shm_client->process_fd = -1;
    int rc = parse(spec, &shm_client->address);
    if (rc == 0 && pipeline->settings.choice.kind != MR_CHOOSE_FIRST)
        rc = mr_shm_client_forbid(pipeline, "the choice of a device");
    rc = rc < 0 ? rc : greet(pipeline, 0, &shm_client->reply, NULL);
    mr_wire_hang_up(&shm_client->fd);
    rc = rc < 0 ? rc : take_after_server(pipeline);
    return rc < 0 ? mr_fail(rc, "cannot attach to %s: %s", spec, mr_last_error()) : 0;
}

int mr_shm_client_forbid(const mr_pipeline *pipeline, const char *what)
{
    return pipeline->shm_client
               ? mr_fail(MR_ESTATE, "%s is for the server, not for a pipeline attached to it", what)
               : 0;
}

int mr_shm_client_open_device(mr_pipeline *pipeline)
{
    struct mr_device *device = &pipeline->device;
    const char *uuid = pipeline->shm_client->reply.uuid;
    struct mr_device_info device_info;
    if (device->shares_cores)
        return 0;
    int rc = device->ops->device_info(false, &device_info);
    for (device->index = 0; rc == 0 && device->index < device_info.count; device->index++)
        if (strcmp(device_info.gpus[device->index].uuid, uuid) == 0)
            return device->ops->open(device);
    return rc < 0 ? rc : mr_fail(MR_EDEVICE, "this process cannot see the server's GPU, %s", uuid);
}

/* ---- Listening to it ---- */

/* The end of the server is no failure for a stream that has ended and been answered. */
static void take_bad_news(mr_pipeline *pipeline, int rc, bool is_final)
{
    mr_writer *writer = pipeline->writers[0];
    bool was_open = !writer->lane.is_closed;
    if (was_open)
        mr_pipeline_fail(pipeline, rc, MR_CLOSING);
    mr_writer_shut(writer);
    if (is_final && mr_lane_delivered(&writer->lane) < mr_lane_accepted(&writer->lane))
        mr_pipeline_fail(pipeline, rc, MR_HALTING);
}

/* Returns whether there may be more to hear. */
static bool hear(mr_pipeline *pipeline, bool has_died)
{
    struct mr_notice notice = {0};
    int size = mr_wire_receive(pipeline->shm_client->fd, &notice, sizeof notice, NULL);
    if (size == MR_EAGAIN && !has_died)
        return true;
    int rc = size == MR_EIO ? mr_fail_in(size, "the link to the server has failed")
             : size < 0     ? mr_fail(MR_EIO, "the server has gone")
                            : mr_fail(notice.failure, "%.*s", (int)sizeof notice.text, notice.text);
    take_bad_news(pipeline, rc, notice.kind != MR_NOTICE_CLOSING);
    return notice.kind == MR_NOTICE_CLOSING;
}

static void *client_main(void *argument)
{
    mr_pipeline *pipeline = argument;
    const struct mr_shm_client *shm_client = pipeline->shm_client;
    struct pollfd fds[] = {{pipeline->halting.fd, POLLIN, 0},
                           {shm_client->process_fd, POLLIN, 0},
                           {shm_client->fd, POLLIN, 0}};
    while (!fds[0].revents && hear(pipeline, fds[1].revents))
        poll(fds, 3, -1);
    shutdown(shm_client->fd, SHUT_RDWR);
    return NULL;
}

void mr_shm_client_tell(const struct mr_shm_client *shm_client, enum mr_notice_kind kind,
                        uint64_t count)
{
    const struct mr_notice notice = {.kind = kind, .count = count};
    int saved = errno; /* this may be in a signal handler */
    mr_wire_send(shm_client->fd, &notice, offsetof(struct mr_notice, text), NULL);
    errno = saved;
}

/* ---- The queue ---- */

static int map_lane(mr_pipeline *pipeline, const struct mr_reply *reply, int *fds)
{
    struct mr_shm_client *shm_client = pipeline->shm_client;
    const struct mr_device *device = &pipeline->device;
    struct mr_host_lane *lane = &pipeline->writers[0]->lane;
    if (memcmp(&reply->chain, &pipeline->chain, sizeof reply->chain) != 0 ||
        reply->is_cuda != shm_client->reply.is_cuda)
        return mr_fail(MR_EIO, "another server has taken the place of the first");
    if (fds[0] < 0 || (pipeline->has_device_reader && fds[1] < 0))
        return mr_fail(MR_EIO, "this process has no descriptor left for the server's memory");
    struct mr_lane_sizes sizes = mr_lane_measure(reply->ring_bytes, &pipeline->chain, false, 1);
    int rc = mr_region_map(fds[0], MR_PORCH_BYTES + sizes.host_bytes, &shm_client->shared);
    if (rc == 0 && pipeline->has_device_reader)
        rc = device->ops->share(device, reply->exported_bytes, &shm_client->exported, &fds[1]);
    if (rc < 0)
        return rc;
    struct mr_porch *porch = shm_client->shared.memory;
    lane->shared.ring_bytes = reply->ring_bytes;
    lane->most_bytes = reply->ring_bytes / 2;
    mr_lane_lay_out(&lane->shared, sizes, (uint8_t *)porch + MR_PORCH_BYTES,
                    shm_client->exported.memory);
    lane->accepted = &porch->accepted;
    if (lane->is_closed) /* by a stop that came first */
        porch->accepted |= MR_LANE_CLOSED;
    return 0;
}

int mr_shm_client_start(mr_pipeline *pipeline)
{
    struct mr_shm_client *shm_client = pipeline->shm_client;
    struct mr_reply reply = {0};
    int fds[MR_WIRE_FDS] = {-1, -1};
    uint64_t wishes = MR_WANTS_LANE | (pipeline->has_device_reader ? MR_WANTS_EXPORT : 0) |
                      (mr_readers_want_bytes(pipeline) ? 0 : MR_WANTS_NO_BYTES);
    if (pipeline->input_format.has_packets)
        wishes |= MR_SENDS_PACKETS;
    int rc = greet(pipeline, wishes, &reply, fds);
    rc = rc < 0 ? rc : map_lane(pipeline, &reply, fds);
    for (size_t i = 0; i < MR_WIRE_FDS; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    if (rc < 0) {
        mr_wire_hang_up(&shm_client->fd);
        return mr_fail(rc, "cannot attach to shm:%s: %s", shm_client->address.sun_path,
                       mr_last_error());
    }
    shm_client->process_fd = mr_wire_watch_peer(shm_client->fd);
    rc = mr_thread_start(&shm_client->thread, "mr-shm-client", &pipeline->settings.cpus,
                         client_main, pipeline);
    shm_client->has_thread = rc == 0;
    return rc;
}

void mr_shm_client_close(mr_pipeline *pipeline)
{
    struct mr_shm_client *shm_client = pipeline->shm_client;
    if (!shm_client)
        return;
    mr_waker_ring(&pipeline->halting);
    if (shm_client->has_thread)
        pthread_join(shm_client->thread, NULL);
    mr_wire_hang_up(&shm_client->fd);
    if (shm_client->process_fd >= 0)
        close(shm_client->process_fd);
    if (shm_client->exported.memory)
        pipeline->device.ops->unshare(&pipeline->device, &shm_client->exported);
    mr_region_unmap(&shm_client->shared);
    free(shm_client);
}
