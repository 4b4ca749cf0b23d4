/* Text for the application to show, since the library prints nothing itself. */
#ifndef MILLRACE_RUNTIME_BASE_PRINT_H
#define MILLRACE_RUNTIME_BASE_PRINT_H

#include <stdio.h>

/* Returns what `print` writes, for free(); or NULL for want of memory. */
char *mr_print_to_string(void (*print)(FILE *to));

#endif
