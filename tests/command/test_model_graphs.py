"""The stage model:, on random graphs. It must refuse each, or agree with ONNX Runtime."""

import math
import os
import random

import numpy as np
import pytest

from model_kit import WAY_OUT, attempt, model, node, normal

onnxruntime = pytest.importorskip("onnxruntime")

ROWS = 7  # no other axis has this factor
GRAPHS = int(os.environ.get("MILLRACE_TEST_GRAPHS", 60))


class Graph:
    """Each method adds a node on the tensor x, and returns the shape of its result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes, self.weights = [], {}
        self.shapes = {"x": [ROWS, *self.random.choice([[6], [2, 3], [3, 1, 4]])]}
        self.is_fixed = seed % 3 == 0
        steps = [self.function, self.binary, self.binary, self.product, self.product, self.reduce]
        steps += [self.transpose, self.reshape, self.slice, self.gather, self.concat, self.softmax]
        for name in [*(f"t{i}" for i in range(self.random.randint(2, 9))), "y"]:
            self.name = name
            x = self.random.choice([*self.shapes][-2:])
            self.shapes[self.name] = self.random.choice(steps)(x, self.shapes[x])

    def add(self, operator, *inputs, **attributes):
        self.nodes.append(node(operator, " ".join(inputs), self.name, **attributes))

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = value
        return name

    def numbers(self, *shape):
        return self.constant(normal(self.random.randrange(99), *shape))

    def axis(self, shape):
        """Seldom that of the rows."""
        return self.random.choices(range(len(shape)), [1 if n % ROWS else 0.1 for n in shape])[0]

    def function(self, x, shape):
        self.add(self.random.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Identity"]), x)
        return shape

    def binary(self, x, shape):
        fitting = [
            name
            for name, other in self.shapes.items()
            if len(other) == len(shape)
            and all(m in (1, n) for m, n in zip(other, shape, strict=True))
        ]
        lengths = [n if n % ROWS and self.random.random() < 0.7 else 1 for n in shape]
        pair = [x, self.random.choice([self.random.choice(fitting), self.numbers(*lengths)])]
        self.random.shuffle(pair)
        self.add(self.random.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max"]), *pair)
        return shape

    def product(self, x, shape):
        size = self.random.choice([1, 2, 6, 33])
        if len(shape) > 1 and shape[-2] % ROWS and self.random.random() < 0.4:
            self.add("MatMul", self.numbers(size, shape[-2]), x)
            return [*shape[:-2], size, shape[-1]]
        if shape[-1] % ROWS == 0:
            return self.transpose(x, shape)
        self.add("MatMul", x, self.numbers(shape[-1], size))
        return [*shape[:-1], size]

    def reduce(self, x, shape):
        axis = self.axis(shape)
        self.add(self.random.choice(["ReduceMean", "ReduceMax", "ReduceL2"]), x, axes=[axis])
        return [*shape[:axis], 1, *shape[axis + 1 :]]

    def softmax(self, x, shape):
        self.add("Softmax", x, axis=self.axis(shape))
        return shape

    def transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        self.add("Transpose", x, perm=order)
        return [shape[axis] for axis in order]

    def reshape(self, x, shape):
        cut = self.random.randint(0, len(shape))
        result = [math.prod(shape[:cut]), math.prod(shape[cut:])]
        if self.random.random() < 0.2:
            result.reverse()
        if result[0] % 2 == 0:
            result[:1] = self.random.sample([2, result[0] // 2], 2)
        self.add("Reshape", x, self.constant([n if n % ROWS else -1 for n in result]))
        return result

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.random.choice([1, 2, -1])
        first = self.random.randrange(shape[axis]) if shape[axis] % ROWS else 0
        self.add("Slice", x, *(self.constant([n]) for n in (first, step << 40, axis, step)))
        return [*shape[:axis], len(range(shape[axis])[first::step]), *shape[axis + 1 :]]

    def gather(self, x, shape):
        axis = self.axis(shape)
        self.add("Gather", x, self.constant([-1, 0, shape[axis] // ROWS]), axis=axis)
        return [*shape[:axis], 3, *shape[axis + 1 :]]

    def concat(self, x, shape):
        axis = self.axis(shape)
        other = self.random.choice([name for name in self.shapes if self.shapes[name] == shape])
        self.add("Concat", other, x, axis=axis)
        return [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]


def test_a_random_graph_is_right_or_refused(backend):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    accepted = 0
    for seed in range(GRAPHS):
        graph = Graph(seed)
        rows = normal(seed, *graph.shapes["x"])
        shape = [ROWS if graph.is_fixed else "n", *rows.shape[1:]]
        content = model(graph.nodes, shape, graph.weights)
        done = attempt(backend, content, rows.reshape(1, -1), settings="--blocks 1 --ring 64KiB")
        if done.returncode != 0:
            said = done.stderr.decode()
            assert not graph.is_fixed and "mixes the rows" in said and WAY_OUT in said, (seed, said)
            continue
        accepted += 1
        expected = onnxruntime.InferenceSession(content, options).run(None, {"x": rows})[0]
        if not graph.is_fixed:  # the stage gives its results row by row
            axis = next(i for i, n in enumerate(expected.shape) if n % ROWS == 0)
            expected = expected.reshape(math.prod(expected.shape[:axis]), ROWS, -1).swapaxes(0, 1)
        error = 1e-5 * max(1, np.abs(expected).max())
        scores = np.load("scores.npy").ravel()
        np.testing.assert_allclose(scores, expected.ravel(), 0, error, err_msg=f"seed {seed}")
    assert accepted > GRAPHS * 0.7
