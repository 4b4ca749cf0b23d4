/* Deals a queue's messages among several devices, a hand at a time. A hand is a run of messages,
 * and goes to the device with the least unfinished work of that queue; equals take turns. All of
 * this runs on the writer's thread, and none of it with a single device. */
#ifndef MILLRACE_RUNTIME_QUEUE_DEALER_H
#define MILLRACE_RUNTIME_QUEUE_DEALER_H

#include "writer.h"

/* Sets queue->dealer, which free() frees. */
int mr_dealer_make(struct mr_host_lane *lane);

/* A large message needs memory on its device, so its device is settled when it is claimed: this
 * proposes one, and the next call says that the claim was made. */
uint32_t mr_dealer_propose(mr_writer *writer);
void mr_dealer_confirm(mr_writer *writer, const struct mr_large *large);

/* Stamps all that is claimed and not yet committed. It comes before the messages are accepted,
 * since other threads may read their descriptors from then on. */
void mr_deal(mr_writer *writer);

#endif
