/* The C stage around a Python one. It calls the function that Numba has compiled, and makes all of
 * the calls that lanes must make together, so a lane that raises cannot leave the others waiting.
 *
 * _stage_placement.py defines these:
 *
 *   INPUT, OUTPUT            the element types; OUTPUT is 0 for a stage that only filters
 *   TIMES, OVER, PLUS        the output has input * TIMES / OVER + PLUS elements
 *   SAVED_WORDS              for the variables of a loop that has paused
 *   MR_STAGE_GROUP           MR_WARP if the function has a prange loop */
#define MR_STAGE_OUTPUTS (OUTPUT != 0)
#define MR_STAGE_GROWTH (DIVIDE_UP(256ULL * TIMES * OUTPUT_BYTES, OVER * INPUT_BYTES) / 256.0)
#define MR_STAGE_EXTRA_BYTES (PLUS * OUTPUT_BYTES)
#define MR_STAGE_SCRATCH_BYTES (8 * SAVED_WORDS)
#define MR_STAGE_SETUP
#define MR_STAGE_OPTIONS(X)                                                                        \
    X(file, constants, "", "the function's constants, packed")                                     \
    X(int, entry, "0", "the function's address on the cpu")
#define MR_STAGE_REASONS                                                                           \
    "an exception at line %1 of Python function %2|"                                               \
    "IndexError at line %1 of Python function %2|"                                                 \
    "ZeroDivisionError at line %1 of Python function %2|"                                          \
    "its %1 bytes are no whole number of elements of %2 bytes|"                                    \
    "an earlier stage forwarded it from an offset that is no multiple of %1"

#define INPUT_BYTES MR_ELEMENT_BYTES(INPUT)
#define OUTPUT_BYTES MR_ELEMENT_BYTES(OUTPUT)
#define DIVIDE_UP(a, b) (((a) + (b)-1) / (b))
#define LOOK_NS 20000 /* between asking whether to yield */

#include <millrace/stage.h>

/* These three are as in _stage_frame.py. A function that raises leaves the outcome as it was. */
enum outcome { RAISED, PASSED, FILTERED, PAUSED };
enum reason { EXCEPTION, BAD_INDEX, ZERO_DIVISOR, CUT_SHORT, NOT_ALIGNED };

struct frame {
    uint64_t input, input_bytes, output, output_bytes, constants;
    uint64_t lane, width;
    uint64_t outcome, reason;
    uint64_t site;   /* the function's number << 32 | the line */
    uint64_t resume; /* the number of the loop that has paused, or 0 */
    uint64_t saved[SAVED_WORDS + 1];
};

#ifdef __CUDACC__
extern "C" __device__ int64_t millrace_python_stage(uint64_t *frame);
#endif

MR_FN void enter(const struct mr_call *call, struct frame *frame)
{
    frame->outcome = RAISED;
#ifdef __CUDACC__
    millrace_python_stage(&frame->input);
#else
    ((int64_t(*)(struct frame *))(intptr_t)mr_option(call, entry))(frame);
#endif
}

/* What the function leaves unwritten would otherwise be the bytes of an earlier message. */
MR_FN void clear(const struct mr_call *call, struct mr_buffer buffer)
{
    const struct mr_vector zeros = {0, 0};
    for (uint32_t i = mr_lane(call); 16 * i < buffer.size; i += mr_width(call))
        ((struct mr_vector *)buffer.data)[i] = zeros;
    mr_sync(call);
}

/* Every lane has the same values in the variables that are saved. */
MR_FN int pause_message(struct mr_call *call, const struct frame *frame)
{
#if SAVED_WORDS
    for (int i = 0; i < SAVED_WORDS && mr_lane(call) == 0; i++)
        ((uint64_t *)mr_scratch(call))[i] = frame->saved[i];
#endif
    return mr_yield(call, frame->resume);
}

MR_FN void resume_message(const struct mr_call *call, struct frame *frame)
{
    frame->resume = mr_progress(call);
#if SAVED_WORDS
    for (int i = 0; i < SAVED_WORDS; i++)
        frame->saved[i] = frame->resume ? ((const uint64_t *)mr_scratch(call))[i] : 0;
#endif
}

MR_FN int fail_at_first_site(struct mr_call *call, const struct frame *frame)
{
    uint64_t own = frame->outcome == RAISED ? frame->site << 2 | frame->reason : UINT64_MAX;
    uint64_t first = mr_reduce(call, MR_MIN, own);
    return mr_fail_with(call, first & 3, (uint32_t)(first >> 2), first >> 34);
}

MR_FN int run_function(struct mr_call *call, struct mr_bytes in, struct mr_buffer out)
{
    struct frame frame = {
        (uintptr_t)in.data,
        in.size,
        (uintptr_t)out.data,
        out.size,
        (uintptr_t)mr_option(call, constants).data,
        mr_lane(call),
        mr_width(call),
    };
    resume_message(call, &frame);
    for (uint32_t looked = mr_ticks();;) {
        enter(call, &frame);
        if (mr_any(call, frame.outcome == RAISED))
            return fail_at_first_site(call, &frame);
        if (frame.outcome != PAUSED)
            return frame.outcome == PASSED ? MR_PASS : MR_FILTER;
        if (!mr_any(call, mr_ticks() - looked > LOOK_NS))
            continue;
        if (mr_should_yield(call))
            return pause_message(call, &frame);
        looked = mr_ticks();
    }
}

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    if (in.size % INPUT_BYTES)
        return mr_fail_with(call, CUT_SHORT, in.size, INPUT_BYTES);
    if ((uintptr_t)in.data % MR_NUMBER_BYTES(INPUT))
        return mr_fail_with(call, NOT_ALIGNED, MR_NUMBER_BYTES(INPUT), 0);
    struct mr_buffer out = {NULL, 0};
    if (OUTPUT != 0 && mr_progress(call)) {
        out = mr_rewritten(call, 0);
    } else if (OUTPUT != 0) {
        uint64_t bytes = (in.size / INPUT_BYTES * TIMES / OVER + PLUS) * OUTPUT_BYTES;
        out = mr_rewrite(call, bytes);
        if (out.size != bytes)
            return MR_FAIL;
        clear(call, out);
    }
    return run_function(call, in, out);
}

#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    (void)options;
    setup->sample_type = INPUT;
    if (OUTPUT == 0)
        return 0;
    struct mr_format input = setup->input(setup);
    uint64_t row = (uint64_t)input.row_elements * TIMES / OVER + PLUS;
    setup->output.element = OUTPUT;
    setup->output.row_elements = row <= UINT32_MAX ? (uint32_t)row : 0;
    setup->output.sample_rate = input.sample_rate * TIMES / OVER;
    return 0;
}
#endif
