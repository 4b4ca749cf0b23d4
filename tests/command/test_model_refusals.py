"""The stage model:, on models that it cannot run, and on damaged files."""

import pytest

from model_kit import (
    WAY_OUT,
    assert_close,
    chain,
    field,
    lstm,
    model,
    network,
    node,
    normal,
    port,
    refusal,
    regressor,
    score,
    trees,
)

SMALL = network(1, 3, 8, 2)[0]
ROWS = normal(2, 50, 3)

RNN = {"w": normal(1, 1, 8, 3), "r": normal(2, 1, 8, 2), "first": 0, "one": [1]}
LAYER = node("LSTM", "x w r", "steps", hidden_size=2)
MIXES = "mixes the rows of a batch"
UNFIT = {
    "convolution": ([node("Conv", "x w", "y")], "Conv: this operator is not supported"),
    "domain": ([node("com.example.Relu", "x", "y")], "'com.example'"),
    "attribute": ([node("Relu", "x", "y", slope=1)], "attribute slope"),
    "line in a name": ([node("A\nB", "x", "y")], "A?B"),
    "both ways": ([node("LSTM", "x w r", "y", direction="bidirectional")], "it is bidirectional"),
    "softmax": ([node("Softmax", "x", "y", axis=0)], f"Softmax: it {MIXES}"),
    "mean": ([node("ReduceMean", "x", "y")], MIXES),
    "first row": ([node("Gather", "x first", "y")], MIXES),
    "last row": ([node("Constant", "", "i", value_int=-1), node("Gather", "x i", "y")], MIXES),
    "first step": ([LAYER, node("Gather", "steps first", "y")], MIXES),
    "mean of steps": ([LAYER, node("ReduceMean", "steps", "y", axes=[0])], MIXES),
    "row by row": ([node("Transpose", "x", "t", perm=[1, 0, 2]), node("Add", "x t", "y")], MIXES),
    "count of rows": (
        [node("Shape", "x", "n", end=1), node("Cast", "n", "f", to=1), node("Div", "x f", "y")],
        MIXES,
    ),
    "reshape": (
        [node("Constant", "", "s", value_ints=[3, -1]), node("Reshape", "x s", "y")],
        MIXES,
    ),
    "future": (
        [node("LSTM", "x w r", "steps last", hidden_size=2), node("Add", "steps last", "y")],
        MIXES,
    ),
}


@pytest.mark.parametrize("case", UNFIT)
def test_what_it_cannot_run_is_refused(backend, case):
    nodes, words = UNFIT[case]
    said = refusal(backend, model(nodes, ["n", 1, 3], RNN), ROWS)
    assert words in said and WAY_OUT in said


def test_a_second_input_is_not_taken_for_state(backend):
    content = model([node("Add", "x z", "y")], ["n", 3], ports=[port("z", ["n", 3])])
    assert "its input 'z' is not the state" in refusal(backend, content, ROWS)


def test_a_fixed_batch_whose_rows_mix_is_one_row(backend):
    content = model([node("ReduceSum", "x axis", "y")], [2, 3], {"axis": [0]})
    assert "takes rows of 6" in refusal(backend, content, ROWS)
    assert_close(score(backend, content, ROWS.reshape(-1, 6)), ROWS[::2] + ROWS[1::2])


@pytest.mark.parametrize("option", ["", ",stateless"])
def test_separate_sequences_are_not_run_together(backend, option):
    said = refusal(backend, lstm(1, 3, 5)[0], ROWS.reshape(10, 5, 3), option)
    assert "the array holds sequences of 5 steps" in said


