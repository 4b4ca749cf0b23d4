/* Fits a compiled model to the stream, and sizes the stage for it. */
#ifndef MILLRACE_MODEL_SETUP_H
#define MILLRACE_MODEL_SETUP_H

/* Most models get this much whatever they need, so that an update can bring a larger one. */
#define LEAST_TILE_BYTES (1U << 20)
#define MOST_TILE_WORK (1U << 28) /* for all its rows, since nothing interrupts a tile */
#define MOST_GROWTH 65536U

/* Several rows take up whole fours. */
static uint32_t tile_rows_for(const struct model *model, uint64_t tile_bytes)
{
    uint64_t fours = tile_bytes / sizeof(struct four) / model->program.value_count;
    uint64_t rows = mr_min(4 * fours, mr_min(MOST_TILE_WORK / (model->work + 1), MODEL_TILE_ROWS));
    uint64_t whole = rows >= LONG_ROWS ? LONG_ROWS : rows >= SHORT_ROWS ? SHORT_ROWS : 1;
    return (uint32_t)mr_max(rows / whole * whole, 1);
}

/* Lists the tasks of a lone row's first fork, and returns how many phases helpers have a part in.
 * With a block for each of those tasks, all the weights are loaded while the first layer runs. */
static uint32_t list_tasks(struct mr_setup *setup, const struct model *model, struct layout *layout)
{
    const struct model_op *ops = (const struct model_op *)model->ops.data;
    const struct tile_shape one_row = {.rows = 1};
    uint32_t shared = 0, total = 0;
    for (uint32_t i = 0; i < least(model->program.op_count, MR_MAX_PHASES); i++) {
        total += layout->tasks[i] = task_count(one_row, &ops[i]);
        if (layout->tasks[i] > 1) {
            shared = i + 1;
            setup->useful_blocks = total;
        }
    }
    return shared;
}

/* The results of the operations after those stay with the block that forks, if they are adjacent.
 */
static void plan_lone_row(struct mr_setup *setup, const struct model *model, struct layout *layout)
{
    const struct model_op *ops = (const struct model_op *)model->ops.data;
    uint32_t count = model->program.op_count, shared = list_tasks(setup, model, layout);
    layout->fits_on_chip = !model->program.reuses_places && count <= MR_MAX_PHASES;
    if (!shared) {
        layout->private_count = UINT32_MAX;
        return;
    }
    for (uint32_t i = shared; i < count; i++) {
        if (ops[i].out != layout->private_first + layout->private_count) {
            layout->private_first = ops[i].out;
            layout->private_count = 0;
        }
        layout->private_count += ops[i].size;
    }
}

/* Returns the table of its numbers, or an empty one if there is no memory. */
static struct mr_bytes list_state(struct mr_setup *setup, const struct model *model,
                                  struct layout *layout)
{
    const struct model_state *states = (const struct model_state *)model->states.data;
    const struct model_state *end = states + model->program.state_count;
    const float *constants = (const float *)model->constants.data;
    for (const struct model_state *state = states; state < end; state++) {
        layout->carried_count += state->size;
        layout->state_shape = (layout->state_shape * 1000003 + state->size * 2ULL) | 1;
    }
    struct carried *table = setup->allocate(setup, layout->carried_count * sizeof *table);
    if (!table)
        return (struct mr_bytes){0};
    struct carried *next = table;
    for (const struct model_state *state = states; state < end; state++) {
        const struct model_operand first = state->first;
        for (uint32_t i = 0; i < state->size; i++) {
            float number = first.size ? constants[first.at + i / (state->size / first.size)] : 0;
            *next++ = (struct carried){state->in + i, state->out + i, number};
        }
    }
    return (struct mr_bytes){(const uint8_t *)table, layout->carried_count * sizeof *table};
}

static void size_state(struct mr_setup *setup, const struct layout *layout)
{
    setup->source_state_bytes = sizeof(struct source_state) + layout->carried_count * sizeof(float);
    setup->note(setup, "each row is a step, and state is carried for each source; add the option "
                       "stateless if rows are independent");
}

/* `given` is the type that format= names, if any. */
static void choose_element(struct mr_setup *setup, const struct model *model, uint32_t given)
{
    setup->sample_type = given ? given : setup->input(setup).element;
    if (setup->sample_type)
        return;
    setup->sample_type = MR_F32;
    setup->guesses_type = true;
    if (model->input_element != MR_F32)
        setup->note(setup,
                    "nothing says what the rows hold, so they are read as f32; add format=%s if "
                    "they are of the model's own type",
                    mr_element_name(model->input_element));
}

