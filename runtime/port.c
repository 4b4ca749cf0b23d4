#include "port.h"

#include "process.h"
#include "reader.h"
#include "redact.h"
#include "writer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_KIND_OPTIONS 32

const char *mr_kind_role(const struct mr_kind *kind)
{
    if (kind->server || kind->host)
        return "server";
    return kind->source ? "source" : "sink";
}

static int find_kind(const struct mr_kind *const *kinds, const char *name,
                     const struct mr_kind **out)
{
    struct mr_word_list choices = {0};
    do {
        *out = *kinds;
        if (strcmp((*out)->name, name) == 0)
            return 0;
        mr_word_list_add(&choices, (*out)->name);
    } while (*++kinds);
    return mr_fail(MR_EINVAL, "unknown %s '%s'; the %ss are %s", mr_kind_role(*out), name,
                   mr_kind_role(*out), choices.text);
}

static int check_words(struct mr_port *port, const struct mr_spec *spec)
{
    const struct mr_kind *kind = port->kind;
    const char *names[MAX_KIND_OPTIONS], *full = mr_spec_value(spec, "full");
    size_t count = 0;
    for (; kind->options[count]; count++)
        names[count] = kind->options[count];
    names[count++] = "full";
    if (!*spec->argument)
        return mr_fail(MR_EINVAL, "write %s:%s", kind->name, kind->argument);
    int rc = mr_spec_check(spec, names, count);
    if (rc == 0 && full)
        rc = mr_parse_choice("full", full, "block|drop|latest");
    port->full = rc > 0 ? (enum mr_full)rc : MR_FULL_BLOCK;
    return rc < 0 ? rc : 0;
}

/* A server gets both ends or neither: a reader that nobody reads would hold the sources back. */
static int open_ends(struct mr_port *port)
{
    mr_pipeline *pipeline = port->pipeline;
    const struct mr_kind *kind = port->kind;
    unsigned what = MR_READ_OUTPUTS | (kind->server ? MR_READ_VERDICTS : 0);
    int rc = kind->source ? 0 : mr_reader_open(pipeline, what, &port->reader);
    if (rc < 0 || kind->sink)
        return rc;
    if (kind->server)
        port->reader->branch = 0; /* a request is answered whichever branch it takes */
    rc = mr_writer_open(pipeline, &port->writer);
    if (rc < 0 && port->reader)
        mr_reader_free(pipeline->readers[--pipeline->reader_count]);
    return rc;
}

static int open_port(struct mr_port *port, const struct mr_kind *const *kinds)
{
    struct mr_spec spec;
    int rc = mr_spec_parse(port->spec, &spec);
    rc = rc < 0 ? rc : find_kind(kinds, spec.kind, &port->kind);
    rc = rc < 0 ? rc : check_words(port, &spec);
    rc = rc < 0 ? rc : port->kind->open(port, &spec);
    mr_spec_free(&spec);
    rc = rc < 0 || port->kind->host ? rc : open_ends(port);
    return rc < 0 && *port->name ? mr_fail_in(rc, port->name) : rc;
}

static void close_port(struct mr_port *port)
{
    if (port->self)
        port->kind->close(port);
    port->self = NULL;
}

static void free_port(struct mr_port *port)
{
    close_port(port);
    free(port->kept_claims);
    free(port->name);
    free(port->spec);
    free(port);
}

/* Sets *first, unless it is set. */
static int add_port(mr_pipeline *pipeline, const struct mr_kind *const *kinds, const char *spec,
                    struct mr_port **first)
{
    struct mr_port *port = calloc(1, sizeof *port), **link = &pipeline->ports;
    if (!port)
        return mr_fail(MR_ENOMEM, "no memory");
    port->pipeline = pipeline;
    port->first = *first;
    port->spec = mr_redact_keys(spec ? spec : "", kinds);
    port->name = port->spec ? mr_spec_name(port->spec) : NULL;
    int rc = port->name ? open_port(port, kinds) : mr_fail(MR_ENOMEM, "no memory");
    if (rc < 0) {
        free_port(port);
        return rc;
    }
    if (port->writer) {
        port->writer->is_for_source = true;
        port->writer->source = port;
    }
    if (port->reader)
        port->reader->sink = port;
    while (*link)
        link = &(*link)->next;
    *link = port;
    *first = *first ? *first : port;
    return 0;
}

int mr_port_open(mr_pipeline *pipeline, const struct mr_kind *const *kinds, const char *spec)
{
    struct mr_port *first = NULL;
    char what[16];
    snprintf(what, sizeof what, "a %s", mr_kind_role(kinds[0]));
    int rc = mr_pipeline_require_unstarted(pipeline, what);
    for (uint32_t i = 0; rc == 0 && (!first || i < first->threads); i++)
        rc = add_port(pipeline, kinds, spec, &first);
    return rc;
}

