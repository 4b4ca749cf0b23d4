"""Fills the folder that it is given with small, sound models for fuzz_model to start from."""

import sys
from pathlib import Path

COMMAND_TESTS = Path(__file__).parent / "../command"
MOST_BYTES = 4096


def of_ai_onnx_ml():
    from model_kit import model, node, normal, port, trees

    lists = trees(1, 2, 2, 3)[0]
    votes = {name.replace("target", "class"): each for name, each in lists.items()}
    line = {"coefficients": normal(1, 9).tolist(), "intercepts": [0.5, 1.0, 2.0]}
    three = {"classlabels_int64s": [4, 5, 6], "post_transform": "SOFTMAX"}
    prepared = [
        node("ml.Imputer", "x", "a", imputed_value_floats=[1.0]),
        node("ml.Scaler", "a", "b", offset=[1.0, 2.0, 3.0], scale=[2.0]),
        node("ml.Normalizer", "b", "c", norm="L2"),
    ]
    for last in (
        node("ml.LinearRegressor", "c", "y", targets=3, **line),
        node("ml.TreeEnsembleRegressor", "c", "y", n_targets=2, **lists),
    ):
        yield model([*prepared, last], ["n", 3])
    for operator, attributes in (
        ("LinearClassifier", line | {"classlabels_ints": [4, 5, 6]}),
        ("TreeEnsembleClassifier", votes | {"classlabels_int64s": [0, 1], "base_values": [1.0]}),
        ("TreeEnsembleClassifier", votes | three | {"class_ids": [0, 1, 2, 0, 1, 1, 1, 1]}),
    ):
        for output in port("y", None), port("label", None, "int64"):
            yield model(
                [node(f"ml.{operator}", "x", "label y", **attributes)], [2, 3], outputs=[output]
            )


def seeds():
    import node_cases

    yield from of_ai_onnx_ml()
    yield from (path.read_bytes() for path in sorted(COMMAND_TESTS.glob("torch_models/*.onnx")))
    yield from (content for _, content, _, _ in node_cases.load() if len(content) < MOST_BYTES)


if __name__ == "__main__":
    sys.path.append(str(COMMAND_TESTS))
    for number, content in enumerate(seeds()):
        Path(sys.argv[1], f"{number}.onnx").write_bytes(content)
