#include <runtime/reader.h>
#include <runtime/spec.h>
#include <runtime/step.h>
#include <runtime/writer.h>

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define LEAST_PATIENCE_NS (10 * MR_SECOND) /* the server may be starting, or busy with others */

/* ---- Meeting the server ---- */

static int check_welcome(const struct mr_welcome *welcome, int size)
{
    if (size < 0)
        return size == MR_ECLOSED ? mr_fail(MR_EIO, "the server hung up") : size;
    if (size < (int)sizeof welcome->preamble || welcome->preamble.magic != MR_WIRE_MAGIC)
        return mr_fail(MR_EIO, "what listens there is not a Millrace server");
    if (welcome->preamble.layout_version != MR_LAYOUT_VERSION || size != sizeof *welcome)
        return mr_fail(MR_EINVAL,
                       "this client was compiled for layout %d, and the server has layout %u; "
                       "rebuild it with the server's release",
                       MR_LAYOUT_VERSION, welcome->preamble.layout_version);
    return welcome->failure < 0 ? mr_fail(welcome->failure == MR_EAGAIN ? MR_EIO : welcome->failure,
                                          "%.*s", (int)sizeof welcome->text, welcome->text)
                                : 0;
}

/* Connects, and fills in the welcome. `fds` may be NULL. */
static int greet(mr_pipeline *pipeline, uint64_t wishes, struct mr_welcome *welcome, int *fds)
{
    struct mr_tether *tether = pipeline->tether;
    const struct mr_hello hello = {
        {MR_WIRE_MAGIC, MR_LAYOUT_VERSION}, wishes, pipeline->settings.max_message_bytes};
    uint64_t patience_ns = mr_max(pipeline->settings.stop_timeout_ns, LEAST_PATIENCE_NS);
    uint64_t deadline_ns = mr_clock_ns() + patience_ns;
    int fd = mr_wire_connect(&tether->address, patience_ns);
    if (fd < 0)
        return fd;
    tether->fd = fd;
    int size = mr_wire_send(fd, &hello, sizeof hello, NULL) ? MR_EAGAIN : mr_wire_fail_to_send();
    while (size == MR_EAGAIN) {
        if (mr_clock_ns() >= deadline_ns)
            return mr_fail(MR_EIO, "the server has not answered within %" PRIu64 " s",
                           patience_ns / MR_SECOND);
        mr_poll_until(fd, POLLIN, -1, deadline_ns);
        size = mr_wire_receive(fd, welcome, sizeof *welcome, fds);
    }
    return check_welcome(welcome, size);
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
    const struct mr_welcome *welcome = &pipeline->tether->welcome;
    const struct mr_backend_ops *ops = welcome->is_cuda ? &mr_cuda_backend : &mr_cpu_backend;
    if (pipeline->settings.backend == (welcome->is_cuda ? MR_BACKEND_CPU : MR_BACKEND_CUDA))
        return mr_fail(MR_EDEVICE, "the server's back end is %s, and not the one asked for",
                       ops->name);
    pipeline->device = (struct mr_device){.ops = ops, .shares_cores = !welcome->is_cuda};
    pipeline->settings.max_message_bytes = welcome->max_bytes;
    snprintf(pipeline->device_detail, sizeof pipeline->device_detail, "%s, through shm:%s",
             welcome->device_name, pipeline->tether->address.sun_path);
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < mr_min(welcome->chain.count, MR_MAX_STAGES); i++)
        rc = mr_step_stand_in(pipeline, &welcome->stages[i]);
    if (rc == 0)
        pipeline->chain = welcome->chain;
    return rc;
}

int mr_tether_open(mr_pipeline *pipeline, const char *spec)
{
    struct mr_tether *tether = pipeline->tether = calloc(1, sizeof *tether);
    if (!tether)
        return mr_fail(MR_ENOMEM, "no memory");
    tether->fd = tether->process_fd = -1;
    int rc = parse(spec, &tether->address);
    if (rc == 0 && pipeline->settings.choice.kind != MR_CHOOSE_FIRST)
        rc = mr_tether_forbid(pipeline, "the choice of a device");
    rc = rc < 0 ? rc : greet(pipeline, 0, &tether->welcome, NULL);
    mr_wire_hang_up(&tether->fd);
    rc = rc < 0 ? rc : take_after_server(pipeline);
    return rc < 0 ? mr_fail(rc, "cannot attach to %s: %s", spec, mr_last_error()) : 0;
}

int mr_tether_forbid(const mr_pipeline *pipeline, const char *what)
{
    return pipeline->tether
               ? mr_fail(MR_ESTATE, "%s is for the server, not for a pipeline attached to it", what)
               : 0;
}

