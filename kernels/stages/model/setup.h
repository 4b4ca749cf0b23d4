/* Fits a compiled model to the stream, and sizes the stage for it. */
#ifndef MILLRACE_MODEL_SETUP_H
#define MILLRACE_MODEL_SETUP_H

/* Most models get this much whatever they need, so that an update can bring a larger one. */
#define LEAST_TILE_BYTES (1U << 20)
#define MOST_TILE_WORK (1U << 28) /* for all its rows, since nothing interrupts a tile */
#define MOST_GROWTH 65536U

static uint32_t tile_rows_for(const struct model *model, uint64_t tile_bytes)
{
    uint64_t rows = mr_min(tile_bytes / sizeof(float) / model->program.value_count,
                           mr_min(MOST_TILE_WORK / (model->work + 1), MODEL_TILE_ROWS));
    return (uint32_t)(rows > THREAD_ROWS ? rows / THREAD_ROWS * THREAD_ROWS : mr_max(rows, 1));
}

static void size_state(struct mr_setup *setup, const struct model *model, struct layout *layout)
{
    const struct model_state *states = (const struct model_state *)model->states.data;
    for (uint32_t i = 0; i < model->program.state_count; i++) {
        setup->source_state_bytes += states[i].size * sizeof(float);
        layout->state_shape = (layout->state_shape * 1000003 + states[i].size * 2ULL) | 1;
    }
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
    options->states = model.states;
    options->constants = model.constants;

    layout->program = model.program;
    setup->task_memory_bytes = mr_max(LEAST_TILE_BYTES, model.program.value_count * sizeof(float));
    layout->tile_rows = tile_rows_for(&model, setup->task_memory_bytes);
    choose_element(setup, &model, element);
    rc = fit_to_stream(setup, layout);
    if (model.program.state_count)
        size_state(setup, &model, layout);
    else
        setup->step_above_bytes = (uint64_t)layout->tile_rows * layout->row_bytes;
    return rc;
}

#endif
