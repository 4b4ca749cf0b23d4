/* How a server answers a hello. */
#ifndef MILLRACE_RUNTIME_SHM_REPLY_H
#define MILLRACE_RUNTIME_SHM_REPLY_H

#include "session.h"

/* `size` is what was received. Sets *session if it has made one. Returns 0, or the refusal sent. */
int mr_reply_send(struct mr_sessions *sessions, int fd, const struct mr_hello *hello, size_t size,
                  struct mr_session **session);

/* Answers with the calling thread's latest error, whether or not a hello has come. */
void mr_reply_refuse(int fd, int failure);

#endif