def test_an_array_whose_axes_are_swapped_is_refused(backend):
    content, rows = model([node("Relu", "x", "y")], ["n", 2, 3]), ROWS.reshape(25, 2, 3)
    said = refusal(backend, content, rows.swapaxes(1, 2))
    assert "last axis has 2 numbers, and the model's has 3" in said
    assert_close(score(backend, content, rows), rows.clip(0).reshape(25, 6))
    assert "rows have 3" in refusal(backend, SMALL, rows.swapaxes(1, 2))
    flat = model([node("Relu", "x", "y")], [1, 6])
    assert_close(score(backend, flat, rows), rows.clip(0).reshape(25, 6))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((3, 4, 5), (0, 2, 3, 1)), ((4, 8, 8), (0, 2, 3, 1)), ((3, 4, 5), (0, 2, 1, 3))],
)
def test_images_whose_axes_are_swapped_are_refused(backend, shape, order):
    content, images = model([node("Relu", "x", "y")], ["n", *shape]), normal(3, 2, *shape)
    swapped = images.transpose(order)
    said = refusal(backend, content, swapped)
    assert f"has the shape {swapped.shape[1:]}, and the stage takes rows of {shape}" in said
    assert_close(score(backend, content, images), images.clip(0).reshape(2, -1))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((60,), (3, 4, 5)),
        ((3, 20), (3, 4, 5)),
        ((4, 5), (3, 4, 5)),
        ((1, 4, 5), (4, 5, 1)),
        ((3, 4, 5), (12, 1, 5)),
    ],
)
def test_axes_may_be_joined_or_split_since_that_keeps_the_order(backend, row, message):
    content, images = model([node("Relu", "x", "y")], ["n", *row]), normal(3, 2, *message)
    assert_close(score(backend, content, images), images.clip(0).reshape(2, -1))


def test_an_unknown_output_is_refused_with_the_names(backend):
    assert "no 'z'; its outputs are y" in refusal(backend, SMALL, ROWS, ",output=z")


def with_weights(stored):
    return model(
        [node("MatMul", "x w", "y")], ["n", 3], {"w": field(1, 3, 2) + field(2, 1) + stored}
    )


def beside(location, offset="0"):
    entries = [field(1, k) + field(2, v) for k, v in [("location", location), ("offset", offset)]]
    return with_weights(field(13, *entries) + field(14, 1))


def with_trees(**changes):
    return regressor(trees(1, 1, 1, 3)[0] | changes, 3)


def growing(*shape, width=3):
    return model([node("Expand", "x s", "y")], ["n", 1, width], {"s": list(shape)})


def nested(depth):
    inner = b""
    for _ in range(depth):
        inner = field(1, field(5, field(6, inner)))  # a node, with a graph as an attribute
    return field(7, inner) + field(8, b"")


DAMAGED = {
    "empty": (lambda: b"", "the file is empty"),
    "text": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
    "pickle": (lambda: b"\x80\x04\x95" + bytes(99), "not an ONNX model"),
    "cut": (lambda: SMALL[: len(SMALL) // 2], "cut short"),
    "nested": (lambda: nested(5000), "no output"),
    "short tensor": (lambda: with_weights(field(9, bytes(20))), "has 20 bytes"),
    "span": (lambda: with_weights(b"\xf9\x7f" + bytes([24] + [0] * 6 + [1])), "damaged"),
    "no side file": (lambda: beside("lost.data"), "cannot read 'lost.data'"),
    "short side file": (lambda: beside("rows.npy", "99999"), "'rows.npy' is cut short"),
    "other folder": (lambda: beside("../rows.npy"), "outside its own folder"),
    "loop": (lambda: model([node("Add", "x y", "y")], ["n", 3]), "before it makes it"),
    "cycle": (lambda: with_trees(nodes_truenodeids=[0, 0, 0]), "has a cycle"),
    "no such node": (lambda: with_trees(nodes_truenodeids=[9, 0, 0]), "has no node 9"),
    "no such feature": (lambda: with_trees(nodes_featureids=[3, 0, 0]), "feature 3, and has 3"),
    "no such target": (lambda: with_trees(target_ids=[0, 1]), "target 1, and has 1"),
    "long axis": (lambda: growing(1 << 40, 3), "limit of 536870912"),
    "long row": (lambda: growing(1 << 21, 3), "limit is 4194304"),
    "growth": (lambda: growing(70_000, 3), "limit is 65536 times"),
    "operations": (lambda: chain(8193), "limit of 8192 operations"),
    "memory": (
        lambda: model([node("ConstantOfShape", "s", "y")], ["n", 3], {"s": [1 << 28]}),
        "more memory than the limit",
    ),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_oversized_file_is_refused(backend, case):
    make, words = DAMAGED[case]
    assert words in refusal(backend, make(), ROWS)
