/* Checks an ensemble of trees, and lays it out for MODEL_TREES.
 *
 * A boosted tree votes for one target. If all trees do, a leaf is one number, and the trees are
 * sorted by target. Otherwise each leaf has a number for every target. */
#include "forest.h"

#define NODE_WORDS ((uint32_t)(sizeof(struct model_node) / sizeof(float)))
#define MOST_SUMS 2048U /* for each row; with more trees, a thread walks several */

enum { NO_TARGET = 0, SEVERAL_TARGETS = -1 }; /* or 1 + the target */

/* What is known of the paths from a branch or a leaf. */
struct subtree {
    uint32_t height; /* 0 until a branch has been left */
    int32_t target;
    bool is_entered;
};

struct survey {
    const struct forest *forest;
    struct subtree *branches, *leaves;
    uint32_t *path;
};

/* ---- Checking ---- */

static struct subtree *subtree_at(const struct survey *survey, uint32_t link)
{
    return link & MODEL_LEAF ? &survey->leaves[link - MODEL_LEAF] : &survey->branches[link];
}

static int32_t both_targets(int32_t a, int32_t b)
{
    if (a == NO_TARGET || a == b)
        return b;
    return b == NO_TARGET ? a : SEVERAL_TARGETS;
}

/* Branches may be shared, so each is entered once. */
static void survey_tree(struct compiler *c, const struct survey *survey, uint32_t root)
{
    uint32_t depth = 0;
    if (!subtree_at(survey, root)->height)
        survey->path[depth++] = root;
    while (depth) {
        uint32_t at = survey->path[depth - 1];
        const uint32_t *next = survey->forest->branches[at].next;
        const struct subtree *a = subtree_at(survey, next[0]), *b = subtree_at(survey, next[1]);
        survey->branches[at].is_entered = true;
        if (a->height && b->height) {
            survey->branches[at].height = 1 + (uint32_t)mr_max(a->height, b->height);
            survey->branches[at].target = both_targets(a->target, b->target);
            depth--;
        } else if ((a->height ? b : a)->is_entered) {
            mr_onnx_fail(c, "one of its trees has a cycle");
        } else {
            survey->path[depth++] = next[a->height != 0];
        }
    }
}

static struct survey survey_forest(struct compiler *c, const struct forest *forest)
{
    const struct survey survey = {forest,
                                  mr_onnx_allocate(c, forest->branch_count, sizeof(struct subtree)),
                                  mr_onnx_allocate(c, forest->leaf_count, sizeof(struct subtree)),
                                  mr_onnx_allocate(c, forest->branch_count, sizeof(uint32_t))};
    for (uint32_t i = 0; i < forest->leaf_count; i++)
        survey.leaves[i].height = 1;
    for (const struct vote *vote = forest->votes; vote < forest->votes + forest->vote_count;
         vote++) {
        struct subtree *leaf = &survey.leaves[vote->leaf];
        if (leaf->target == (int32_t)vote->target + 1)
            mr_onnx_refuse(c, "a leaf votes twice for one target");
        leaf->target = both_targets(leaf->target, (int32_t)vote->target + 1);
    }
    for (uint32_t i = 0; i < forest->tree_count; i++)
        survey_tree(c, &survey, forest->roots[i]);
    return survey;
}

/* ---- Laying out ---- */

struct layout {
    uint32_t leaf_size;
    uint32_t lists, list_size; /* of roots: one for each target, or one for all */
    uint32_t nodes, leaves;    /* where they begin among the constants */
};

static uint32_t word_for(const struct layout *layout, uint32_t link)
{
    if (link & MODEL_LEAF)
        return MODEL_LEAF + layout->leaves + (link - MODEL_LEAF) * layout->leaf_size;
    return layout->nodes + link * NODE_WORDS;
}

/* A leaf of zeros follows the forest's own. */
static void put_nodes(struct compiler *c, const struct forest *forest, struct layout *layout)
{
    layout->nodes =
        mr_onnx_add_constants(c, (uint64_t)forest->branch_count * NODE_WORDS, NODE_WORDS);
    layout->leaves =
        mr_onnx_add_constants(c, (forest->leaf_count + UINT64_C(1)) * layout->leaf_size, 1);
    for (uint32_t i = 0; i < forest->branch_count; i++) {
        struct model_node node = forest->branches[i];
        node.next[0] = word_for(layout, node.next[0]);
        node.next[1] = word_for(layout, node.next[1]);
        memcpy(c->constants + word_for(layout, i), &node, sizeof node);
    }
    for (const struct vote *vote = forest->votes; vote < forest->votes + forest->vote_count; vote++)
        c->constants[layout->leaves + vote->leaf * layout->leaf_size +
                     vote->target % layout->leaf_size] += vote->weight;
}

