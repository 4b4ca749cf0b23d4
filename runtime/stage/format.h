/* Carries what the sources say of their streams through the stages, and on to the sinks. */
#ifndef MILLRACE_RUNTIME_STAGE_FORMAT_H
#define MILLRACE_RUNTIME_STAGE_FORMAT_H

#include <millrace/format.h>
#include <millrace/millrace.h>

/* The stream at one point of the chain. */
struct mr_stream {
    struct mr_format format;
    uint32_t rival_elements[2]; /* if sources disagree: two of their types */
    bool has_untyped_source;    /* and no stage has read or rewritten the stream yet */
    const char *untyped_by;     /* a stage that took a known type, and declared none; or NULL */
    uint32_t last_element;      /* the type that it took */
    bool is_rewritten;          /* some stage has made outputs of its own */
    int32_t labels;             /* the parts before each message's own; see match.h */
};

struct mr_setup;

/* Keeps what is true of both. */
void mr_format_narrow(struct mr_format *format, const struct mr_format *other);

void mr_stream_add_source(struct mr_stream *stream, const struct mr_format *source, bool is_first);

/* Takes the stream through the stage of that name. */
void mr_stream_pass_through(struct mr_stream *stream, const struct mr_setup *setup,
                            const char *name);

/* Fails if the stream's type is that of only some sources, unless it is also `own_element`: what
 * the stage or sink takes an untyped stream for. */
int mr_stream_check_untyped(const struct mr_stream *stream, uint32_t own_element);

/* Fails if a stage that is set up so would misread the stream. */
int mr_stream_check(const struct mr_stream *stream, const struct mr_setup *setup);

#endif
