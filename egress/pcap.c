/* The sink pcap:PATH, which writes pcap or pcapng. The first packet decides the file's header. */
#include "output.h"

#include <transport/file/capture.h>
#include <transport/file/link.h>

#include <inttypes.h>

#define MAX_INTERFACES 256 /* then a new section begins */
#define MAX_HEADER_BYTES 64

/* Packets of one origin share an interface. */
struct origin {
    uint16_t source, interface, link_type;
    enum mr_order order;
};

struct capture_writer {
    struct mr_output output;
    const struct mr_capture_format *format;
    uint16_t link_type; /* for messages that are not tagged as packets */
    uint32_t snap_bytes;
    bool may_cut_quietly;
    uint32_t origin_count; /* in this section, which has the byte order of the first */
    struct origin origins[MAX_INTERFACES];
};

static int choose_format(struct capture_writer *writer, const struct mr_spec *spec)
{
    const char *text = mr_spec_value(spec, "format");
    int choice = text ? mr_parse_choice("format", text, "pcap|pcapng")
                      : mr_has_suffix(spec->argument, ".pcapng");
    writer->format = choice ? &mr_pcapng_format : &mr_pcap_format;
    return choice < 0 ? choice : 0;
}

static int capture_open(struct mr_port *port, const struct mr_spec *spec)
{
    int rc = mr_output_open(port, spec, sizeof(struct capture_writer));
    if (rc < 0)
        return rc;
    struct capture_writer *writer = port->self;
    const char *link = mr_spec_value(spec, "link");
    writer->link_type = MR_LINK_ETHERNET;
    writer->may_cut_quietly = mr_spec_value(spec, "snaplen") != NULL;
    rc = link ? mr_link_parse(link, &writer->link_type) : 0;
    rc = rc < 0 ? rc : mr_capture_snaplen(spec, MR_CAPTURE_MAX_BYTES / 2, &writer->snap_bytes);
    return rc < 0 ? rc : choose_format(writer, spec);
}

static struct origin origin_of(const struct capture_writer *writer,
                               const struct mr_message *message)
{
    uint64_t tag = message->tag;
    if (!(tag & MR_PACKET))
        return (struct origin){message->source, 0, writer->link_type, MR_HOST_ORDER};
    return (struct origin){message->source, MR_PACKET_INTERFACE(tag), MR_PACKET_LINK_TYPE(tag),
                           tag & MR_PACKET_BIG_ENDIAN ? MR_BIG_ENDIAN : MR_LITTLE_ENDIAN};
}

/* Returns origin_count if it is new. */
static uint32_t find_interface(const struct capture_writer *writer, struct origin origin)
{
    if (writer->format == &mr_pcap_format)
        return 0;
    uint32_t i = 0;
    for (const struct origin *known = writer->origins; i < writer->origin_count; i++, known++)
        if (known->source == origin.source && known->interface == origin.interface &&
            known->link_type == origin.link_type)
            break;
    return i;
}

static bool suits_order(const struct capture_writer *writer, struct origin origin)
{
    return origin.order == writer->origins->order || !mr_link_has_host_order(origin.link_type);
}

/* Fails if a pcap file cannot hold the packet. */
static int check_fit(const struct capture_writer *writer, struct origin origin, uint64_t time_ns)
{
    static const char remedy[] = "use pcapng, through a name that ends in .pcapng or format=pcapng";
    uint16_t first = writer->origins->link_type;
    if (time_ns / MR_SECOND > UINT32_MAX)
        return mr_fail(MR_EINVAL, "pcap holds no time past the year 2106; %s", remedy);
    if (writer->origin_count && origin.link_type != first)
        return mr_fail(MR_EINVAL, "pcap holds one link type, and %s (%u) follows %s (%u); %s",
                       mr_link_name(origin.link_type), origin.link_type, mr_link_name(first), first,
                       remedy);
    if (writer->origin_count && !suits_order(writer, origin))
        return mr_fail(MR_EINVAL, "pcap holds one byte order, and these %s packets have both; %s",
                       mr_link_name(first), remedy);
    return 0;
}

/* A stage may have changed the size. A packet that shrank reads as one that was cut. */
static struct mr_packet packet_of(struct mr_port *port, const struct mr_message *message,
                                  struct mr_part part)
{
    struct capture_writer *writer = port->self;
    if (part.size > writer->snap_bytes && !writer->may_cut_quietly) {
        mr_port_note(port,
                     "a packet of %zu bytes is cut to %u, as any others will be; see snaplen=",
                     part.size, writer->snap_bytes);
        writer->may_cut_quietly = true;
    }
    uint32_t length = message->tag & MR_PACKET ? MR_PACKET_LENGTH(message->tag) : 0;
    return (struct mr_packet){.data = part.data,
                              .size = (uint32_t)mr_min(part.size, writer->snap_bytes),
                              .length = (uint32_t)mr_max(part.size, length),
                              .ticks = message->time_ns};
}

/* The first of a section writes the section's header too. */
static uint8_t *put_interface(struct capture_writer *writer, uint8_t *to, struct origin origin,
                              uint32_t index)
{
    if (index == 0)
        to = writer->format->put_section(origin.order, to);
    writer->origins[index] = origin;
    writer->origin_count = index + 1;
    return writer->format->put_interface(writer->origins->order, to, origin.link_type,
                                         writer->snap_bytes);
}

static int put_packet(struct mr_port *port, struct origin origin, struct mr_packet packet)
{
    struct capture_writer *writer = port->self;
    const struct mr_capture_format *format = writer->format;
    uint32_t index = find_interface(writer, origin);
    bool ends_section = index == MAX_INTERFACES || !suits_order(writer, origin);
    bool is_new = ends_section || index == writer->origin_count;
    packet.interface = ends_section ? 0 : index;
    size_t size = format->packet_bytes(packet.size);
    if (is_new)
        size += format->interface_bytes + (packet.interface == 0 ? format->section_bytes : 0);
    uint8_t *to;
    int rc = mr_output_reserve(port, size, &to);
    if (rc <= 0)
        return rc;
    if (is_new)
        to = put_interface(writer, to, origin, packet.interface);
    format->put_packet(writer->origins->order, to, &packet);
    return 1;
}

static int capture_send(struct mr_port *port, const struct mr_message *message)
{
    const struct capture_writer *writer = port->self;
    struct mr_part part = mr_output_part(port, message);
    if (!part.data)
        return 1;
    struct origin origin = origin_of(writer, message);
    int rc = writer->format == &mr_pcap_format ? check_fit(writer, origin, message->time_ns) : 0;
    return rc < 0 ? rc : put_packet(port, origin, packet_of(port, message, part));
}

/* A capture of no packets still has its header. */
static uint64_t capture_finish(struct mr_port *port, uint64_t deadline_ns, int *rc)
{
    struct capture_writer *writer = port->self;
    uint8_t header[MAX_HEADER_BYTES], *end = header;
    if (writer->origin_count == 0)
        end = put_interface(writer, header, origin_of(writer, &(struct mr_message){0}), 0);
    return mr_output_finish_with(port, header, (size_t)(end - header), deadline_ns, rc);
}

const struct mr_kind mr_pcap_sink = {
    .name = "pcap",
    .argument = "PATH, or pcap:- for standard output",
    .options = (const char *const[]){"format", "link", "snaplen", "part", NULL},
    .open = capture_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink =
        &(const struct mr_sink_ops){mr_output_start, capture_send, mr_output_flush, capture_finish},
};
