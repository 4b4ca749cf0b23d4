/* A run that is attached to a server. It has one queue, whose memory the server lends it, and no
 * kernels of its own. */
#ifndef MILLRACE_RUNTIME_SHM_CLIENT_H
#define MILLRACE_RUNTIME_SHM_CLIENT_H

#include "wire.h"

#include <runtime/queue/path.h>

struct mr_shm_client;

/* Learns the server's back end, stages and limit. Close *out even after a failure. */
int mr_shm_client_open(struct mr_path *path, struct mr_devices *devices,
                       struct mr_shm_client **out);

/* Opens the server's GPU in this process, for a reader on the device. */
int mr_shm_client_open_device(struct mr_shm_client *client);

/* Gets the queue, with those mr_queue_flags, and starts the thread that listens to the server. */
int mr_shm_client_start(struct mr_shm_client *client, uint32_t flags);

/* Any thread; safe in a signal handler. */
void mr_shm_client_tell(const struct mr_shm_client *client, enum mr_notice_kind kind,
                        uint64_t count);

/* Once no reader has anything on loan. With one on the device, it needs the kernels quiesced.
 * Takes NULL. */
void mr_shm_client_close(struct mr_shm_client *client);

#endif
