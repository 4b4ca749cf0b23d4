"""Exports the tiny models of this folder, with both of PyTorch's exporters.

PyTorch is too large to install for each run of the tests, so the files are kept. To make them
again, install torch, onnx and onnxscript, and run this script.
"""

from pathlib import Path

import onnx
import torch
from torch import nn

FOLDER = Path(__file__).parent
FEATURES, UNITS = 5, 4


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(FEATURES, 6), nn.LayerNorm(6)
        self.inner, self.head = nn.Linear(6, 12), nn.Linear(6, 3)
        self.register_buffer("mean", torch.randn(FEATURES))

    def forward(self, x):
        x = nn.functional.silu(self.first((x - self.mean) / 1.5))
        value, gate = self.inner(self.norm(x)).chunk(2, dim=-1)
        x = x + nn.functional.gelu(value) * torch.sigmoid(gate)
        return self.head(nn.functional.normalize(x)).log_softmax(-1)


class Reshaping(nn.Module):
    """Takes a row of 2 x FEATURES."""

    def __init__(self):
        super().__init__()
        self.each, self.head = nn.Linear(FEATURES, 3), nn.Linear(11, 2)

    def forward(self, x):
        each = self.each(x).tanh()
        parts = [each.transpose(1, 2).reshape(x.size(0), -1), each.mean(1), x[:, 1, 1:3]]
        return self.head(torch.cat(parts, 1)).clamp(-0.5, 0.5)[:, 0]


class Recurrent(nn.Module):
    """Gives the last step's result. Its state is an input and an output only if it is passed."""

    def __init__(self, kind, layers, batch_first):
        super().__init__()
        torch.manual_seed(2)  # so that each form has the same weights
        self.layers = kind(FEATURES, UNITS, layers, batch_first=batch_first)
        self.head = nn.Linear(UNITS, 2)

    def forward(self, x, h=None, c=None):
        steps, state = self.layers(x, h if c is None else (h, c))
        y = self.head(steps[:, -1] if self.layers.batch_first else steps[-1])
        if h is None:
            return y
        return (y, state) if c is None else (y, *state)


class Cell(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(FEATURES, UNITS), nn.Linear(UNITS, 2)

    def forward(self, x, h, c=None):
        state = (self.cell(x, h),) if c is None else self.cell(x, (h, c))
        return (self.head(state[0]), *state)


def classifier():
    norm = nn.BatchNorm1d(7)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = [nn.Linear(FEATURES, 7), norm, nn.ReLU(), nn.Dropout(), nn.Linear(7, 3), nn.Softmax(1)]
    return nn.Sequential(nn.Flatten(), *layers)


def activations():
    kinds = [nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.Softplus, nn.Softsign, nn.Mish, nn.PReLU]
    kinds += [nn.Hardswish, nn.Hardsigmoid, nn.ReLU6, nn.LogSigmoid, lambda: nn.GELU("tanh")]
    return nn.Sequential(nn.Linear(FEATURES, 6), *(kind() for kind in kinds))


def models():
    """Each with the shapes of its inputs, in which a name is an axis that may have any size."""
    row, state = ("batch", FEATURES), (2, "batch", UNITS)
    yield "classifier", classifier(), [row]
    yield "fixed_batch", classifier(), [(3, FEATURES)]
    yield "no_batch", nn.Sequential(nn.Linear(FEATURES, 3), nn.Softmax(0)), [(FEATURES,)]
    yield "activations", activations(), [row]
    yield "residual", Residual(), [row]
    yield "reshaping", Reshaping(), [("batch", 2, FEATURES)]
    yield "external", nn.Linear(FEATURES, 64), [row]
    for name, kind, count in ("lstm", nn.LSTM, 2), ("gru", nn.GRU, 1):
        yield name, Recurrent(kind, 2, False), [(1, 1, FEATURES)]
        yield f"{name}_batch_first", Recurrent(kind, 2, True), [("batch", "time", FEATURES)]
        yield f"{name}_state", Recurrent(kind, 2, False), [(1, *row), *[state] * count]
    yield "lstm_window", Recurrent(nn.LSTM, 1, True), [("batch", 3, FEATURES)]
    yield "lstm_cell", Cell(nn.LSTMCell), [row, ("batch", UNITS), ("batch", UNITS)]
    yield "gru_cell", Cell(nn.GRUCell), [(1, FEATURES), (1, UNITS)]


def export(path, model, shapes, dynamo):
    if dynamo:  # which cannot leave the number of steps open
        shapes = [[1 if n == "time" else n for n in shape] for shape in shapes]
    examples = [torch.randn([2 if isinstance(n, str) else n for n in shape]) for shape in shapes]
    names = ["x", "h0", "c0"][: len(shapes)]
    axes = [{i: n for i, n in enumerate(shape) if isinstance(n, str)} for shape in shapes]
    if dynamo:
        options = {"dynamic_shapes": axes, "external_data": "external" in path.name}
    else:
        options = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    outputs = ["y", "hn", "cn"][: len(shapes)]
    options |= {"input_names": names, "output_names": outputs, "verbose": False}
    torch.onnx.export(model.eval(), tuple(examples), path, dynamo=dynamo, **options)

    exported = onnx.load(path, load_external_data=False)
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the exporting machine
    path.write_bytes(exported.SerializeToString())


if __name__ == "__main__":
    torch.manual_seed(1)
    for name, model, shapes in models():
        export(FOLDER / f"{name}.script.onnx", model, shapes, dynamo=False)
        export(FOLDER / f"{name}.dynamo.onnx", model, shapes, dynamo=True)
