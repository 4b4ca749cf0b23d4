/* Parses the file, and finds the numbers of its tensors, in it or in files beside it. */
#include "compiler.h"

#include <errno.h>
#include <stdlib.h>

#define LARGE_BYTES 1024
#define LENGTH_BYTES 5 /* of any length that is written here */
#define RAW_SPAN_FIELD 2047
#define MAX_SIDE_FILES 4096
#define MAX_SIDE_BYTES (UINT64_C(2) << 30)

enum { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 };

struct side_file {
    struct side_file *next;
    const char *name;
    struct mr_bytes bytes;
    uint64_t count, total_bytes; /* with those that follow */
};

__attribute__((noreturn)) static void fail_to_parse(struct compiler *c)
{
    mr_onnx_fail(c, "it is not an ONNX model, or it is damaged or cut short");
}

/* ---- Leaving the weights in place ----
 *
 * protobuf-c copies all that it parses. So it is given the file without its large weights, each of
 * which is replaced by a note of where it lies. */

/* Model.graph, Graph.initializers, Tensor.raw */
static const uint32_t way_to_weights[] = {7, 5, 9};

static uint64_t take_varint(struct compiler *c, const uint8_t **at, const uint8_t *end)
{
    uint64_t value = 0;
    for (uint32_t shift = 0; *at < end && shift < 64; shift += 7) {
        uint8_t byte = *(*at)++;
        value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128)
            return value;
    }
    fail_to_parse(c);
}

/* In exactly so many bytes. */
static uint8_t *put_varint(uint8_t *to, uint64_t value, uint32_t bytes)
{
    for (; bytes--; value >>= 7)
        *to++ = (uint8_t)((value & 127) | (bytes ? 128 : 0));
    return to;
}

/* Returns the size of the field's contents, at which it leaves `at`. */
static uint64_t take_size(struct compiler *c, uint64_t key, const uint8_t **at, const uint8_t *end)
{
    switch (key & 7) {
    case WIRE_VARINT: take_varint(c, at, end); return 0;
    case WIRE_FIXED64: return 8;
    case WIRE_BYTES: return take_varint(c, at, end);
    case WIRE_FIXED32: return 4;
    default: fail_to_parse(c);
    }
}

/* Returns the end of the copy. A large field may grow by the bytes of its length. */
static uint8_t *copy_without_weights(struct compiler *c, const uint8_t *at, const uint8_t *end,
                                     uint32_t depth, uint8_t *to)
{
    while (at < end) {
        const uint8_t *field = at;
        uint64_t key = take_varint(c, &at, end), size = take_size(c, key, &at, end);
        if (size > (uint64_t)(end - at) || key < 8)
            fail_to_parse(c);
        if (key != (way_to_weights[depth] << 3 | WIRE_BYTES) || size < LARGE_BYTES) {
            to = mempcpy(to, field, (size_t)(at + size - field));
        } else if (depth == 2) {
            uint64_t span = (uint64_t)(at - c->request->file.data) << 32 | size;
            to = mempcpy(put_varint(to, RAW_SPAN_FIELD << 3 | WIRE_FIXED64, 2), &span, sizeof span);
        } else {
            uint8_t *length = put_varint(to, key, 1), *inner = length + LENGTH_BYTES;
            to = copy_without_weights(c, at, at + size, depth + 1, inner);
            put_varint(length, (uint64_t)(to - inner), LENGTH_BYTES);
        }
        at += size;
    }
    return to;
}

/* ---- Parsing ---- */

/* It may jump out of protobuf-c, which holds nothing but this memory. */
static void *allocate_for_parser(void *compiler, size_t size)
{
    return mr_onnx_allocate(compiler, size, 1);
}

static void release_for_parser(void *compiler, void *memory)
{
    (void)compiler;
    mr_onnx_release(memory);
}

void mr_onnx_parse(struct compiler *c)
{
    const struct mr_bytes file = c->request->file;
    if (!file.size)
        mr_onnx_fail(c, "the file is empty");
    mr_onnx_earn(c, file.size);
    uint8_t *copy = mr_onnx_allocate(c, file.size + file.size / LARGE_BYTES * 2 * LENGTH_BYTES, 1);
    uint8_t *end = copy_without_weights(c, file.data, file.data + file.size, 0, copy);
    ProtobufCAllocator allocator = {allocate_for_parser, release_for_parser, c};
    const MrOnnx__Model *model = mr_onnx__model__unpack(&allocator, (size_t)(end - copy), copy);
    mr_onnx_release(copy);
    if (!model || !model->graph || !model->n_opsets)
        fail_to_parse(c);
    c->graph = model->graph;
    for (size_t i = 0; i < model->n_opsets; i++)
        if (is_same(model->opsets[i]->domain, "") || is_same(model->opsets[i]->domain, "ai.onnx"))
            c->opset = model->opsets[i]->version;
}

/* ---- Tensors ---- */

