/* The losses and problems that an endpoint has reported. */
#ifndef MILLRACE_RUNTIME_ENDPOINT_LOSS_H
#define MILLRACE_RUNTIME_ENDPOINT_LOSS_H

#include <runtime/base/error.h>

#include <stdatomic.h>
#include <stdbool.h>

#define MR_LOSS_CAUSES 8 /* for each endpoint; the last one takes in any more */
#define MR_LOSS_TEXT_BYTES sizeof(((struct mr_loss *)0)->text)

struct mr_loss_cause {
    const char *format; /* tells the causes apart */
    uint64_t count, times;
    char text[MR_LOSS_TEXT_BYTES]; /* of the first time */
};

/* An endpoint's. All but the atomics is under the run's failure_mutex. */
struct mr_endpoint_losses {
    _Atomic uint64_t count, times; /* of all causes */
    atomic_bool has_problem;
    uint64_t problems; /* times that one has begun */
    char problem[MR_LOSS_TEXT_BYTES];
    char first_refusal[MR_LOSS_TEXT_BYTES];
    struct mr_loss_cause causes[MR_LOSS_CAUSES];
};

#endif
