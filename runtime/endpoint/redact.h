/* An endpoint's spec is shown in errors, notes and summaries, so a key pasted into one must not
 * stay. */
#ifndef MILLRACE_RUNTIME_ENDPOINT_REDACT_H
#define MILLRACE_RUNTIME_ENDPOINT_REDACT_H

#include "endpoint.h"

#define MR_REDACTED "(hidden)"

/* The characters of a CURVE key as text. */
#define MR_Z85_DIGITS                                                                              \
    "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"

/* Copies a spec, with MR_REDACTED for whatever may be a key. It changes only what cannot work: an
 * option that none of `kinds` has, a curve_ option that names no file, or a NATS URL that holds
 * credentials. The caller frees it. */
char *mr_redact_keys(const char *spec, const struct mr_kind *const *kinds);

#endif
