/* What a ZeroMQ source does about GNU Radio's tag header. */
#ifndef MILLRACE_INGRESS_GNURADIO_H
#define MILLRACE_INGRESS_GNURADIO_H

#include <runtime/endpoint/endpoint.h>
#include <transport/zeromq/tag_header.h>

#define MR_GNURADIO_OPTIONS "pass_tags", "keep_tags", "allow_gaps", "item_size"
#define MR_GNURADIO_PARTS 3 /* a key, the header and the samples */

enum mr_gnuradio_policy {
    MR_HEADER_IGNORED,
    MR_HEADER_NOTED,   /* nobody has said, and the bytes may be wanted as they are */
    MR_HEADER_REFUSED, /* nobody has said, and it would be taken for samples */
    MR_HEADER_EXPECTED,
};

struct mr_gnuradio {
    enum mr_gnuradio_policy policy;
    bool keeps_tags, allows_gaps, has_noted_tags;
    struct mr_tag_offsets offsets;
};

int mr_gnuradio_open(struct mr_gnuradio *radio, const struct mr_spec *spec);
void mr_gnuradio_start(struct mr_gnuradio *radio, const struct mr_endpoint *endpoint);

/* Takes the header off a message, which then uses `parts`. Returns NULL, or why to refuse it. */
const char *mr_gnuradio_take(struct mr_gnuradio *radio, struct mr_endpoint *endpoint,
                             struct mr_message *message, struct mr_part parts[MR_GNURADIO_PARTS]);

#endif
