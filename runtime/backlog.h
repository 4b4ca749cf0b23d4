/* Where the messages are now. Any thread may ask; it reads host memory, and writes nothing. */
#ifndef MILLRACE_RUNTIME_BACKLOG_H
#define MILLRACE_RUNTIME_BACKLOG_H

#include "pipeline.h"

struct mr_backlog {
    uint64_t released, delivered, accepted; /* each is at most the next */
    double fill;                            /* of whichever of the lane's limits is nearest */
};

/* All zero before the start. */
struct mr_backlog mr_backlog_of_lane(const mr_writer *writer);

/* Both count the messages of all lanes: those it has released, and the delivered that it has not.
 */
uint64_t mr_reader_released(const mr_reader *reader);
uint64_t mr_backlog_of_reader(const mr_reader *reader);

#endif
