/* How a server answers a hello. */
#ifndef MILLRACE_RUNTIME_SHM_WELCOME_H
#define MILLRACE_RUNTIME_SHM_WELCOME_H

#include "guest.h"

/* `size` is what was received. Sets *guest if it has made one. Returns 0, or the refusal sent. */
int mr_welcome_send(mr_pipeline *pipeline, int fd, const struct mr_hello *hello, size_t size,
                    struct mr_guest **guest);

/* Answers with the calling thread's latest error, whether or not a hello has come. */
void mr_welcome_refuse(int fd, int failure);

#endif
