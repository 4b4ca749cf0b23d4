"""The stage model:, on its streams, updates and state. NumPy is the peer here."""

import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import zmq

from harness import free_endpoints
from model_kit import (
    assert_close,
    attempt,
    chain,
    forest,
    lstm,
    model,
    network,
    node,
    normal,
    refusal,
    score,
)

SMALL, small = network(1, 3, 8, 2)
ROWS = normal(2, 50, 3)
STAGE = "--stage model:model.onnx"


def save(content):
    Path("new.onnx").write_bytes(content)
    Path("new.onnx").rename("model.onnx")


def floats(data, width):
    return np.frombuffer(data, "float32").reshape(-1, width)


@pytest.fixture
def serve(start, peer):
    def serve(content, options=""):
        save(content)
        millrace = start(f"--serve router:ipc://a,bind,share_state {STAGE}{options}")
        return millrace, peer(zmq.DEALER, connect="ipc://a")

    return serve


def ask(client, rows):
    client.send(rows.tobytes())
    return np.frombuffer(client.recv(), "float32").reshape(len(rows), -1)


# ---- Results ----


def mixed_layers():
    """It has each kind of operation that a network needs, and tasks of each shape."""
    weights = {"w": normal(1, 20, 150) / 5, "v": normal(2, 150, 150) / 12, "g": normal(3, 150)}
    weights |= {"shape": [0, 2, 20], "order": [149, 3, 70, 3]}
    nodes = [
        node("Reshape", "x shape", "halves"),
        node("MatMul", "halves w", "wide"),
        node("LayerNormalization", "wide g g", "norm"),
        node("MatMul", "norm v", "inner"),
        node("Tanh", "inner", "bent"),
        node("Add", "wide bent", "sum"),
        node("Softmax", "sum", "shares"),
        node("Mul", "shares norm", "product"),
        node("Gather", "product order", "y", axis=2),
    ]

    def function(x):
        wide = x.reshape(-1, 2, 20).astype(float) @ weights["w"]
        norm = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
        norm = norm * weights["g"] + weights["g"]
        powers = np.exp(wide + np.tanh(norm @ weights["v"]))
        return (powers / powers.sum(2, keepdims=True) * norm)[..., weights["order"]]

    return model(nodes, ["batch", 40], weights), function


KINDS = {
    "network": lambda: network(1, 40, 530, 33, 3),
    "wide": lambda: network(1, 40, 1030, 70, 3),  # more inputs than a task takes at once
    "shared_places": lambda: network(1, 40, 6200, 2),  # too many values for a row to be on chip
    "layers": mixed_layers,
    "forest": lambda: forest(1, 2100, 1, 40),
    "lstm": lambda: lstm(1, 40, 70),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_has_the_same_bits_however_it_is_run(backend, serve, kind):
    content, function = KINDS[kind]()
    rows = normal(3, 102, 40)
    scores = score(backend, content, rows, settings="--blocks 1")
    assert_close(scores, function(rows))
    for messages, settings in (2, "--blocks 3"), (1, "--cpu-width 4 --blocks 1"):
        again = score(backend, content, rows.reshape(messages, -1), settings=settings)
        assert again.tobytes() == scores.tobytes()
    millrace, client = serve(content, " --blocks 3 --cpu-width 4")
    for i in range(3):
        assert ask(client, rows[i : i + 1]).tobytes() == scores[i].tobytes()
    millrace.finish(signal=signal.SIGINT)


def test_a_missing_value_takes_its_own_branch(backend):
    content, function = forest(2, 20, 4, 3)
    rows = np.where(normal(5, *ROWS.shape) > 0.5, np.float32("nan"), ROWS)
    assert_close(score(backend, content, rows), function(rows))


def test_a_row_may_be_larger_than_a_tile(backend):
    content = model([node("Neg", "x", "n"), node("ReduceMax", "n", "y", axes=[1])], ["n", 150_000])
    rows = normal(1, 3, 150_000)
    assert_close(score(backend, content, rows), -rows.min(1))


def test_a_program_may_be_longer_than_a_fork(backend):
    expected = ROWS[:2].astype(float)
    for _ in range(150):
        expected = np.tanh(expected)
    assert_close(score(backend, chain(150), ROWS[:2]), expected)


def test_an_embedding_gives_nan_for_an_index_that_it_lacks(backend):
    table = normal(1, 5, 3)
    content = model([node("Gather", "table x", "y")], ["n", 2], {"table": table}, dtype="int64")
    scores = score(backend, content, np.array([[4, -5], [5, -6], [0, 1 << 62]]))
    lacking = [np.nan] * 3
    assert_close(scores, [table[4], table[0], lacking, lacking, table[0], lacking])


# ---- Streams ----


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "int8", "uint16", ">f4"])
def test_rows_are_of_the_streams_type(backend, dtype):
    rows = (ROWS * 9 + (40 if dtype.startswith("u") else 0)).astype(dtype)
    assert_close(score(backend, SMALL, rows), small(rows.astype(float)))