static struct mr_bytes side_file(struct compiler *c, const char *name)
{
    for (const struct side_file *file = c->side_files; file; file = file->next) {
        mr_onnx_spend(c, sizeof *file);
        if (is_same(file->name, name))
            return file->bytes;
    }
    for (const char *at = name; *at; at++)
        if ((unsigned char)*at < ' ')
            mr_onnx_fail(c, "it refers to a file with the damaged name '%s'", name);
    struct side_file *file = mr_onnx_allocate(c, 1, sizeof *file);
    if (c->setup->read_beside(c->setup, c->request->file, name, &file->bytes) != 0) {
        c->failure[0] = '\0'; /* the set-up has the reason */
        longjmp(*c->escape, 1);
    }
    file->name = name;
    file->next = c->side_files;
    file->count = 1 + (file->next ? file->next->count : 0);
    file->total_bytes = file->bytes.size + (file->next ? file->next->total_bytes : 0);
    if (file->count > MAX_SIDE_FILES || file->total_bytes > MAX_SIDE_BYTES)
        mr_onnx_fail(c, "its weights are over the limit of %d files, and of 2 GiB in all",
                     MAX_SIDE_FILES);
    c->side_files = file;
    mr_onnx_earn(c, file->bytes.size);
    return file->bytes;
}

static uint64_t parse_count(struct compiler *c, const MrOnnx__Entry *entry)
{
    char *end;
    errno = 0;
    uint64_t count = strtoull(entry->value, &end, 10);
    if (errno || *end || end == entry->value)
        mr_onnx_fail(c, "'%s' is no %s of a tensor", entry->value, entry->key);
    return count;
}

static struct mr_bytes external_bytes(struct compiler *c, const MrOnnx__Tensor *stored,
                                      uint64_t size)
{
    const char *name = "";
    uint64_t offset = 0;
    for (size_t i = 0; i < stored->n_external; i++) {
        const MrOnnx__Entry *entry = stored->external[i];
        if (is_same(entry->key, "location"))
            name = entry->value;
        if (is_same(entry->key, "offset"))
            offset = parse_count(c, entry);
        if (is_same(entry->key, "length"))
            size = parse_count(c, entry);
    }
    if (!*name)
        mr_onnx_fail(c, "the tensor '%s' does not say which file holds it", stored->name);
    const struct mr_bytes file = side_file(c, name);
    if (offset > file.size || size > file.size - offset)
        mr_onnx_fail(c, "'%s' is cut short, and lacks the tensor '%s'", name, stored->name);
    return (struct mr_bytes){file.data + offset, size};
}

static struct mr_bytes spanned_bytes(struct compiler *c, uint64_t span)
{
    uint64_t offset = span >> 32, size = (uint32_t)span;
    if (offset + size > c->request->file.size)
        fail_to_parse(c);
    return (struct mr_bytes){c->request->file.data + offset, size};
}

/* Those of a type that is narrower than 32 bits are each listed in an int32. */
static struct mr_bytes listed_bytes(struct compiler *c, const MrOnnx__Tensor *stored, size_t each)
{
    if (stored->type == ONNX_FLOAT)
        return (struct mr_bytes){(const uint8_t *)stored->floats, stored->n_floats * each};
    if (stored->type == ONNX_DOUBLE)
        return (struct mr_bytes){(const uint8_t *)stored->doubles, stored->n_doubles * each};
    if (stored->type == ONNX_INT64)
        return (struct mr_bytes){(const uint8_t *)stored->int64s, stored->n_int64s * each};
    uint8_t *narrow = mr_onnx_allocate(c, stored->n_int32s, each);
    for (size_t i = 0; i < stored->n_int32s; i++)
        memcpy(narrow + i * each, &stored->int32s[i], each);
    return (struct mr_bytes){narrow, stored->n_int32s * each};
}

static size_t element_bytes(struct compiler *c, const MrOnnx__Tensor *stored)
{
    switch (stored->type) {
    case ONNX_UINT8:
    case ONNX_INT8:
    case ONNX_BOOL: return 1;
    case ONNX_FLOAT16: return 2;
    case ONNX_FLOAT:
    case ONNX_INT32: return 4;
    case ONNX_DOUBLE:
    case ONNX_INT64: return 8;
    default:
        mr_onnx_refuse(c, "the tensor '%s' is of ONNX's type %d, which is not supported",
                       stored->name, stored->type);
    }
}

const struct tensor *mr_onnx_load(struct compiler *c, const MrOnnx__Tensor *stored)
{
    struct shape shape = {0};
    for (size_t axis = 0; axis < stored->n_dims; axis++)
        mr_onnx_add_axis(c, &shape, stored->dims[axis], 0);
    size_t each = element_bytes(c, stored);
    struct tensor *tensor =
        mr_onnx_wrap(c, shape, (uint32_t)stored->type, (uint32_t)stored->type, NULL);
    uint64_t size = tensor->count * each;
    struct mr_bytes bytes = {stored->raw.data, stored->raw.len};
    if (stored->is_external)
        bytes = external_bytes(c, stored, size);
    else if (stored->has_raw_span)
        bytes = spanned_bytes(c, stored->raw_span);
    else if (!stored->has_raw)
        bytes = listed_bytes(c, stored, each);
    if (bytes.size != size)
        mr_onnx_fail(c, "the tensor '%s' has %llu bytes, and its shape needs %llu", stored->name,
                     (unsigned long long)bytes.size, (unsigned long long)size);
    tensor->data = bytes.data;
    return tensor;
}
