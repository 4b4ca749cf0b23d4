"""The stage model:, with precision=bf16. The peers are NumPy, rounding alike, and ONNX Runtime."""

import signal
from pathlib import Path

import numpy as np
import pytest
import zmq

from model_kit import assert_close, forest, lstm, model, network, node, normal, refusal, score

BF16 = ",precision=bf16"
LARGEST = np.finfo("float32").max


def rounded(numbers):
    """To 8 bits, and a tie to the even one."""
    fraction, exponent = np.frexp(np.asarray(numbers, "float32").astype(float))
    return np.ldexp(np.rint(fraction * 256), exponent - 8)


def layers(*matrices):
    """Returns a model with ReLU between the products, and the same as a function."""
    nodes, last = [], len(matrices) - 1
    for i in range(len(matrices)):
        nodes += [node("Relu", f"s{i - 1}", f"r{i}")] if i else []
        nodes += [node("MatMul", f"{f'r{i}' if i else 'x'} w{i}", "y" if i == last else f"s{i}")]

    def function(x):
        for w in matrices:
            y = rounded(x) @ rounded(w)
            x = np.maximum(y, 0)
        return y

    weights = {f"w{i}": np.asarray(w, "float32") for i, w in enumerate(matrices)}
    return model(nodes, ["batch", len(matrices[0])], weights), function


def score_every_way(backend, content, rows):
    """In full tiles and what is left over, as lone rows, and in a tile that blocks share."""
    whole = score(backend, content, rows.reshape(1, -1), BF16, "--blocks 1").reshape(len(rows), -1)
    for count in 1, 11:
        settings = "--blocks 3 --cpu-width 4"
        again = score(backend, content, rows[:count].reshape(1, -1), BF16, settings)
        assert again.tobytes() == whole[:count].tobytes()
    return whole


@pytest.mark.parametrize(("inputs", "columns"), [(3, 131), (45, 290), (531, 35)])
def test_a_layer_rounds_its_operands_and_nothing_else(backend, inputs, columns):
    w, bias, rows = normal(1, inputs, columns), normal(2, columns), normal(3, 64 + 37, inputs)
    content = model([node("Gemm", "x w b", "y")], ["n", inputs], {"w": w, "b": bias})
    assert_close(score_every_way(backend, content, rows), rounded(rows) @ rounded(w) + bias)


def test_each_layer_rounds_its_inputs_with_ties_to_even(backend):
    """Sums of these integers are exact in any order, and many have more than 8 bits."""
    random = np.random.default_rng(1)
    shapes = (21, 150), (150, 33), (33, 3)
    content, function = layers(*(random.integers(-3, 4, shape) for shape in shapes))
    rows = random.integers(-300, 300, (64 + 5, 21)).astype("float32")
    np.testing.assert_array_equal(score_every_way(backend, content, rows), function(rows))


def test_the_vectors_of_a_row_share_the_weights_and_keep_their_residual(backend):
    w, rows = normal(1, 130, 130) / 11, normal(2, 33, 2, 130)
    nodes = [node("MatMul", "x w", "s"), node("Tanh", "s", "t"), node("Add", "x t", "y")]
    scores = score_every_way(backend, model(nodes, ["n", 2, 130], {"w": w}), rows)
    assert_close(scores, rows + np.tanh(rounded(rows) @ rounded(w)))


def test_the_whole_range_of_floats_is_kept_and_a_bad_row_spoils_no_other(backend):
    scales = np.array([1e-30, 1e-9, 1, 1e6, 1e30], "float32")
    content, function = layers(normal(1, 5, 130) / scales[:, None])
    rows = normal(2, 40, 5) * scales
    rows[0, 4], rows[2, 4], rows[4, 0], rows[6, 1] = LARGEST, -LARGEST, np.nan, np.inf
    scores, expected = score_every_way(backend, content, rows), function(rows)
    assert np.isfinite(scores[:4]).all()
    for got, wanted in zip(scores, expected, strict=True):
        assert_close(got[None], wanted)


def window_of_gru():
    """Its steps share their weights."""
    weights = {"w": normal(1, 1, 120, 35) / 6, "r": normal(2, 1, 120, 40) / 6}
    nodes = [node("Transpose", "x", "steps", perm=[1, 0, 2])]
    nodes += [node("GRU", "steps w r", "all y", hidden_size=40)]
    return model(nodes, ["batch", 3, 35], weights)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: network(1, 40, 140, 70, 3)[0], (37, 40)),
        (lambda: lstm(1, 5, 36)[0], (20, 1, 5)),
        (window_of_gru, (9, 3, 35)),
    ],
    ids=["network", "lstm", "gru"],
)
def test_results_are_within_a_hundredth_of_onnx_runtimes_largest(backend, make, shape):
    onnxruntime = pytest.importorskip("onnxruntime")
    content, rows = make(), normal(4, *shape)
    (expected,) = onnxruntime.InferenceSession(content).run(None, {"x": rows})
    error = np.abs(score(backend, content, rows, BF16).ravel() - expected.ravel()).max()
    assert 1e-4 < error / np.abs(expected).max() < 1e-2


def test_f32_is_the_default(backend):
    content, rows = network(1, 3, 8, 2)[0], normal(1, 5, 3)
    named = score(backend, content, rows, ",precision=f32")
    assert named.tobytes() == score(backend, content, rows).tobytes()


@pytest.mark.parametrize(
    ("content", "option", "words"),
    [
        (layers(normal(1, 3, 2))[0], ",precision=f16", "f32|bf16"),
        (forest(1, 2, 2, 3)[0], BF16, "the model has none; leave the option out"),
        (layers([[1], [-3e38], [1]])[0], BF16, "the weight -3e+38 is too large for bf16"),
    ],
    ids=["value", "trees", "weight"],
)
def test_what_it_cannot_apply_to_is_refused(backend, content, option, words):
    said = refusal(backend, content, normal(1, 2, 3), option)
    assert "precision" in said and words in said


def test_an_update_keeps_the_precision(start, peer):
    rows, path = normal(1, 5, 3), Path("model.onnx")
    path.write_bytes(layers(normal(2, 3, 2))[0])
    millrace = start(f"--serve router:ipc://a,bind --stage model:{path}{BF16}")
    client = peer(zmq.DEALER, connect="ipc://a")
    new, function = layers(normal(3, 3, 2))
    for content, words in (new, "updated"), (forest(1, 2, 2, 3)[0], "the model has none"):
        path.write_bytes(content)
        millrace.process.send_signal(signal.SIGHUP)
        millrace.expect(words)
        client.send(rows.tobytes())
        assert_close(np.frombuffer(client.recv(), "float32").reshape(5, 2), function(rows))
    millrace.finish(signal=signal.SIGINT)
