/* Messages that outlive the call that lent them. */
#ifndef MILLRACE_RUNTIME_BASE_MESSAGE_H
#define MILLRACE_RUNTIME_BASE_MESSAGE_H

#include <millrace/millrace.h>

/* A deep copy in one allocation, for free(). NULL if there is no memory. */
struct mr_message *mr_message_copy(const struct mr_message *message);

#endif
