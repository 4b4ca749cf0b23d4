/* An ensemble of trees, between the operators that describe one and the program. */
#ifndef MILLRACE_MODEL_FOREST_H
#define MILLRACE_MODEL_FOREST_H

#include "compiler.h"

/* A leaf adds `weight` to the score of one target. */
struct vote {
    uint32_t leaf, target;
    float weight;
};

/* A root or a model_node.next is the index of a branch; or of a leaf, with MODEL_LEAF added. Every
 * index is in range, but there may be cycles. */
struct forest {
    struct model_node *branches;
    uint32_t *roots;
    struct vote *votes;
    uint32_t branch_count, leaf_count, tree_count, vote_count, target_count;
};

/* The sum of the votes for each target, for each row of a matrix of features. */
const struct tensor *mr_onnx_sum_votes(struct compiler *c, const struct forest *forest,
                                       const struct tensor *features);

#endif
