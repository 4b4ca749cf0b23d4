/* The thread of an shm server, which lets other processes in and sees them out. Their messages
 * never pass through it: the kernels read and write their rings. */
#ifndef MILLRACE_RUNTIME_SHM_SERVER_H
#define MILLRACE_RUNTIME_SHM_SERVER_H

#include "listener.h"

#include <runtime/endpoint/endpoint.h>

/* Returns once the pipeline is sealed. */
void mr_shm_serve(struct mr_endpoint *endpoint, struct mr_listener *listener);

#endif
