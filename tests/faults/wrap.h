/* Defines what the linker's --wrap puts in place of the product's calls. The build and
 * check-imports read the names from the lines of wraps_*.c that start with WRAP. */
#ifndef MILLRACE_TESTS_FAULTS_WRAP_H
#define MILLRACE_TESTS_FAULTS_WRAP_H

#include "leaks.h"
#include "strike.h"

#include <errno.h>

/* NOLINTBEGIN(bugprone-macro-parentheses) */

#define WRAP(name, type, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters

#define FAILS(name, error) (strikes_with(#name, error) && (errno = (error), true))

#define WRAP_CALL(name, type, parameters, arguments, failure, error)                               \
    WRAP(name, type, parameters)                                                                   \
    {                                                                                              \
        return FAILS(name, error) ? failure : __real_##name arguments;                             \
    }

#define WRAP_PASSING(name, parameters, arguments, failure, error)                                  \
    WRAP(name, int, parameters)                                                                    \
    {                                                                                              \
        return strikes_in_passing(#name, error) ? (errno = error, failure)                         \
                                                : __real_##name arguments;                         \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

/* Whether the mock of NVRTC answers to that name. It is absent from a build with no toolkit.
 */
__attribute__((weak)) bool opens_compiler(const char *name);

/* While this is set, the kernel seems to have no io_uring. */
extern bool lacks_uring;

#endif
