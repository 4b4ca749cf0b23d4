/* One line on a terminal that says how far a long run has read its files. */
#ifndef MILLRACE_CLI_PROGRESS_H
#define MILLRACE_CLI_PROGRESS_H

#include <millrace/millrace.h>

/* As mr_pipeline_wait() without a time-out. The next note erases the line. */
int progress_wait(mr_pipeline *pipeline);

#endif
