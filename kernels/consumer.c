/* The consumer kernel, compiled once for each stage so that the stage is inlined and has its own
 * registers. The build names the stage's file in MR_STAGE_FILE, and the stage in MR_STAGE_NAME. */
#include MR_STAGE_FILE

#ifdef MR_CHECKED
#include "checked.h"
#endif

#define MR_KERNEL_GROUP MR_STAGE_GROUP
#define MR_KERNEL_THREADS MR_STAGE_THREADS
#define MR_KERNEL_METRICS MR_METRIC_COUNT
#define MR_TIME_SLICE_NS 500000U /* after which a long batch lets the others by */

#include "module.h"
#include "resident.h"

#include "consume.h" /* which defines mr_work() */

#define MR_OPTION_INFO(type, name, fallback, help) {#type, #name, fallback, help},
#define MR_METRIC_INFO(kind, name, help) {MR_KIND_OF_##kind, #name, help},
#define MR_KIND_OF_counter MR_COUNTER
#define MR_KIND_OF_gauge MR_GAUGE
#define MR_KIND_OF_loss MR_LOSS

#ifndef __cplusplus /* which refuses a string that is too long by itself */
#define MR_FITS(text, owner, field)                                                                \
    _Static_assert(sizeof(text) <= sizeof((struct owner *)0)->field, "too long: " text);
#define MR_OPTION_FITS(type, word, value, text)                                                    \
    MR_FITS(#word, mr_option_info, name)                                                           \
    MR_FITS(value, mr_option_info, fallback) MR_FITS(text, mr_option_info, help)
#define MR_METRIC_FITS(kind, word, text)                                                           \
    MR_FITS(#word, mr_metric_info, name) MR_FITS(text, mr_metric_info, help)
_Static_assert(MR_METRIC_COUNT <= MR_MAX_METRICS, "MR_STAGE_METRICS has more than the limit of 32");
MR_STAGE_OPTIONS(MR_OPTION_FITS)
MR_STAGE_METRICS(MR_METRIC_FITS)
MR_FITS(MR_STAGE_HELP, mr_stage_info, help)
MR_FITS(MR_STAGE_REASONS, mr_stage_info, reasons)
#endif

#ifdef __CUDACC__
extern "C" __device__
#else
static
#endif
    const struct mr_stage_info mr_stage_info = {
        MR_LAYOUT_VERSION,
        MR_STAGE_GROUP,
        MR_STAGE_THREADS,
        MR_STAGE_WORKSPACE_BYTES,
        MR_DECLARED_BOUND,
        MR_STAGE_SHARED_STATE_BYTES,
        MR_STAGE_SOURCE_STATE_BYTES,
        MR_HAS_KEYS ? (MR_KEY_CELLS + 2) * MR_KEY_CELL_BYTES : 0,
        MR_STAGE_TASK_MEMORY_BYTES,
        MR_HAS_SETUP,
        MR_HAS_FLUSH,
        MR_HAS_TASKS,
        MR_HAS_ABSORB,
        MR_MAY_KEEP_ORDER,
        MR_STAGE_HELP,
        MR_STAGE_REASONS,
        MR_STAGE_ARGUMENT,
        {MR_STAGE_OPTIONS(MR_OPTION_INFO){"", "", "", ""}},
        {MR_STAGE_METRICS(MR_METRIC_INFO){MR_COUNTER, "", ""}},
};

#ifndef __CUDACC__

#ifdef MR_STAGE_SETUP
static int mr_stage_setup_any(struct mr_setup *setup, void *options)
{
    int rc = mr_stage_setup(setup, options);
    return rc != 0 ? rc : MR_CHECK_DECLARED(setup);
}
#else
#define mr_stage_setup_any NULL
#endif

/* Beside a GPU the host runs only the set-up. The compiler then drops the kernel. */
#ifdef MR_SETUP_ONLY
#define MR_HOST_KERNEL (true ? NULL : mr_kernel_main)
#else
#define MR_HOST_KERNEL mr_kernel_main
#endif

const struct mr_stage MR_STAGE_SYMBOL = {
    MR_LAYOUT_VERSION,
    MR_STAGE_NAME,
    &mr_stage_info,
    mr_stage_setup_any,
    {MR_HOST_KERNEL, sizeof(struct mr_block_memory), MR_IMAGE},
};

#endif