int mr_tether_open_device(mr_pipeline *pipeline)
{
    struct mr_device *device = &pipeline->device;
    const char *uuid = pipeline->tether->welcome.uuid;
    struct mr_survey survey;
    if (device->shares_cores)
        return 0;
    int rc = device->ops->survey(false, &survey);
    for (device->index = 0; rc == 0 && device->index < survey.count; device->index++)
        if (strcmp(survey.gpus[device->index].uuid, uuid) == 0)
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
    int size = mr_wire_receive(pipeline->tether->fd, &notice, sizeof notice, NULL);
    if (size == MR_EAGAIN && !has_died)
        return true;
    int rc = size == MR_EIO ? mr_fail_in(size, "the link to the server has failed")
             : size < 0     ? mr_fail(MR_EIO, "the server has gone")
                            : mr_fail(notice.failure, "%.*s", (int)sizeof notice.text, notice.text);
    take_bad_news(pipeline, rc, notice.kind != MR_NOTICE_CLOSING);
    return notice.kind == MR_NOTICE_CLOSING;
}

static void *tether_main(void *argument)
{
    mr_pipeline *pipeline = argument;
    const struct mr_tether *tether = pipeline->tether;
    struct pollfd fds[] = {{pipeline->halting.fd, POLLIN, 0},
                           {tether->process_fd, POLLIN, 0},
                           {tether->fd, POLLIN, 0}};
    while (!fds[0].revents && hear(pipeline, fds[1].revents))
        poll(fds, 3, -1);
    shutdown(tether->fd, SHUT_RDWR);
    return NULL;
}

void mr_tether_tell(const struct mr_tether *tether, enum mr_notice_kind kind, uint64_t count)
{
    const struct mr_notice notice = {.kind = kind, .count = count};
    int saved = errno; /* this may be in a signal handler */
    mr_wire_send(tether->fd, &notice, offsetof(struct mr_notice, text), NULL);
    errno = saved;
}

/* ---- The lane ---- */

static int map_lane(mr_pipeline *pipeline, const struct mr_welcome *welcome, int *fds)
{
    struct mr_tether *tether = pipeline->tether;
    const struct mr_device *device = &pipeline->device;
    struct mr_host_lane *lane = &pipeline->writers[0]->lane;
    if (memcmp(&welcome->chain, &pipeline->chain, sizeof welcome->chain) != 0 ||
        welcome->is_cuda != tether->welcome.is_cuda)
        return mr_fail(MR_EIO, "another server has taken the place of the first");
    if (fds[0] < 0 || (pipeline->has_device_reader && fds[1] < 0))
        return mr_fail(MR_EIO, "this process has no descriptor left for the server's memory");
    struct mr_lane_sizes sizes = mr_lane_measure(welcome->ring_bytes, &pipeline->chain, false, 1);
    int rc = mr_region_map(fds[0], MR_PORCH_BYTES + sizes.host_bytes, &tether->shared);
    if (rc == 0 && pipeline->has_device_reader)
        rc = device->ops->share(device, welcome->exported_bytes, &tether->exported, &fds[1]);
    if (rc < 0)
        return rc;
    struct mr_porch *porch = tether->shared.memory;
    lane->shared.ring_bytes = welcome->ring_bytes;
    lane->most_bytes = welcome->ring_bytes / 2;
    mr_lane_lay_out(&lane->shared, sizes, (uint8_t *)porch + MR_PORCH_BYTES,
                    tether->exported.memory);
    lane->accepted = &porch->accepted;
    if (lane->is_closed) /* by a stop that came first */
        porch->accepted |= MR_LANE_CLOSED;
    return 0;
}

int mr_tether_start(mr_pipeline *pipeline)
{
    struct mr_tether *tether = pipeline->tether;
    struct mr_welcome welcome = {0};
    int fds[MR_WIRE_FDS] = {-1, -1};
    uint64_t wishes = MR_WANTS_LANE | (pipeline->has_device_reader ? MR_WANTS_EXPORT : 0) |
                      (mr_readers_want_bytes(pipeline) ? 0 : MR_WANTS_NO_BYTES);
    if (pipeline->input_format.has_packets)
        wishes |= MR_SENDS_PACKETS;
    int rc = greet(pipeline, wishes, &welcome, fds);
    rc = rc < 0 ? rc : map_lane(pipeline, &welcome, fds);
    for (size_t i = 0; i < MR_WIRE_FDS; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    if (rc < 0) {
        mr_wire_hang_up(&tether->fd);
        return mr_fail(rc, "cannot attach to shm:%s: %s", tether->address.sun_path,
                       mr_last_error());
    }
    tether->process_fd = mr_wire_watch_peer(tether->fd);
    rc = mr_thread_start(&tether->thread, "mr-tether", &pipeline->settings.cpus, tether_main,
                         pipeline);
    tether->has_thread = rc == 0;
    return rc;
}

void mr_tether_close(mr_pipeline *pipeline)
{
    struct mr_tether *tether = pipeline->tether;
    if (!tether)
        return;
    mr_waker_ring(&pipeline->halting);
    if (tether->has_thread)
        pthread_join(tether->thread, NULL);
    mr_wire_hang_up(&tether->fd);
    if (tether->process_fd >= 0)
        close(tether->process_fd);
    if (tether->exported.memory)
        pipeline->device.ops->unshare(&pipeline->device, &tether->exported);
    mr_region_unmap(&tether->shared);
    free(tether);
}
