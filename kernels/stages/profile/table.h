/* Reads the table of bins from a NumPy file. Host code, and part of profile.c. */
#ifndef MILLRACE_STAGES_PROFILE_TABLE_H
#define MILLRACE_STAGES_PROFILE_TABLE_H

#include <millrace/detail/npy.h>

#define MOST_BINS (1 << 20)
#define MOST_PIXELS (1U << 28)

/* Every bin is exact as a double. */
static double table_number(const struct mr_npy *array, const uint8_t *data, uint64_t index)
{
    uint32_t bytes = MR_NUMBER_BYTES(array->element);
    const uint8_t *number = data + index * bytes;
    uint64_t bits = 0;
    for (uint32_t i = 0; i < bytes; i++)
        bits = bits << 8 | number[array->is_swapped ? i : bytes - 1 - i];
    if (array->element == MR_F64)
        return mr_bits_double(bits);
    if (array->element == MR_F32) {
        float single;
        memcpy(&single, &(uint32_t){(uint32_t)bits}, sizeof single);
        return single;
    }
    bool is_negative = array->element & MR_SIGNED && bytes && bits >> (8 * bytes - 1);
    return is_negative ? -1 : (double)bits;
}

/* Returns the size of the header. */
static int table_check(struct mr_setup *setup, struct mr_bytes file, struct mr_npy *array)
{
    int header_size = mr_npy_read(file.data, file.size, array);
    if (header_size < 0)
        return setup->fail(setup, "%s", array->problem);
    if (array->element & MR_COMPLEX || array->element == MR_F16)
        return setup->fail(setup, "the table holds %s; convert it with astype('int32')",
                           mr_element_name(array->element));
    if (array->dimensions < 1 || array->dimensions > 2 || !array->data_bytes)
        return setup->fail(setup, "the table must have the shape of one frame, (height, width)");
    if (array->data_bytes / MR_NUMBER_BYTES(array->element) > MOST_PIXELS)
        return setup->fail(setup, "the table is over the limit of %u pixels", MOST_PIXELS);
    if (file.size - (uint64_t)header_size != array->data_bytes)
        return setup->fail(setup, "the file is cut short, or has more behind its array");
    return header_size;
}

/* Fills bin_of, and sets the count of bins that it uses. */
static int table_convert(struct mr_setup *setup, const struct mr_npy *array, const uint8_t *data,
                         struct layout *layout, uint32_t *bin_of)
{
    uint32_t width = layout->width ? layout->width : layout->pixel_count;
    uint32_t height = layout->width ? (uint32_t)array->shape[0] : 1;
    for (uint32_t row = 0, i = 0; row < height; row++) {
        for (uint32_t column = 0; column < width; column++, i++) {
            double bin =
                table_number(array, data, array->is_column_major ? column * height + row : i);
            bin_of[i] = MASKED;
            if (bin < 0)
                continue;
            if (!(bin < MOST_BINS) || bin != (uint32_t)bin)
                return setup->fail(setup,
                                   "row %u, column %u: %.10g is not a bin, which is a whole number "
                                   "under %d, or a negative one to mask the pixel",
                                   row, column, bin, MOST_BINS);
            bin_of[i] = (uint32_t)bin;
            layout->bin_count = (uint32_t)mr_max(layout->bin_count, bin_of[i] + 1);
        }
    }
    return layout->bin_count ? 0 : setup->fail(setup, "the table masks every pixel");
}

static int table_read(struct mr_setup *setup, struct mr_stage_options *options,
                      struct layout *layout)
{
    struct mr_npy array;
    int header_size = table_check(setup, options->bins, &array);
    if (header_size < 0)
        return header_size;
    layout->pixel_count = (uint32_t)(array.data_bytes / MR_NUMBER_BYTES(array.element));
    layout->width = array.dimensions == 2 ? (uint32_t)array.shape[1] : 0;
    uint32_t *bin_of = setup->allocate(setup, layout->pixel_count * sizeof *bin_of);
    if (!bin_of)
        return setup->fail(setup, "no memory for the table");
    int rc = table_convert(setup, &array, options->bins.data + header_size, layout, bin_of);
    if (rc < 0)
        return rc;
    if (options->length && options->length < layout->bin_count)
        return setup->fail(setup, "length=%u leaves out bin %u of the table",
                           (uint32_t)options->length, layout->bin_count - 1);
    layout->bin_count = (uint32_t)mr_max(layout->bin_count, (uint64_t)options->length);
    uint32_t *sizes = setup->allocate(setup, layout->bin_count * sizeof *sizes);
    if (!sizes)
        return setup->fail(setup, "no memory for the table");
    for (uint32_t i = 0; i < layout->pixel_count; i++)
        if (bin_of[i] != MASKED)
            sizes[bin_of[i]]++;
    options->bin_of =
        (struct mr_bytes){(const uint8_t *)bin_of, layout->pixel_count * sizeof *bin_of};
    options->bin_sizes =
        (struct mr_bytes){(const uint8_t *)sizes, layout->bin_count * sizeof *sizes};
    return 0;
}

#endif
