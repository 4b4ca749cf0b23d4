/* Where the messages are now. Any thread may ask; it reads host memory. */
#ifndef MILLRACE_RUNTIME_QUEUE_OCCUPANCY_H
#define MILLRACE_RUNTIME_QUEUE_OCCUPANCY_H

#include "reader.h"

struct mr_occupancy {
    uint64_t released, delivered, accepted; /* each is at most the next */
    double fill;                            /* of whichever of the source's limits is nearest */
};

/* All zero before the start. */
struct mr_occupancy mr_writer_occupancy(mr_writer *writer);

/* The writer's messages that some sink or reader of results has yet to borrow. */
uint64_t mr_unborrowed(const mr_writer *writer);

/* Both count the messages of all sources: those that it has released, and the delivered that it has
 * not. */
uint64_t mr_reader_released(const mr_reader *reader);
uint64_t mr_reader_backlog(const mr_reader *reader);

/* The counts of the reader that has come furthest in a source. `by_stage` may be NULL. */
struct mr_counts mr_furthest_counts(const struct mr_path *path, uint32_t source,
                                    struct mr_stage_counts *by_stage);

#endif
