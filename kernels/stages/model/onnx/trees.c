/* The operators that hold ensembles of trees. Each is read into a struct forest. */
#include "forest.h"

#include <stdio.h>
#include <stdlib.h>

/* In the order of TreeEnsemble's numbers. */
enum mode { LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF };

/* ---- Attributes ---- */

/* A list of doubles has a name of its own. */
static const struct tensor *optional_list(struct compiler *c, const char *prefix, const char *name)
{
    char whole[64];
    snprintf(whole, sizeof whole, "%s_%s_as_tensor", prefix, name);
    const struct tensor *list = mr_onnx_list(c, whole);
    snprintf(whole, sizeof whole, "%s_%s", prefix, name);
    if (!list)
        list = mr_onnx_list(c, whole);
    return list && list->count ? list : NULL;
}

/* `like`, unless it is NULL, is a list that must be as long. */
static const struct tensor *list_of(struct compiler *c, const char *prefix, const char *name,
                                    const struct tensor *like)
{
    const struct tensor *list = optional_list(c, prefix, name);
    if (!list || (like && list->count != like->count))
        mr_onnx_fail(c, "its list %s_%s is missing, or of the wrong length", prefix, name);
    return list;
}

static uint32_t index_at(struct compiler *c, const struct tensor *list, uint32_t at, uint32_t limit,
                         const char *what)
{
    int64_t index = mr_onnx_integer_at(c, list, at);
    if (index < 0 || index >= limit)
        mr_onnx_fail(c, "it names %s %lld, and has %u", what, (long long)index, limit);
    return (uint32_t)index;
}

static uint32_t target_count(struct compiler *c)
{
    int64_t count = mr_onnx_integer(c, "n_targets", 1);
    if (count < 1 || count > MODEL_MAX_VALUES)
        mr_onnx_fail(c, "its %lld targets are not from 1 to the limit of %u", (long long)count,
                     MODEL_MAX_VALUES);
    return (uint32_t)count;
}

/* ---- Branches ---- */

struct splits {
    const struct tensor *features, *thresholds, *takes_missing;
    uint32_t feature_count;
};

static struct splits read_splits(struct compiler *c, const char *thresholds, const struct tensor *x)
{
    struct splits splits = {.features = list_of(c, "nodes", "featureids", NULL),
                            .feature_count = x->shape.dims[1]};
    splits.thresholds = list_of(c, "nodes", thresholds, splits.features);
    splits.takes_missing = optional_list(c, "nodes", "missing_value_tracks_true");
    return splits;
}

/* A double is rounded, as the feature that equals it will be. */
static struct model_node branch_at(struct compiler *c, const struct splits *splits, uint32_t index,
                                   enum mode mode, double threshold)
{
    static const uint32_t tests[] = {
        [LEQ] = MODEL_IS_LESS | MODEL_IS_EQUAL,
        [LT] = MODEL_IS_LESS,
        [GTE] = MODEL_IS_GREATER | MODEL_IS_EQUAL,
        [GT] = MODEL_IS_GREATER,
        [EQ] = MODEL_IS_EQUAL,
        [NEQ] = MODEL_IS_LESS | MODEL_IS_GREATER | MODEL_IS_MISSING,
    };
    struct model_node node = {.threshold = (float)threshold, .test = tests[mode]};
    if (isnan(threshold) && mode != NEQ)
        node.test = 0;
    if (splits->takes_missing && mr_onnx_integer_at(c, splits->takes_missing, index))
        node.test |= MODEL_IS_MISSING;
    node.test += 16 * index_at(c, splits->features, index, splits->feature_count, "feature");
    return node;
}

/* ---- TreeEnsembleRegressor and TreeEnsembleClassifier ----
 *
 * A node is known by the numbers of its tree and of itself. A tree's first node is its root. */

struct numbered {
    int64_t tree, node;
    uint32_t link;
};

struct directory {
    struct numbered *nodes; /* in order */
    uint32_t count;
};

static int compare_numbered(const void *first, const void *second)
{
    const struct numbered *a = first, *b = second;
    if (a->tree != b->tree)
        return a->tree < b->tree ? -1 : 1;
    return (a->node > b->node) - (a->node < b->node);
}

