/* The lists of sources, sinks and servers. Each is ended by NULL. */
#ifndef MILLRACE_RUNTIME_ENDPOINT_KINDS_H
#define MILLRACE_RUNTIME_ENDPOINT_KINDS_H

#include "endpoint.h"

extern const struct mr_kind *const mr_source_kinds[];
extern const struct mr_kind *const mr_sink_kinds[];
extern const struct mr_kind *const mr_server_kinds[];

/* Each opens the kind that `spec` names. A spec of "-" is standard input or output. */
int mr_ingress_open(struct mr_endpoints *endpoints, const char *spec);
int mr_egress_open(struct mr_endpoints *endpoints, const char *spec);
int mr_egress_open_dead_letters(struct mr_endpoints *endpoints, const char *spec);

#endif
