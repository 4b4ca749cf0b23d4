/* What the linear models and the trees of ai.onnx.ml share: their features, and the way from their
 * scores to probabilities and labels. Where ONNX leaves that open, it is ONNX Runtime's way. */
#include "compiler.h"

const struct tensor *mr_onnx_features(struct compiler *c)
{
    const struct tensor *x = mr_onnx_retype(c, mr_onnx_input(c, 0), ONNX_FLOAT);
    if (x->shape.rank != 1 && x->shape.rank != 2)
        mr_onnx_fail(c, "its input has %u axes", x->shape.rank);
    if (!x->count)
        mr_onnx_fail(c, "its input is empty");
    mr_onnx_require_closed(c, x, x->shape.rank - 1);
    return x->shape.rank == 2 ? x : mr_onnx_reshape(c, x, (struct shape){2, {1, x->count}, {0}});
}

enum transform mr_onnx_post_transform(struct compiler *c)
{
    const char *name = mr_onnx_text(c, "post_transform", "NONE");
    if (is_same(name, "SOFTMAX"))
        return TRANSFORM_SOFTMAX;
    if (is_same(name, "LOGISTIC"))
        return TRANSFORM_LOGISTIC;
    if (!is_same(name, "NONE"))
        mr_onnx_refuse(c, "the post_transform %s is not supported", name);
    return TRANSFORM_NONE;
}

/* A lone score is left as it is. */
const struct tensor *mr_onnx_transform(struct compiler *c, const struct tensor *scores,
                                       enum transform transform)
{
    if (transform == TRANSFORM_NONE || scores->shape.dims[1] == 1)
        return scores;
    if (transform == TRANSFORM_LOGISTIC)
        return mr_onnx_apply(c, MODEL_SIGMOID, scores);
    return mr_onnx_reduce(c, MODEL_SOFTMAX, scores, 1 << 1);
}

/* ---- Classes ---- */

static const struct tensor *numbered_labels(struct compiler *c)
{
    const struct tensor *labels = mr_onnx_list(c, "classlabels_ints");
    if (!labels)
        labels = mr_onnx_list(c, "classlabels_int64s");
    return labels && labels->count ? labels : NULL;
}

uint32_t mr_onnx_class_count(struct compiler *c)
{
    const struct tensor *labels = numbered_labels(c);
    const MrOnnx__Attribute *names = mr_onnx_attribute(c, "classlabels_strings", ATTRIBUTE_TEXTS);
    size_t count = labels ? labels->count : 0;
    if (!labels && names)
        count = names->n_texts;
    if (count < 2)
        mr_onnx_refuse(c, "it has fewer than two classes");
    return (uint32_t)count;
}

static void give_labels(struct compiler *c, const struct tensor *classes)
{
    const struct tensor *labels = numbered_labels(c);
    if (!labels)
        mr_onnx_refuse(c, "its labels are text, which is not supported; take its probabilities");
    const struct shape list = {1, {classes->count}, {classes->shape.open[0]}};
    classes = mr_onnx_retype(c, mr_onnx_reshape(c, classes, list), ONNX_INT64);
    uint32_t own = 0;
    while (own < labels->count && mr_onnx_number_at(c, labels, own) == own)
        own++;
    mr_onnx_give(c, 0, own == labels->count ? classes : mr_onnx_look_up(c, labels, classes));
}

void mr_onnx_give_classes(struct compiler *c, const struct tensor *scores)
{
    if (mr_onnx_is_wanted(c, 0))
        give_labels(c, mr_onnx_reduce(c, MODEL_ARGMAX, scores, 1 << 1));
    mr_onnx_give(c, 1, mr_onnx_transform(c, scores, mr_onnx_post_transform(c)));
}

static const struct tensor *pair(struct compiler *c, float first, float second)
{
    struct tensor *both = mr_onnx_make(c, (struct shape){1, {2}, {0}}, ONNX_FLOAT, false);
    mr_onnx_put(c, both, 0, (struct element){.number = first});
    mr_onnx_put(c, both, 1, (struct element){.number = second});
    return both;
}

/* A softmax is not applied to these. */
void mr_onnx_give_two_classes(struct compiler *c, const struct tensor *score, float total,
                              float threshold)
{
    if (mr_onnx_is_wanted(c, 0))
        give_labels(c, mr_onnx_calculate(c, MODEL_BELOW, mr_onnx_scalar(c, threshold), score));
    const struct tensor *both = mr_onnx_calculate(c, MODEL_MULTIPLY, score, pair(c, -1, 1));
    if (mr_onnx_post_transform(c) == TRANSFORM_LOGISTIC)
        mr_onnx_give(c, 1, mr_onnx_apply(c, MODEL_SIGMOID, both));
    else
        mr_onnx_give(c, 1, mr_onnx_calculate(c, MODEL_ADD, both, pair(c, total, 0)));
}