static uint32_t link_to(struct compiler *c, struct directory directory, const struct tensor *trees,
                        const struct tensor *nodes, uint32_t index)
{
    const struct numbered key = {mr_onnx_integer_at(c, trees, index),
                                 mr_onnx_integer_at(c, nodes, index), 0};
    const struct numbered *found =
        bsearch(&key, directory.nodes, directory.count, sizeof key, compare_numbered);
    if (!found)
        mr_onnx_fail(c, "its tree %lld has no node %lld", (long long)key.tree, (long long)key.node);
    return found->link;
}

static enum mode mode_named(struct compiler *c, const char *name)
{
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                        "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
    if (is_same(name, "LEAF"))
        return LEAF;
    for (enum mode mode = LEQ; mode <= NEQ; mode++)
        if (is_same(name, names[mode]))
            return mode;
    mr_onnx_refuse(c, "the mode %s is not supported", name);
}

/* Counts the branches and the leaves, and finds the roots. */
static struct directory number_nodes(struct compiler *c, struct forest *forest,
                                     const struct tensor *trees, char *const *modes)
{
    const struct tensor *numbers = list_of(c, "nodes", "nodeids", trees);
    struct numbered *nodes = mr_onnx_allocate(c, trees->count, sizeof *nodes);
    forest->roots = mr_onnx_allocate(c, trees->count, sizeof *forest->roots);
    for (uint32_t i = 0; i < trees->count; i++) {
        bool is_leaf = mode_named(c, modes[i]) == LEAF;
        nodes[i] =
            (struct numbered){mr_onnx_integer_at(c, trees, i), mr_onnx_integer_at(c, numbers, i),
                              is_leaf ? MODEL_LEAF + forest->leaf_count++ : forest->branch_count++};
        if (i == 0 || nodes[i].tree != nodes[i - 1].tree)
            forest->roots[forest->tree_count++] = nodes[i].link;
    }
    qsort(nodes, trees->count, sizeof *nodes, compare_numbered);
    uint32_t distinct = 1;
    for (uint32_t i = 1; i < trees->count; i++) {
        distinct += nodes[i].tree != nodes[i - 1].tree;
        if (compare_numbered(&nodes[i - 1], &nodes[i]) == 0)
            mr_onnx_fail(c, "its tree %lld has node %lld twice", (long long)nodes[i].tree,
                         (long long)nodes[i].node);
    }
    if (distinct != forest->tree_count)
        mr_onnx_refuse(c, "the nodes of each tree are not listed together");
    return (struct directory){nodes, trees->count};
}

/* A vote of a branch counts for nothing. */
static void read_votes(struct compiler *c, struct forest *forest, struct directory directory,
                       const char *prefix)
{
    const struct tensor *trees = list_of(c, prefix, "treeids", NULL);
    const struct tensor *nodes = list_of(c, prefix, "nodeids", trees);
    const struct tensor *targets = list_of(c, prefix, "ids", trees);
    const struct tensor *weights = list_of(c, prefix, "weights", trees);
    forest->votes = mr_onnx_allocate(c, trees->count, sizeof *forest->votes);
    for (uint32_t i = 0; i < trees->count; i++) {
        uint32_t link = link_to(c, directory, trees, nodes, i);
        if (link & MODEL_LEAF)
            forest->votes[forest->vote_count++] = (struct vote){
                link - MODEL_LEAF, index_at(c, targets, i, forest->target_count, prefix),
                (float)mr_onnx_number_at(c, weights, i)};
    }
}

static struct forest read_numbered(struct compiler *c, const struct tensor *x, const char *prefix,
                                   uint32_t targets)
{
    struct forest forest = {.target_count = targets};
    const struct splits splits = read_splits(c, "values", x);
    const struct tensor *trees = list_of(c, "nodes", "treeids", splits.features);
    const struct tensor *next[] = {list_of(c, "nodes", "falsenodeids", trees),
                                   list_of(c, "nodes", "truenodeids", trees)};
    const MrOnnx__Attribute *modes = mr_onnx_attribute(c, "nodes_modes", ATTRIBUTE_TEXTS);
    if (!modes || modes->n_texts != trees->count)
        mr_onnx_fail(c, "its list nodes_modes is missing, or of the wrong length");
    const struct directory directory = number_nodes(c, &forest, trees, modes->texts);
    struct model_node *branch = forest.branches =
        mr_onnx_allocate(c, forest.branch_count, sizeof *branch);
    for (uint32_t i = 0; i < trees->count; i++) {
        enum mode mode = mode_named(c, modes->texts[i]);
        if (mode == LEAF)
            continue;
        *branch = branch_at(c, &splits, i, mode, mr_onnx_number_at(c, splits.thresholds, i));
        for (uint32_t side = 0; side < 2; side++)
            branch->next[side] = link_to(c, directory, trees, next[side], i);
        branch++;
    }
    read_votes(c, &forest, directory, prefix);
    return forest;
}