def test_a_flat_array_is_cut_into_rows(backend):
    rows = normal(1, 6000, 3).astype("float64")  # more than a block of samples
    assert_close(score(backend, SMALL, rows.ravel()).reshape(-1, 2), small(rows))


@pytest.mark.parametrize("source", ["", "--in raw:-", "--in raw:-,size=36"])
def test_raw_bytes_are_cut_into_rows(start, source):
    save(SMALL)
    millrace = start(f"{source} {STAGE}")
    millrace.finish(ROWS.tobytes())
    assert_close(floats(millrace.output, 2), small(ROWS))


def test_format_says_what_raw_bytes_hold(start):
    save(SMALL)
    millrace = start(f"{STAGE},format=f64 --out npy:scores.npy,rows")
    millrace.finish(ROWS.astype("float64").tobytes())
    assert_close(np.load("scores.npy"), small(ROWS))


def test_the_whole_rows_of_a_cut_stream_are_scored(start):
    save(SMALL)
    millrace = start(f"--in raw:-,size=36 {STAGE}")
    millrace.finish(ROWS.tobytes()[:-4], status=1)
    assert "its last row has 8 of its 12 bytes" in millrace.notes
    assert_close(floats(millrace.output, 2), small(ROWS[:-1]))


def test_tcp_is_cut_into_rows(start, peer):
    save(SMALL)
    address = free_endpoints(1)[0].removeprefix("tcp://")
    results = peer(zmq.PULL, bind="ipc://b")
    millrace = start(f"--in tcp:{address},bind {STAGE} --out push:ipc://b")
    host, number = address.split(":")
    data, scores = ROWS[:3].tobytes(), b""
    with socket.create_connection((host, int(number))) as sender:
        for piece in data[:17], data[17:28], data[28:]:  # each ends one more row
            sender.sendall(piece)
            scores += results.recv()
    millrace.finish(signal=signal.SIGINT)
    assert_close(floats(scores, 2), small(ROWS[:3]))


def test_a_stream_that_cannot_fit_is_refused_at_the_start(backend):
    said = refusal(backend, SMALL, normal(1, 6, 4))
    assert "the stream has rows of 4 numbers, and the model takes rows of 3" in said
    said = refusal(backend, SMALL, ROWS, ",format=f64")
    assert "f64" in said and "f32" in said
    done = attempt(backend, SMALL, ROWS, settings="--in raw:-,size=16")
    assert done.returncode == 2
    assert b"16 is no whole number of the first stage's rows, of 12 bytes" in done.stderr