int mr_port_open_for_dead_letters(mr_pipeline *pipeline, const struct mr_kind *const *kinds,
                                  const char *spec)
{
    int rc = mr_port_open(pipeline, kinds, spec);
    if (rc < 0)
        return rc;
    mr_reader *reader = pipeline->readers[pipeline->reader_count - 1];
    reader->what = MR_READ_DEAD_LETTERS;
    reader->branch = 0;
    return 0;
}

static void *port_main(void *argument)
{
    struct mr_port *port = argument;
    if (!mr_pipeline_pass_gate(port->pipeline))
        return NULL;
    if (port->kind->source)
        return mr_source_main(port);
    if (port->kind->sink)
        return mr_sink_main(port);
    return (port->kind->host ? port->kind->host : mr_server_main)(port);
}

static int start_thread(struct mr_port *port)
{
    const char *name = port->kind->source ? "mr-source"
                       : port->kind->sink ? "mr-sink"
                                          : "mr-server";
    return mr_thread_start(&port->thread, name, &port->pipeline->settings.cpus, port_main, port);
}

static int start_sinks(mr_pipeline *pipeline, bool is_final)
{
    for (struct mr_port *port = pipeline->ports; port; port = port->next) {
        const struct mr_sink_ops *sink = port->kind->sink;
        int rc = sink && sink->start ? sink->start(port, is_final) : 0;
        if (rc < 0)
            return mr_fail_in(rc, port->name);
    }
    return 0;
}

static int start_sources(mr_pipeline *pipeline)
{
    for (struct mr_port *port = pipeline->ports; port; port = port->next) {
        const struct mr_source_ops *source = port->kind->source;
        int rc = source && source->start ? source->start(port) : 0;
        if (rc < 0)
            return mr_fail_in(rc, port->name);
    }
    return 0;
}

int mr_sinks_start(mr_pipeline *pipeline)
{
    int rc = start_sources(pipeline);
    if (rc < 0)
        return rc;
    rc = start_sinks(pipeline, false);
    if (rc < 0)
        return rc;
    return start_sinks(pipeline, true);
}

bool mr_port_has_live_source(const struct mr_port *port)
{
    for (const struct mr_port *other = port->pipeline->ports; other; other = other->next)
        if (other->is_live)
            return true;
    return false;
}

int mr_writer_set_format(mr_writer *writer, const struct mr_format *format)
{
    int rc = mr_pipeline_require_unstarted(writer->pipeline, "a format");
    if (rc < 0)
        return rc;
    if (mr_element_parse(mr_element_name(format->element)) != format->element)
        return mr_fail(MR_EINVAL, "element: %u is not an mr_element", format->element);
    if (!isfinite(format->sample_rate) || format->sample_rate < 0)
        return mr_fail(MR_EINVAL, "sample_rate: %g is not a rate; 0 means unknown",
                       format->sample_rate);
    writer->format = *format;
    return 0;
}

const struct mr_format *mr_writer_format(const mr_writer *writer)
{
    return writer->source ? &writer->source->format : &writer->format;
}

bool mr_port_feeds_samples(const struct mr_port *port)
{
    return port->pipeline->sample_type != MR_UNTYPED;
}

bool mr_port_feeds_headers(const struct mr_port *port)
{
    return port->pipeline->skips_headers;
}

uint32_t mr_port_sample_bytes(const struct mr_port *port)
{
    return MR_ELEMENT_BYTES(port->pipeline->sample_type);
}

void mr_pipeline_reopen(mr_pipeline *pipeline)
{
    if (mr_is_inherited(pipeline))
        return;
    for (struct mr_port *port = pipeline->ports; port; port = port->next)
        if (port->kind->sink && port->kind->sink->reopen)
            port->must_reopen = true;
}

int mr_ports_start(mr_pipeline *pipeline)
{
    for (struct mr_port *port = pipeline->ports; port; port = port->next) {
        pipeline->busy_sinks += port->reader != NULL;
        int rc = start_thread(port);
        if (rc < 0)
            return rc;
        port->has_thread = true;
    }
    return 0;
}

void mr_ports_join(mr_pipeline *pipeline)
{
    for (struct mr_port *port = pipeline->ports; port; port = port->next) {
        if (port->has_thread)
            pthread_join(port->thread, NULL);
        port->has_thread = false;
    }
}

void mr_ports_free(mr_pipeline *pipeline)
{
    while (pipeline->ports) {
        struct mr_port *port = pipeline->ports;
        pipeline->ports = port->next;
        free_port(port);
    }
}

void mr_port_note(const struct mr_port *port, const char *format, ...)
{
    char note[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    mr_note(&port->pipeline->settings, "%s: %s", port->name, note);
}

void mr_port_fail(struct mr_port *port, int code)
{
    mr_pipeline_fail(port->pipeline, mr_fail_in(code, port->name), MR_CLOSING);
}