static const struct tensor *scores_of(struct compiler *c, const struct forest *forest,
                                      const struct tensor *x, bool is_average)
{
    const struct tensor *scores = mr_onnx_sum_votes(c, forest, x);
    const struct tensor *base = optional_list(c, "base", "values");
    if (is_average)
        scores = mr_onnx_calculate(c, MODEL_MULTIPLY, scores,
                                   mr_onnx_scalar(c, 1.0 / forest->tree_count));
    if (base && base->count != forest->target_count)
        mr_onnx_refuse(c, "it has %u base_values for %u scores", base->count, forest->target_count);
    return base ? mr_onnx_calculate(c, MODEL_ADD, scores, base) : scores;
}

static void regressor(struct compiler *c)
{
    const char *function = mr_onnx_text(c, "aggregate_function", "SUM");
    if (!is_same(function, "SUM") && !is_same(function, "AVERAGE"))
        mr_onnx_refuse(c, "the aggregate_function %s is not supported", function);
    const struct tensor *x = mr_onnx_features(c);
    const struct forest forest = read_numbered(c, x, "target", target_count(c));
    const struct tensor *scores = scores_of(c, &forest, x, is_same(function, "AVERAGE"));
    mr_onnx_give(c, 0, mr_onnx_transform(c, scores, mr_onnx_post_transform(c)));
}

/* With two classes, exporters put every vote under the first, and mean the score of the second.
 * ONNX Runtime takes that for a probability if no vote is negative. It has no sound rule for labels
 * or base values when both classes have votes. */
static void classifier(struct compiler *c)
{
    const struct tensor *x = mr_onnx_features(c);
    struct forest forest = read_numbered(c, x, "class", mr_onnx_class_count(c));
    bool has_one_score = forest.target_count == 2, is_probability = true;
    for (uint32_t i = 0; i < forest.vote_count; i++) {
        has_one_score &= forest.votes[i].target == 0;
        is_probability &= forest.votes[i].weight >= 0;
    }
    if (has_one_score) {
        forest.target_count = 1;
        float total = is_probability ? 1 : 0;
        mr_onnx_give_two_classes(c, scores_of(c, &forest, x, false), total, total / 2);
        return;
    }
    if (forest.target_count == 2 && (mr_onnx_is_wanted(c, 0) || optional_list(c, "base", "values")))
        mr_onnx_refuse(
            c,
            "with votes for the second of two classes, labels and base_values are not supported");
    mr_onnx_give_classes(c, scores_of(c, &forest, x, false));
}

/* ---- TreeEnsemble ----
 *
 * Branches and leaves are listed apart, and known by their places in the lists. */

static void read_leaves(struct compiler *c, struct forest *forest)
{
    const struct tensor *targets = list_of(c, "leaf", "targetids", NULL);
    const struct tensor *weights = list_of(c, "leaf", "weights", targets);
    forest->leaf_count = forest->vote_count = targets->count;
    forest->votes = mr_onnx_allocate(c, targets->count, sizeof *forest->votes);
    for (uint32_t i = 0; i < targets->count; i++)
        forest->votes[i] = (struct vote){i, index_at(c, targets, i, forest->target_count, "target"),
                                         (float)mr_onnx_number_at(c, weights, i)};
}

/* The sets of all branches are in one list, and a NaN ends each. */
struct sets {
    const struct tensor *members;
    uint32_t used;
};

static double next_member(struct compiler *c, struct sets *sets)
{
    if (!sets->members)
        mr_onnx_fail(c, "it lacks membership_values");
    return mr_onnx_number_at(c, sets->members, sets->used++);
}

/* A test of membership becomes a chain of tests of equality, which go after the listed branches. */
static void chain_members(struct compiler *c, struct forest *forest, const struct splits *splits,
                          struct sets *sets, uint32_t index)
{
    struct model_node *last = &forest->branches[index];
    for (double member; !isnan(member = next_member(c, sets));) {
        struct model_node *added = &forest->branches[forest->branch_count];
        *added = branch_at(c, splits, index, EQ, member);
        memcpy(added->next, last->next, sizeof added->next);
        last->next[0] = forest->branch_count++;
        last = added;
    }
}

