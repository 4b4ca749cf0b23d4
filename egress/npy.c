/* The sink npy:PATH, which writes a NumPy array: a row for each message, an image for each of a
 * detector's frames or of a stack's images, or one dimension for a stream of samples. Its header
 * follows each write, so the file can be loaded at any time. */
#include "output.h"
#include "part.h"

#include <millrace/frame.h>
#include <transport/file/npy.h>

#include <inttypes.h>

struct array_writer {
    struct mr_output output;
    uint32_t element;
    bool has_rows, has_rows_option;
    bool has_frames;       /* each row is an image, and the first may have to tell the element */
    uint32_t width;        /* of images, whether frames or not */
    uint64_t row_elements; /* 0 until the first message tells */
    size_t header_size;    /* of this file */
};

/* The bytes of one step in the first dimension. */
static uint64_t step_bytes(const struct array_writer *writer)
{
    return mr_max(MR_ELEMENT_BYTES(writer->element), 1) * mr_max(writer->row_elements, 1);
}

static uint32_t count_dimensions(const struct array_writer *writer)
{
    if (writer->has_frames || writer->width)
        return 3;
    return writer->has_rows ? 2 : 1;
}

static void describe(const struct array_writer *writer, uint8_t *to, size_t size, uint64_t steps)
{
    struct mr_npy array = {.element = writer->element,
                           .dimensions = count_dimensions(writer),
                           .shape = {steps, writer->row_elements}};
    if (array.dimensions == 3) {
        array.element = writer->element ? writer->element : MR_U16;
        array.shape[1] /= mr_max(writer->width, 1);
        array.shape[2] = writer->width;
    }
    mr_npy_put_header(to, size, &array);
}

static size_t put_header(struct mr_endpoint *endpoint, uint8_t *to, bool is_empty)
{
    (void)is_empty;
    describe(endpoint->self, to, MR_NPY_HEADER_BYTES, 0);
    return MR_NPY_HEADER_BYTES;
}

static int update_header(struct mr_endpoint *endpoint)
{
    struct array_writer *writer = endpoint->self;
    struct mr_output *output = &writer->output;
    if (output->lead_bytes)
        writer->header_size = output->lead_bytes;
    if (output->file_bytes < writer->header_size)
        return 0;
    uint8_t header[MR_TAIL_FIRST_BYTES];
    describe(writer, header, writer->header_size,
             (output->file_bytes - writer->header_size) / step_bytes(writer));
    return mr_channel_replace_start(&output->channel, header, writer->header_size);
}

/* The elements in one step of the first dimension, or a failure if the stream cannot go on so. */
static int64_t columns_of(const struct array_writer *writer, const struct mr_npy *array)
{
    uint64_t columns = array->dimensions >= 2 ? array->shape[1] : 0;
    if (array->dimensions == 3)
        columns = mr_min(columns, 1ULL << 32) * mr_min(array->shape[2], 1ULL << 31);
    if (array->dimensions != count_dimensions(writer) || columns > UINT32_MAX ||
        (columns && writer->row_elements && columns != writer->row_elements) ||
        (!writer->has_frames && writer->width && array->shape[2] != writer->width))
        return mr_fail(MR_EINVAL, "its shape does not suit the stream");
    return (int64_t)columns;
}

/* The file's size counts, and not its shape: a crash may have come between the two. */
static int resume(struct mr_endpoint *endpoint, struct mr_tail *tail)
{
    struct array_writer *writer = endpoint->self;
    struct mr_npy array;
    int header_size = mr_npy_parse(tail->first, tail->first_size, &array);
    if (header_size < 0)
        return header_size;
    if (array.is_swapped || (writer->element && array.element != writer->element))
        return mr_fail(MR_EINVAL, "its dtype is not the stream's %s",
                       mr_element_name(writer->element));
    if (array.is_column_major || header_size < MR_NPY_HEADER_BYTES)
        return mr_fail(MR_EINVAL, "its layout leaves no way to add to it");
    int64_t columns = columns_of(writer, &array);
    if (columns < 0)
        return (int)columns;
    writer->header_size = (size_t)header_size;
    if (writer->has_rows && !columns) { /* a crash came before the first update */
        tail->whole_bytes = writer->header_size;
        return 1;
    }
    writer->element = array.element;
    writer->row_elements = (uint64_t)columns;
    if (writer->has_frames)
        writer->width = (uint32_t)array.shape[2];
    tail->whole_bytes -= (tail->size - writer->header_size) % step_bytes(writer);
    return 1;
}

