/* What a reader on the device has lent. Nothing in loan.c touches Python, since a tensor's deleter
 * may run on any thread, with or without the GIL, and after the interpreter has gone. */
#ifndef MILLRACE_PYTHON_LOAN_H
#define MILLRACE_PYTHON_LOAN_H

#include "native.h"

#define LEGACY_STREAM ((void *)1) /* CU_STREAM_LEGACY */

struct loan {
    struct loan *next;
    struct core *core;
    struct end *end;
    unsigned holders; /* the batch and its tensors; these three are under the end's mutex */
    void **streams;   /* on which tensors were taken */
    size_t stream_count;

    size_t count, stride;
    struct mr_message messages[]; /* their lists of parts are not kept */
};

/* Borrows into `loan`, which is zeroed and has room for `capacity` messages, and returns the
 * library's result. If that is a count, the loan has one holder, and keeps the pipeline alive. */
int loan_take(const struct call *call, struct loan *loan, size_t capacity, int timeout_ms);

/* Adds a holder that works on `stream`, which may be NULL. Returns false if there is no memory. */
bool loan_hold(struct loan *loan, void *stream);

/* Removes a holder. */
void loan_drop(struct loan *loan);

/* How many loans still have holders. */
size_t loans_count(struct end *end);

/* Frees the loans that the library would not take back. */
void loans_forget(struct end *end);

#endif
