/* The part= of a sink that sends one part of each message. */
#ifndef MILLRACE_EGRESS_PART_H
#define MILLRACE_EGRESS_PART_H

#include <runtime/endpoint/settlement.h>

/* `choice` is from mr_spec_part(). A message without that part is rejected, and gives NULL
 * for the data. Then send() must write nothing and return 1, so that the message is not offered and
 * counted again. */
static inline struct mr_part mr_choose_part(int32_t choice, struct mr_endpoint *endpoint,
                                            const struct mr_message *message)
{
    uint32_t index = (uint32_t)choice + (choice < 0 ? message->part_count : 0);
    if (index < message->part_count)
        return message->parts[index].size ? message->parts[index] : (struct mr_part){"", 0};
    mr_sink_reject(endpoint, message, "a message of %u parts has no part %d", message->part_count,
                   choice);
    return (struct mr_part){NULL, 0};
}

#endif
