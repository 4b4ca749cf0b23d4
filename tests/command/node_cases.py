"""The onnx package's own cases for each operator that the stage model: supports."""

import functools
import importlib
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as cases

MODULES = """abs add and_ argmax batch_normalization cast castlike celu clip concat constant
    constantofshape div dropout elu equal erf exp expand flatten gather gelu gemm greater
    greater_or_equal gru hardsigmoid hardswish identity isnan layernormalization leakyrelu less
    less_or_equal log logsoftmax lstm matmul max mean min mish mul neg not_ or_ pow prelu
    reciprocal reducel1 reducel2 reducemax reducemean reducemin reduceprod reducesum
    reducesumsquare relu reshape selu shape sigmoid slice softmax softplus softsign split sqrt
    squeeze sub sum tanh transpose unsqueeze where ai_onnx_ml.array_feature_extractor
    ai_onnx_ml.binarizer ai_onnx_ml.tree_ensemble"""
TYPES = ["float32", "float64", "int32", "int64"]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_one_input(case):
    """Returns its name, model, row and outputs; or None if it has a sequence or an empty row.

    The row is the first input of a type that a row may have, and the others become initializers.
    If there is no such input, the model gets one that it does not use.
    """
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    if not all(isinstance(value, np.ndarray | np.generic) for value in inputs + outputs):
        return None
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    takes_rows, row = model.graph.node[0].op_type != "ConstantOfShape", None
    for port, value in zip(model.graph.input, inputs, strict=True):
        if row is None and takes_rows and value.dtype.name in TYPES:
            row = value
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
    if row is None:
        row = np.zeros(1, "float32")
        model.graph.input.append(onnx.helper.make_tensor_value_info("unused", 1, [1]))
    if not all(value.size for value in [row, *outputs]):
        return None
    named = dict(zip((port.name for port in model.graph.output), outputs, strict=True))
    return case.name.removeprefix("test_"), model.SerializeToString(), row, named


@functools.cache
def load():
    """Importing a module adds its cases to a list. To collect all of onnx's would take long."""
    with warnings.catch_warnings(action="ignore"):
        for name in MODULES.split():
            importlib.import_module(f"{cases.__name__}.{name}")
    whole = [case for case in cases._NodeTestCases if "_expanded" not in case.name]
    return list(filter(None, map(with_one_input, whole)))
