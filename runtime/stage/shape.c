/* Compares the axes of an array with those of the rows that a stage reads. Axes that are joined or
 * split keep the numbers in their order, and axes that are swapped do not. */
#include "stages.h"

#include <inttypes.h>
#include <stdio.h>

struct shape {
    const uint64_t *sizes;
    size_t count;
};

static uint64_t count_numbers(struct shape shape)
{
    uint64_t numbers = 1;
    for (size_t i = 0; i < shape.count; i++)
        numbers *= shape.sizes[i];
    return numbers;
}

/* Whether its last few axes hold exactly that many numbers. */
static bool has_stride(struct shape shape, uint64_t stride)
{
    uint64_t numbers = 1;
    while (shape.count && numbers < stride)
        numbers *= shape.sizes[--shape.count];
    return numbers == stride;
}

/* Whether `fine` has every stride of `coarse`, other than those of several whole rows. */
static bool has_strides_of(struct shape fine, struct shape coarse, uint64_t row_numbers)
{
    for (uint64_t stride = 1; coarse.count;) {
        stride *= coarse.sizes[--coarse.count];
        if (!has_stride(fine, stride % row_numbers ? stride : row_numbers))
            return false;
    }
    return true;
}

static struct mr_word_list describe(struct shape shape)
{
    struct mr_word_list list = {0};
    for (size_t i = 0; i < shape.count; i++) {
        char word[24];
        snprintf(word, sizeof word, "%" PRIu64, shape.sizes[i]);
        mr_word_list_add(&list, word);
    }
    return list;
}

/* A message that is no whole number of rows is left for the stage to fail. */
static int check_stage(const struct mr_setup *setup, struct shape array)
{
    uint64_t sizes[MR_MAX_ROW_AXES];
    struct shape row = {sizes, 0};
    for (; row.count < MR_MAX_ROW_AXES && setup->row_shape[row.count]; row.count++)
        sizes[row.count] = setup->row_shape[row.count];
    uint64_t numbers = count_numbers(array), row_numbers = count_numbers(row);
    if (setup->sample_type & MR_COMPLEX || !numbers || numbers % row_numbers ||
        has_strides_of(row, array, row_numbers) || has_strides_of(array, row, row_numbers))
        return 0;
    return mr_fail(MR_EINVAL,
                   "a message has the shape (%s), and the stage takes rows of (%s); transpose the "
                   "array, or reshape it if its numbers are in the right order",
                   describe(array).text, describe(row).text);
}

int mr_stages_check_shape(const struct mr_stages *stages, const uint64_t *shape, size_t axis_count)
{
    for (uint32_t i = 0; i < stages->chain.count; i++) {
        const struct mr_instance *instance = stages->instances[i];
        if (!instance->parameters || instance->input.is_rewritten)
            continue;
        int rc = check_stage(&instance->parameters->setup, (struct shape){shape, axis_count});
        if (rc < 0)
            return mr_fail_in(rc, instance->name);
    }
    return 0;
}
