/* The part= of a sink that sends one part of each message. */
#ifndef MILLRACE_EGRESS_PART_H
#define MILLRACE_EGRESS_PART_H

#include <runtime/port.h>

struct mr_part_choice {
    int32_t index; /* from mr_spec_part() */
    bool has_noted;
};

/* A message without that part gives an empty one, and the first such a note. */
static inline struct mr_part mr_choose_part(struct mr_part_choice *choice,
                                            const struct mr_port *port,
                                            const struct mr_message *message)
{
    uint32_t index = (uint32_t)choice->index + (choice->index < 0 ? message->part_count : 0);
    if (index < message->part_count)
        return message->parts[index];
    if (!choice->has_noted)
        mr_port_note(port, "a message of %u parts has no part %d; such messages count as empty",
                     message->part_count, choice->index);
    choice->has_noted = true;
    return (struct mr_part){"", 0};
}

#endif
