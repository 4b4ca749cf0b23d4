"""Writes small ONNX files and scores rows with them. It needs NumPy alone, as a bundle has."""

import struct
from pathlib import Path

import numpy as np

from harness import run

TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "float64": 11, "uint8": 2}
WAY_OUT = "docs/reference/c-api.md"


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *values):
    """A field of a protocol buffer, once for each value."""
    parts = []
    for value in values:
        if isinstance(value, float):
            parts += [varint(number << 3 | 5), struct.pack("<f", value)]
        elif isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def tensor(name, array):
    """Bytes stand for all the fields but its name."""
    if isinstance(array, bytes):
        return field(8, name) + array
    array = np.asarray(array)
    header = field(1, *array.shape) + field(2, TYPES[array.dtype.name]) + field(8, name)
    return header + field(9, array.tobytes())


def attribute(name, value):
    if isinstance(value, np.ndarray):
        return field(1, name) + field(5, tensor("", value)) + field(20, 4)
    if isinstance(value, list):
        kind = [float, int, str].index(type(value[0]))
        return field(1, name) + field(7 + kind, *value) + field(20, 6 + kind)
    kind = [float, int, str].index(type(value))
    return field(1, name) + field(2 + kind, value) + field(20, 1 + kind)


def node(operator, inputs, outputs, **attributes):
    """Names are joined by spaces, and _ is an input that is left out."""
    domain, _, name = operator.rpartition(".")
    names = field(1, *(each.strip("_") for each in inputs.split())) + field(2, *outputs.split())
    listed = field(5, *(attribute(*each) for each in attributes.items()))
    return names + field(4, name) + listed + field(7, "ai.onnx.ml" if domain == "ml" else domain)


def port(name, shape, dtype="float32"):
    dims = [field(2 if isinstance(size, str) else 1, size) for size in shape or []]
    stated = b"" if shape is None else field(2, field(1, *dims))
    return field(1, name) + field(2, field(1, field(1, TYPES[dtype]) + stated))


def model(nodes, shape, weights=None, *, ports=(), outputs=None, dtype="float32", opsets=(17, 3)):
    """Its input is x, of that shape, and its output is y."""
    graph = field(1, *nodes) + field(5, *(tensor(*each) for each in (weights or {}).items()))
    graph += field(11, port("x", shape, dtype), *ports) + field(12, *outputs or [port("y", None)])
    domains = [field(1, d) + field(2, v) for d, v in zip(["", "ai.onnx.ml"], opsets, strict=True)]
    return field(1, 10) + field(7, graph) + field(8, *domains)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def network(seed, *widths):
    """Returns a model with ReLU between its layers, and the same as a function in 64 bits."""
    nodes, weights, count = [], {}, len(widths) - 1
    for i in range(count):
        weights[f"w{i}"] = normal((seed, i), widths[i + 1], widths[i]) / widths[i] ** 0.5
        weights[f"b{i}"] = normal((seed, i, 1), widths[i + 1])
        result = f"s{i}" if i + 1 < count else "y"
        nodes += [node("Gemm", f"{f'r{i}' if i else 'x'} w{i} b{i}", result, transB=1)]
        nodes += [node("Relu", result, f"r{i + 1}")]

    def function(x):
        for i in range(count):
            y = x @ weights[f"w{i}"].T.astype(float) + weights[f"b{i}"]
            x = np.maximum(y, 0)
        return y

    return model(nodes[:-1], ["batch", widths[0]], weights), function


def chain(length):
    names = ["x", *(f"v{i}" for i in range(length - 1)), "y"]
    return model([node("Tanh", names[i], names[i + 1]) for i in range(length)], ["n", 3])


def trees(seed, count, depth, features):
    """Returns the attributes of a regressor of full trees, and the same as a function."""
    random, branches = np.random.default_rng(seed), 2**depth - 1
    size = 2 * branches + 1
    feature, missing = (random.integers(n, size=(count, size)) for n in (features, 2))
    value = normal(seed, count, size)  # a threshold, or a leaf's weight
    tree, number = np.indices((count, size))
    is_leaf = number >= branches
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": number,
        "nodes_featureids": feature,
        "nodes_values": value,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * number + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * number + 2),
        "nodes_missing_value_tracks_true": missing,
        "target_treeids": tree[is_leaf],
        "target_nodeids": number[is_leaf],
        "target_ids": 0 * tree[is_leaf],
        "target_weights": value[is_leaf],
    }

    def function(x):
        each, at = np.arange(count), np.zeros((len(x), count), int)
        for _ in range(depth):
            taken = np.take_along_axis(x, feature[each, at], 1)
            at = 2 * at + 2 - np.where(np.isnan(taken), missing[each, at], taken <= value[each, at])
        return value[each, at].sum(1, keepdims=True, dtype=float)

    return {name: array.ravel().tolist() for name, array in lists.items()}, function


def regressor(attributes, features):
    trees = node("ml.TreeEnsembleRegressor", "x", "y", n_targets=1, **attributes)
    return model([trees], ["batch", features])


def forest(seed, count, depth, features):
    attributes, function = trees(seed, count, depth, features)
    return regressor(attributes, features), function


def lstm(seed, features, units):
    """Returns a layer on sequences of any length, and the same as a function of a sequence."""
    w, r = (normal((seed, n), 1, 4 * units, n) / n**0.5 for n in (features, units))
    b, h0 = normal(seed, 1, 8 * units), normal(seed + 1, 1, 1, units)

    def function(steps):
        h, c, results = h0[0, 0].astype(float), 0, []
        for x in steps:
            gates = (w[0] @ x + r[0] @ h + b.reshape(2, -1).sum(0)).reshape(4, units)
            i, o, f = 1 / (1 + np.exp(-gates[:3]))
            c = f * c + i * np.tanh(gates[3])
            results.append(h := o * np.tanh(c))
        return np.array(results)

    layer = node("LSTM", "x w r b _ h0", "y", hidden_size=units)
    return model([layer], ["time", 1, features], {"w": w, "r": r, "b": b, "h0": h0}), function


def attempt(backend, content, rows, options="", settings=""):
    """Runs a model, which is bytes or a path, with a message for each row of an array."""
    if isinstance(content, bytes):
        Path("model.onnx").write_bytes(content)
        content = "model.onnx"
    np.save("rows.npy", rows)
    ports = ["--in", "npy:rows.npy", "--out", "npy:scores.npy,overwrite"]
    stage = ["--stage", f"model:{content}{options}"]
    return run("run", "--backend", backend, *ports, *stage, *settings.split())


def score(*arguments, **options):
    done = attempt(*arguments, **options)
    assert done.returncode == 0, done.stderr.decode()
    return np.load("scores.npy")


def refusal(*arguments, **options):
    done = attempt(*arguments, **options)
    said = done.stderr.decode()
    assert done.returncode == 2 and said.startswith("millrace: ") and said.count("\n") == 1, said
    return said


def assert_close(actual, expected):
    """To the rounding of 32-bit floats, in sums of terms as large as the largest result."""
    expected = np.asarray(expected).reshape(len(actual), -1)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6 * scale)