static int prepare(struct mr_endpoint *endpoint)
{
    struct array_writer *writer = endpoint->self;
    const struct mr_format *format = &endpoint->format;
    int rc = mr_sink_require_one_type(endpoint);
    if (rc == 0 && !writer->element)
        rc = mr_sink_require_typed_sources(endpoint);
    if (rc < 0)
        return rc;
    endpoint->takes_images_only = true;
    writer->has_frames = format->has_frames && !format->element && !writer->element;
    if (writer->has_frames && !writer->has_rows_option) {
        writer->has_rows = true;
        return 0;
    }
    if (!writer->element && !format->element)
        return mr_fail(MR_EINVAL, "nothing says what the messages hold; add format=, such as "
                                  "format=f32, or format=u8 for bytes");
    if (writer->element && format->element && writer->element != format->element)
        return mr_fail(MR_EINVAL, "format=%s contradicts the stream, which holds %s",
                       mr_element_name(writer->element), mr_element_name(format->element));
    if (format->element)
        writer->element = format->element;
    if (!writer->has_rows_option)
        writer->has_rows = !format->element || format->row_elements || format->has_frames;
    writer->row_elements = writer->has_rows ? format->row_elements : 0;
    if (format->image_width && writer->row_elements &&
        writer->row_elements % format->image_width == 0)
        writer->width = format->image_width;
    return writer->has_rows ? 0 : mr_sink_require_one_stream(endpoint);
}

static int npy_open(struct mr_endpoint *endpoint, const struct mr_spec *spec)
{
    static const struct mr_output_format format = {.prepare = prepare,
                                                   .put_header = put_header,
                                                   .update_header = update_header,
                                                   .resume = resume};
    int rc = mr_output_open(endpoint, spec, &format, sizeof(struct array_writer));
    if (rc < 0)
        return rc;
    struct array_writer *writer = endpoint->self;
    if (writer->output.encoder.codec != MR_PLAIN ||
        !mr_channel_will_be_named_file(&writer->output.channel))
        return mr_fail(MR_EINVAL, "an array's header changes as it grows, so it needs the name of "
                                  "an uncompressed file; use raw: for a pipe");
    rc = mr_spec_element(spec, "format", &writer->element);
    if (rc < 0)
        return rc;
    writer->has_rows_option = mr_spec_value(spec, "rows") != NULL;
    return mr_spec_flag(spec, "rows", &writer->has_rows);
}

static bool fits(struct mr_endpoint *endpoint, const struct mr_message *message, size_t size)
{
    struct array_writer *writer = endpoint->self;
    uint32_t element_bytes = MR_ELEMENT_BYTES(writer->element);
    if (size % element_bytes || (writer->has_rows && size == 0)) {
        mr_sink_reject(endpoint, message, "a message of %zu bytes is no row of %s", size,
                       mr_element_name(writer->element));
        return false;
    }
    if (writer->has_rows && !writer->row_elements)
        writer->row_elements = size / element_bytes;
    if (writer->has_rows && size != step_bytes(writer)) {
        mr_sink_reject(endpoint, message,
                       "a message has %zu elements, and the array's rows have %" PRIu64
                       "; add rows=off to write one dimension",
                       size / element_bytes, writer->row_elements);
        return false;
    }
    return true;
}

static bool frame_fits(struct mr_endpoint *endpoint, const struct mr_message *message, size_t size)
{
    struct array_writer *writer = endpoint->self;
    uint64_t tag = message->tag;
    if (!MR_IS_FRAME(tag) || !MR_FRAME_IS_DECOMPRESSED(tag, size)) {
        mr_sink_reject(endpoint, message,
                       "a message of %zu bytes is not a frame's pixels; add the stage decompress",
                       size);
        return false;
    }
    if (!writer->row_elements) {
        writer->element = MR_FRAME_ELEMENT(tag);
        writer->width = MR_FRAME_WIDTH(tag);
        writer->row_elements = size / MR_ELEMENT_BYTES(writer->element);
    }
    if (MR_FRAME_ELEMENT(tag) == writer->element && MR_FRAME_WIDTH(tag) == writer->width &&
        size == step_bytes(writer))
        return true;
    mr_sink_reject(endpoint, message,
                   "a frame has %u rows of %u %s, and the array's have %" PRIu64
                   " of %u %s; record: takes frames of any shape",
                   MR_FRAME_HEIGHT(tag), MR_FRAME_WIDTH(tag),
                   mr_element_name(MR_FRAME_ELEMENT(tag)), writer->row_elements / writer->width,
                   writer->width, mr_element_name(writer->element));
    return false;
}

static int npy_send(struct mr_endpoint *endpoint, const struct mr_message *message)
{
    struct mr_part part = mr_output_part(endpoint, message);
    if (!part.data)
        return 1;
    const struct array_writer *writer = endpoint->self;
    if (!writer->has_frames && !mr_part_may_hold(part, writer->element, endpoint, message))
        return 1;
    bool is_fit = (writer->has_frames ? frame_fits : fits)(endpoint, message, part.size);
    if (!is_fit || part.size == 0)
        return 1;
    return mr_output_write(endpoint, part.data, part.size);
}

const struct mr_kind mr_npy_sink = {
    .name = "npy",
    .argument = "PATH",
    .options = (const char *const[]){"format", "rows", "part", "append", "overwrite", NULL},
    .open = npy_open,
    .close = mr_output_close,
    .wait = mr_output_wait,
    .absence = mr_output_absence,
    .sink = MR_OUTPUT_OPS(npy_send),
};
