"""The models of models.py, with seeded weights, and in ONNX as the usual exporters write them."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

Floats = NDArray[np.float32]
Shapes = dict[str, list[int | str]]


@dataclass
class Model:
    """Its input is x, and its output y. The first dimension of both is the row, or the step."""

    onnx: bytes
    inputs: int
    outputs: int
    layers: list[tuple[Floats, ...]] = field(default_factory=list)  # in PyTorch's layout
    # If it has state: the same model with that as the inputs h0, c0, ... and the outputs next_h0...
    stepped_onnx: bytes = b""


def serialise(
    nodes: list[NodeProto], weights: dict[str, NDArray[Any]], inputs: Shapes, outputs: Shapes
) -> bytes:
    def describe(shapes: Shapes) -> list[Any]:
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", describe(inputs), describe(outputs), tensors)
    sets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    return bytes(helper.make_model(graph, opset_imports=sets, ir_version=8).SerializeToString())


def noise(random: np.random.Generator, deviation: float, *shape: int) -> Floats:
    return random.normal(0, deviation, shape).astype(np.float32)


def empty() -> Model:
    shape: list[int | str] = ["n", 1]
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    return Model(serialise(nodes, {}, {"x": shape}, {"y": shape}), 1, 1)


def dense(*sizes: int) -> Model:
    """The weights keep each layer's outputs near 1, so that a wrong row cannot pass for right."""
    random = np.random.default_rng(sizes)
    nodes, weights, value = [], {}, "x"
    layers: list[tuple[Floats, ...]] = []
    for i, (fan_in, fan_out) in enumerate(itertools.pairwise(sizes)):
        if i:
            nodes.append(helper.make_node("Relu", [value], [value := f"relu{i}"]))
        layers.append(
            (noise(random, (2 / fan_in) ** 0.5, fan_out, fan_in), noise(random, 0.1, fan_out))
        )
        weights[f"w{i}"], weights[f"b{i}"] = layers[-1]
        result = "y" if i == len(sizes) - 2 else f"sum{i}"
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [result], transB=1))
        value = result
    onnx = serialise(nodes, weights, {"x": ["n", sizes[0]]}, {"y": ["n", sizes[-1]]})
    return Model(onnx, sizes[0], sizes[-1], layers)


def lstm_onnx(layers: list[tuple[Floats, ...]], has_state_outside: bool) -> bytes:
    def reorder(gates: Floats) -> Floats:
        entry, forget, cell, output = np.split(gates, 4)
        return np.concatenate([entry, output, forget, cell])

    units, nodes, value = layers[0][1].shape[1], [], "x"
    weights: dict[str, NDArray[Any]] = {"axis": np.array([1], np.int64)}
    inputs: Shapes = {"x": ["n", 1, layers[0][0].shape[1]]}
    outputs: Shapes = {"y": ["n", 1, units]}
    for i, layer in enumerate(layers):
        w, r, w_bias, r_bias = map(reorder, layer)
        bias = np.concatenate([w_bias, r_bias])
        weights |= {f"w{i}": w[None], f"r{i}": r[None], f"b{i}": bias[None]}
        takes, gives = [value, f"w{i}", f"r{i}", f"b{i}"], [f"steps{i}"]
        if has_state_outside:
            takes += ["", f"h{i}", f"c{i}"]
            gives += [f"next_h{i}", f"next_c{i}"]
            inputs |= {name: [1, 1, units] for name in takes[-2:]}
            outputs |= {name: [1, 1, units] for name in gives[-2:]}
        value = "y" if i == len(layers) - 1 else f"layer{i}"
        nodes.append(helper.make_node("LSTM", takes, gives, hidden_size=units))
        nodes.append(helper.make_node("Squeeze", [gives[0], "axis"], [value]))
    return serialise(nodes, weights, inputs, outputs)


def lstm(inputs: int, units: int, depth: int) -> Model:
    random = np.random.default_rng([inputs, units, depth])
    layers = [
        tuple(
            noise(random, units**-0.5, 4 * units, *columns)
            for columns in ([fan_in], [units], [], [])
        )
        for fan_in in [inputs] + [units] * (depth - 1)
    ]
    return Model(lstm_onnx(layers, False), inputs, units, layers, lstm_onnx(layers, True))


def trees(count: int, depth: int, features: int) -> Model:
    """Complete trees, whose thresholds lie near the middle of the rows, as trained ones do."""
    random = np.random.default_rng([count, depth, features])
    size = 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(count * size), size)
    is_branch = node < size // 2
    leaves = np.count_nonzero(~is_branch)
    columns: dict[str, Any] = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_branch, "BRANCH_LEQ", "LEAF"),
        "nodes_featureids": is_branch * random.integers(features, size=len(node)),
        "nodes_values": is_branch * noise(random, 0.5, len(node)),
        "nodes_truenodeids": is_branch * (2 * node + 1),
        "nodes_falsenodeids": is_branch * (2 * node + 2),
        "target_treeids": tree[~is_branch],
        "target_nodeids": node[~is_branch],
        "target_ids": np.zeros(leaves, int),
        "target_weights": noise(random, count**-0.5, leaves),
    }
    lists = {name: column.tolist() for name, column in columns.items()}
    ensemble = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1, **lists
    )
    return Model(serialise([ensemble], {}, {"x": ["n", features]}, {"y": ["n", 1]}), features, 1)