def test_a_message_of_the_wrong_size_fails_alone(start, peer):
    save(SMALL)
    results = peer(zmq.PULL, bind="ipc://b")
    millrace = start(f"--in pull:ipc://a,bind {STAGE} --out push:ipc://b")
    sender = peer(zmq.PUSH, connect="ipc://a")
    for data in ROWS[0].tobytes(), bytes(13), b"", bytes(12 * 100 + 1), ROWS[1:3].tobytes():
        sender.send_multipart([b"topic", data])
    first, second = results.recv_multipart(), results.recv_multipart()
    assert millrace.finish(signal=signal.SIGINT, status=1)["failed"] == 3
    assert "it has 13 bytes, and the model takes one or more rows of 12 bytes" in millrace.notes
    assert first[0] == second[0] == b"topic"
    assert_close(floats(first[1] + second[1], 2), small(ROWS[:3]))


def test_models_can_follow_each_other(backend):
    content, function = network(2, 2, 4)
    Path("second.onnx").write_bytes(content)
    scores = score(backend, SMALL, ROWS, settings="--stage model:second.onnx")
    assert_close(scores, function(small(ROWS)))


# ---- State ----


def test_each_source_has_its_own_state(start, peer):
    content, function = lstm(1, 3, 5)
    save(content)
    servers = " ".join(f"--serve router:ipc://{name},bind,share_state" for name in "ab")
    millrace = start(f"{servers} {STAGE} --blocks 3")
    clients = [peer(zmq.DEALER, connect=f"ipc://{name}") for name in "ab"]
    sequences = ROWS.reshape(2, 25, 3)
    for step in range(25):
        for client, sequence in zip(clients, sequences, strict=True):
            client.send(sequence[step].tobytes())
    for client, sequence in zip(clients, sequences, strict=True):
        assert_close(floats(b"".join(client.recv() for _ in sequence), 5), function(sequence))
    millrace.process.send_signal(signal.SIGINT)
    millrace.wait(outputs=25)


def test_stateless_starts_each_row_afresh(backend):
    content, function = lstm(1, 3, 5)
    assert_close(score(backend, content, ROWS, ",stateless"), [function([row]) for row in ROWS])


# ---- Updates ----


def update(millrace, content, words):
    save(content)
    millrace.notes = ""
    millrace.process.send_signal(signal.SIGHUP)
    millrace.expect(words)


@pytest.mark.parametrize(
    "versions",
    [
        lambda: (network(1, 3, 8, 1), network(2, 3, 3000, 3, 1)),
        lambda: (forest(1, 3, 2, 3), forest(2, 200, 3, 3)),
    ],
    ids=["network", "forest"],
)
def test_each_message_sees_one_version(serve, versions):
    (old, old_function), (new, new_function) = versions()
    rows = normal(1, 70, 3)
    millrace, client = serve(old, " --blocks 3")
    save(new)
    millrace.process.send_signal(signal.SIGHUP)
    burst, newer = [rows[:1], rows, rows[:2], rows[:1]], 0
    while newer < len(burst):
        for message in burst:
            client.send(message.tobytes())
        for message in burst:
            scores = floats(client.recv(), 1)
            newer += newer > 0 or not np.allclose(scores, old_function(message), atol=1e-4)
            assert_close(scores, (new_function if newer else old_function)(message))
    millrace.finish(signal=signal.SIGINT)


def test_a_refused_update_leaves_the_old_model(serve):
    millrace, client = serve(SMALL)
    update(millrace, SMALL[:-40], "damaged or cut short")
    update(millrace, network(1, 6, 2)[0], "from rows of 12 bytes to rows of 24 takes a restart")
    assert_close(ask(client, ROWS), small(ROWS))
    millrace.finish(signal=signal.SIGINT)


def test_state_outlives_an_update_of_the_same_shape(serve):
    content, function = lstm(1, 3, 5)
    millrace, client = serve(content)
    first = ask(client, ROWS[:4])
    update(millrace, content, "updated")
    assert_close(np.vstack([first, ask(client, ROWS[4:8])]), function(ROWS[:8]))
    content, function = lstm(2, 3, 4)
    update(millrace, content, "updated")
    assert_close(ask(client, ROWS[:4]), function(ROWS[:4]))
    millrace.finish(signal=signal.SIGINT)
