/* One line on a terminal that says how far a long run has read its files. */
#ifndef MILLRACE_CLI_PROGRESS_H
#define MILLRACE_CLI_PROGRESS_H

#include <millrace/millrace.h>

/* As mr_pipeline_wait() without a time-out. The line is gone when it returns. */
int progress_wait(mr_pipeline *pipeline);

/* Makes way for other text; hold the lock of stderr until that is written. Safe in a signal
 * handler. */
void progress_erase(void);

#endif
