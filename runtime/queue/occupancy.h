/* Where the messages are now. Any thread may ask; it reads host memory, and writes nothing. */
#ifndef MILLRACE_RUNTIME_QUEUE_OCCUPANCY_H
#define MILLRACE_RUNTIME_QUEUE_OCCUPANCY_H

#include <runtime/pipeline/pipeline.h>

struct mr_occupancy {
    uint64_t released, delivered, accepted; /* each is at most the next */
    double fill;                            /* of whichever of the queue's limits is nearest */
};

/* All zero before the start. */
struct mr_occupancy mr_lane_level(const mr_writer *writer);

/* Both count the messages of all queues: those it has released, and the delivered that it has not.
 */
uint64_t mr_reader_released(const mr_reader *reader);
uint64_t mr_reader_backlog(const mr_reader *reader);

#endif
