/* The thread of an shm server, which lets other processes in and sees them out. Their messages
 * never pass through it: the kernels read and write their rings. */
#ifndef MILLRACE_RUNTIME_SHM_LOBBY_H
#define MILLRACE_RUNTIME_SHM_LOBBY_H

#include "door.h"

#include <runtime/port.h>

/* Returns once the pipeline is sealed. */
void mr_lobby_run(struct mr_port *port, struct mr_door *door);

#endif