static void read_branches(struct compiler *c, struct forest *forest, const struct tensor *x)
{
    const struct splits splits = read_splits(c, "splits", x);
    const struct tensor *modes = list_of(c, "nodes", "modes", splits.features);
    const struct tensor *next[] = {list_of(c, "nodes", "falsenodeids", modes),
                                   list_of(c, "nodes", "truenodeids", modes)};
    const struct tensor *is_leaf[] = {list_of(c, "nodes", "falseleafs", modes),
                                      list_of(c, "nodes", "trueleafs", modes)};
    struct sets sets = {optional_list(c, "membership", "values"), 0};
    forest->branch_count = modes->count;
    forest->branches = mr_onnx_allocate(c, modes->count + (sets.members ? sets.members->count : 0),
                                        sizeof *forest->branches);
    for (uint32_t i = 0; i < modes->count; i++) {
        enum mode mode = index_at(c, modes, i, MEMBER + 1, "mode");
        double threshold =
            mode == MEMBER ? next_member(c, &sets) : mr_onnx_number_at(c, splits.thresholds, i);
        struct model_node *branch = &forest->branches[i];
        *branch = branch_at(c, &splits, i, mode == MEMBER ? EQ : mode, threshold);
        for (uint32_t side = 0; side < 2; side++) {
            if (mr_onnx_integer_at(c, is_leaf[side], i))
                branch->next[side] =
                    MODEL_LEAF + index_at(c, next[side], i, forest->leaf_count, "leaf");
            else
                branch->next[side] = index_at(c, next[side], i, modes->count, "node");
        }
        if (mode == MEMBER && !isnan(threshold))
            chain_members(c, forest, &splits, &sets, i);
    }
}

static void ensemble(struct compiler *c)
{
    enum { AVERAGE, SUM };
    int64_t function = mr_onnx_integer(c, "aggregate_function", SUM);
    int64_t transform = mr_onnx_integer(c, "post_transform", TRANSFORM_NONE);
    if ((function != AVERAGE && function != SUM) || transform < 0 || transform > TRANSFORM_LOGISTIC)
        mr_onnx_refuse(c, "its aggregate_function or its post_transform is not supported");
    const struct tensor *x = mr_onnx_features(c), *roots = list_of(c, "tree", "roots", NULL);
    struct forest forest = {.tree_count = roots->count, .target_count = target_count(c)};
    read_leaves(c, &forest);
    read_branches(c, &forest, x);
    forest.roots = mr_onnx_allocate(c, roots->count, sizeof *forest.roots);
    for (uint32_t i = 0; i < roots->count; i++)
        forest.roots[i] = index_at(c, roots, i, forest.branch_count, "node");
    const struct tensor *scores = scores_of(c, &forest, x, function == AVERAGE);
    mr_onnx_give(c, 0, mr_onnx_transform(c, scores, (enum transform)transform));
}

#define OF_ANY_TREES                                                                               \
    "nodes_falsenodeids nodes_featureids nodes_hitrates nodes_missing_value_tracks_true "          \
    "nodes_modes nodes_truenodeids post_transform "
#define OF_NUMBERED_TREES                                                                          \
    OF_ANY_TREES "base_values base_values_as_tensor nodes_hitrates_as_tensor nodes_nodeids "       \
                 "nodes_treeids nodes_values nodes_values_as_tensor "

const struct onnx_operator mr_onnx_tree_operators[] = {
    {"ml.TreeEnsemble", ensemble, 1,
     OF_ANY_TREES "aggregate_function leaf_targetids leaf_weights membership_values n_targets "
                  "nodes_falseleafs nodes_splits nodes_trueleafs tree_roots ",
     0},
    {"ml.TreeEnsembleClassifier", classifier, 1,
     OF_NUMBERED_TREES "class_ids class_nodeids class_treeids class_weights "
                       "class_weights_as_tensor classlabels_int64s classlabels_strings ",
     0},
    {"ml.TreeEnsembleRegressor", regressor, 1,
     OF_NUMBERED_TREES "aggregate_function n_targets target_ids target_nodeids target_treeids "
                       "target_weights target_weights_as_tensor ",
     0},
    {0},
};
