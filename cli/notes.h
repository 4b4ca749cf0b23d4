/* Standard error during a run. A thread writes it, so that a full pipe holds up no other. */
#ifndef MILLRACE_CLI_NOTES_H
#define MILLRACE_CLI_NOTES_H

#include <stdbool.h>

/* Says why if it fails. */
bool notes_begin(void);

/* Waits for as long as standard error keeps taking the notes. Returns false if it has stopped; the
 * process must then leave by _exit(), since the stream is still locked. */
bool notes_end(void);

/* Queues text for standard error, or counts it if the queue is full. Outside a run it is written at
 * once. Any thread. */
void notes_put(const char *text);

/* The same for a line without a newline, which whatever comes next erases. It must not wrap. */
void notes_show(const char *line);

/* Queues one constant line. Safe in a signal handler. */
void notes_announce(const char *text);

#endif