static uint32_t list_of(const struct survey *survey, const struct layout *layout, uint32_t tree)
{
    int32_t target = subtree_at(survey, survey->forest->roots[tree])->target;
    return layout->lists > 1 && target > 0 ? (uint32_t)target - 1 : 0;
}

static struct layout choose_layout(struct compiler *c, const struct survey *survey)
{
    const struct forest *forest = survey->forest;
    struct layout layout = {.leaf_size = 1, .lists = forest->target_count, .list_size = 1};
    for (uint32_t i = 0; i < forest->tree_count; i++)
        if (subtree_at(survey, forest->roots[i])->target == SEVERAL_TARGETS)
            layout = (struct layout){.leaf_size = forest->target_count, .lists = 1, .list_size = 1};
    uint32_t *sizes = mr_onnx_allocate(c, layout.lists, sizeof *sizes);
    for (uint32_t i = 0; i < forest->tree_count; i++)
        layout.list_size = (uint32_t)mr_max(layout.list_size, ++sizes[list_of(survey, &layout, i)]);
    return layout;
}

/* Lists are padded with the leaf of zeros. */
static uint32_t put_roots(struct compiler *c, const struct survey *survey,
                          const struct layout *layout)
{
    const struct forest *forest = survey->forest;
    uint64_t count = (uint64_t)layout->lists * layout->list_size;
    uint32_t table = mr_onnx_add_constants(c, count, 1);
    uint32_t *sizes = mr_onnx_allocate(c, layout->lists, sizeof *sizes);
    for (uint32_t i = 0; i < count; i++)
        mr_onnx_set_word(c, table + i, word_for(layout, MODEL_LEAF + forest->leaf_count));
    for (uint32_t i = 0; i < forest->tree_count; i++) {
        uint32_t list = list_of(survey, layout, i);
        mr_onnx_set_word(c, table + list * layout->list_size + sizes[list]++,
                         word_for(layout, forest->roots[i]));
    }
    return table;
}

const struct tensor *mr_onnx_sum_votes(struct compiler *c, const struct forest *forest,
                                       const struct tensor *features)
{
    if (!forest->tree_count)
        mr_onnx_fail(c, "it has no trees");
    const struct survey survey = survey_forest(c, forest);
    struct layout layout = choose_layout(c, &survey);
    uint32_t most_runs = (uint32_t)mr_max(MOST_SUMS / forest->target_count, 1);
    uint32_t group = (layout.list_size + most_runs - 1) / most_runs;
    uint32_t runs = (layout.list_size + group - 1) / group; /* for each target */
    layout.list_size = runs * group;
    put_nodes(c, forest, &layout);
    struct model_op op = {MODEL_TREES, layout.leaf_size, .table = put_roots(c, &survey, &layout),
                          .group = group};
    uint64_t work = (uint64_t)layout.list_size * forest->target_count;
    for (uint32_t i = 0; i < forest->tree_count; i++)
        work += subtree_at(&survey, forest->roots[i])->height;

    const struct shape *x = &features->shape;
    const struct model_operand all = mr_onnx_values(c, features);
    uint32_t first = c->draft.program.value_count; /* the rows' sums follow each other */
    for (uint32_t row = 0; row < x->dims[0]; row++) {
        op.a = (struct model_operand){all.at + row * x->dims[1], x->dims[1], false};
        mr_onnx_add_work(c, work);
        mr_onnx_emit(c, op, (uint64_t)runs * forest->target_count);
    }
    const struct model_operand sums = {first, c->draft.program.value_count - first, false};
    struct shape shape = {3, {x->dims[0], forest->target_count, runs}, {x->open[0]}};
    const struct tensor *scores =
        mr_onnx_reduce(c, MODEL_SUM, mr_onnx_tensor_of(c, sums, shape, ONNX_FLOAT), 1 << 2);
    shape.rank = 2;
    return mr_onnx_reshape(c, scores, shape);
}
