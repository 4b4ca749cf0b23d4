#include "match.h"

#include <kernels/bound.h>

extern const struct mr_stage mr_stage_match;

int mr_match_choose_kernel(const struct mr_spec *spec, const struct mr_stage **stage)
{
    if (*stage != &mr_stage_match)
        return 0;
    bool has_ids = false;
    int rc = mr_spec_flag(spec, "ids", &has_ids);
    if (has_ids)
        *stage = &mr_stage_match_ids;
    return rc;
}

/* Any other stage that writes may move the labels, or drop them. */
int32_t mr_labels_after(const struct mr_stage *stage, const struct mr_bound *bound, int32_t labels)
{
    if (stage == &mr_stage_match_ids && labels != MR_LABELS_VARY)
        return labels + 1;
    return labels && mr_bound_writes(bound) ? MR_LABELS_VARY : labels;
}

static size_t index_of(const struct mr_stage *stage, const char *option)
{
    size_t index = 0;
    while (strcmp(stage->info->options[index].name, option) != 0)
        index++;
    return index;
}

int mr_match_skip_labels(struct mr_parameters *parameters, int32_t labels)
{
    const struct mr_stage *stage = parameters->stage;
    if (stage != &mr_stage_match && stage != &mr_stage_match_ids)
        return 0;
    size_t skip_parts = index_of(stage, "skip_parts"), part = index_of(stage, "part");
    if (parameters->given[skip_parts].integer >= 0 || parameters->given[part].bytes.size)
        return 0;
    if (labels == MR_LABELS_VARY)
        return mr_fail(MR_EINVAL,
                       "it cannot tell the text from the parts that sender or ids adds, since "
                       "only some sources have them or a stage rewrites them; add part=-1 to "
                       "search the last part, or skip_parts=N");
    parameters->values[skip_parts].integer = labels;
    return 0;
}