/* An array of three dimensions says how each message's numbers are laid out. */
static int check_axes(struct mr_setup *setup, const struct model *model)
{
    struct mr_format input = setup->input(setup);
    uint32_t width = input.image_width, steps = input.row_elements / model->program.input_size;
    if (!width || input.element & MR_COMPLEX)
        return 0;
    if (model->last_axis > 1 && model->last_axis != width)
        return setup->fail(setup, "the array's last axis has %u numbers, and the model's has %u",
                           width, model->last_axis);
    if (steps > 1 && model->program.input_size % width)
        return setup->fail(setup,
                           "the array's last axis has %u numbers, and the model's rows have %u",
                           width, model->program.input_size);
    if (model->takes_steps && steps > 1)
        return setup->fail(setup,
                           "the array holds sequences of %u steps, and the model takes a step at a "
                           "time; export it with that many fixed, or give an array of two "
                           "dimensions if each sequence goes on from the last",
                           steps);
    return 0;
}

static int fit_to_stream(struct mr_setup *setup, struct layout *layout)
{
    const struct model_program *program = &layout->program;
    layout->element = setup->sample_type & ~MR_COMPLEX;
    layout->row_bytes = program->input_size * MR_NUMBER_BYTES(layout->element);
    layout->output_bytes = program->output_size * MR_NUMBER_BYTES(program->output_element);
    setup->row_bytes = layout->row_bytes;

    uint64_t numbers = setup->input(setup).row_elements;
    if (setup->sample_type & MR_COMPLEX) {
        numbers *= 2;
        if (program->input_size % 2)
            return setup->fail(
                setup,
                "the stream's numbers are complex, and the model takes rows of %u, which is odd",
                program->input_size);
    }
    uint64_t rows = numbers / program->input_size;
    if (numbers % program->input_size)
        return setup->fail(setup,
                           "the stream has rows of %llu numbers, and the model takes rows of %u",
                           (unsigned long long)numbers, program->input_size);
    if (layout->output_bytes > (uint64_t)MOST_GROWTH * layout->row_bytes)
        return setup->fail(setup,
                           "a row of %u bytes would give %u, and the limit is %u times as many",
                           layout->row_bytes, layout->output_bytes, MOST_GROWTH);
    if (rows * layout->output_bytes > INT32_MAX)
        return setup->fail(setup, "a message's output would be over the limit of 2 GiB");
    if (rows > 1)
        setup->note(setup,
                    "the model takes rows of %u numbers, so each message of %llu is %llu rows",
                    program->input_size, (unsigned long long)numbers, (unsigned long long)rows);
    setup->output = (struct mr_format){.element = program->output_element,
                                       .row_elements = (uint32_t)(rows * program->output_size)};
    setup->bound.growth_256 =
        (uint32_t)((256ULL * layout->output_bytes + layout->row_bytes - 1) / layout->row_bytes);
    return 0;
}

/* The runtime ends each text with a zero. */
static const char *text_of(struct mr_bytes option)
{
    return option.size ? (const char *)option.data : "";
}

static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    uint32_t element = mr_element_parse(text_of(options->format));
    if (options->format.size && !element)
        return setup->fail(setup, "format: '%s' is none of " MR_ELEMENT_NAMES,
                           text_of(options->format));
    const struct model_request request = {options->file, text_of(options->output),
                                          options->stateless, options->precision == PRECISION_BF16};
    struct model model;
    int rc = mr_model_compile(setup, &request, &model);
    if (rc != 0)
        return rc;
    struct layout *layout = setup->allocate(setup, sizeof *layout);
    if (!layout)
        return setup->fail(setup, "no memory for the model");
    options->file = options->output = options->format = (struct mr_bytes){0};
    options->layout = (struct mr_bytes){(const uint8_t *)layout, sizeof *layout};
    options->ops = model.ops;
    options->constants = model.constants;

    if (model.program.state_count && !(options->carried = list_state(setup, &model, layout)).size)
        return setup->fail(setup, "no memory for the model");

    layout->program = model.program;
    plan_lone_row(setup, &model, layout);
    setup->task_memory_bytes = mr_max(LEAST_TILE_BYTES, model.program.value_count * sizeof(float));
    layout->tile_rows = tile_rows_for(&model, setup->task_memory_bytes);
    choose_element(setup, &model, element);
    memcpy(setup->row_shape, model.row_shape, sizeof setup->row_shape);
    rc = check_axes(setup, &model);
    if (rc != 0)
        return rc;
    rc = fit_to_stream(setup, layout);
    if (model.program.state_count)
        size_state(setup, layout);
    else
        setup->step_above_bytes = (uint64_t)layout->tile_rows * layout->row_bytes;
    return rc;
}

#endif
