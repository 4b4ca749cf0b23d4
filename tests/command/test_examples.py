"""The stages in examples/stages, against zlib, numpy and plain Python."""

import shutil
import struct
import zlib
from collections import defaultdict
from pathlib import Path
from signal import SIGHUP, SIGINT

import numpy as np
import pytest
import zmq

from harness import EXAMPLES, join, split


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def serve(start, peer):
    """Runs an example between two sockets, and returns the run, a sender and a receiver."""

    def serve(name, options=""):
        shutil.copy(EXAMPLES / name, name)
        ports = "--in pull:ipc://in,bind --out push:ipc://out"
        receiver = peer(zmq.PULL, bind="ipc://out")
        millrace = start(f"{ports} --cpu-width 4 --stage custom:{name}{options}")
        return millrace, peer(zmq.PUSH, connect="ipc://in"), receiver

    return serve


def test_checksum_agrees_with_zlib(start, rng):
    shutil.copy(EXAMPLES / "checksum.c", ".")
    lines = [rng.bytes(size).replace(b"\n", b" ") for size in [*range(70), 5553, 65521]]
    lines.append(b"\xff" * 1_000_000)
    millrace = start("--cpu-width 4 --stage custom:checksum.c")
    millrace.finish(join(lines))
    assert split(millrace.output) == [b"%08x" % zlib.adler32(line) for line in lines]


def test_oscillator_carries_its_phase_from_message_to_message(start, rng):
    shutil.copy(EXAMPLES / "oscillator.c", ".")
    samples = rng.normal(size=400_000).astype(np.float32).view(np.complex64)
    millrace = start("--cpu-width 4 --blocks 2 --stage custom:oscillator.c,cycles=-0.1234567")
    for at in range(0, samples.nbytes, 40_001):
        millrace.feed(samples.tobytes()[at : at + 40_001])
    summary = millrace.finish()
    wanted = samples * np.exp(-2j * np.pi * 0.1234567 * np.arange(len(samples)))
    np.testing.assert_allclose(np.frombuffer(millrace.output, np.complex64), wanted, atol=1e-5)
    assert summary["accepted"] > 1 and summary["stages"][0]["counters"] == {"samples": 200_000}


def test_moving_average_keeps_symbols_apart(start, peer, rng):
    shutil.copy(EXAMPLES / "moving_average.c", ".")
    feed = peer(zmq.XPUB, bind="ipc://feed", sndhwm=0)
    millrace = start(
        "--in sub:ipc://feed --stage custom:moving_average.c,window=7"
        " --out pub:ipc://out,bind,subscribers=1,full=block"
    )
    subscriber = peer(zmq.SUB, connect="ipc://out", rcvhwm=0, subscribe=b"")
    assert feed.recv() == b"\1"

    symbols = [b"A", b"AB", b"BA", b"EIGHT.US", b"EIGHT.UK"]
    ticks = [(symbols[rng.integers(len(symbols))], rng.uniform(1, 500)) for _ in range(900)]
    feed.send_multipart([b"A", b"short"])
    for symbol, price in ticks:
        feed.send_multipart([symbol, struct.pack("d", price)])

    history = defaultdict(list)
    for symbol, price in ticks:
        history[symbol].append(price)
        topic, mean = subscriber.recv_multipart()
        assert topic == symbol
        assert struct.unpack("d", mean)[0] == pytest.approx(np.mean(history[symbol][-7:]))
    assert millrace.finish(signal=SIGINT, status=1)["failed"] == 1
    assert "a tick is" in millrace.notes


def test_dark_frame_cleans_images_and_passes_headers(serve, rng):
    dark = rng.integers(90, 110, (195, 487), dtype=np.uint16)
    dark.tofile("dark.u16")
    millrace, sender, receiver = serve("dark_frame.c", ",dark=dark.u16,threshold=12")

    def through(parts):
        sender.send_multipart(parts)
        return receiver.recv_multipart()

    def image(number, pixels):
        header = b'{"frame":%d,"htype":"dimage-1.0"}' % number
        return [header, b'{"shape":[487,195]}', pixels.astype(np.uint16).tobytes(), b'{"time":1}']

    for config in ([b"{}"], [b"{}", dark.tobytes(), b"{}"]):
        series_start = [b'{"htype":"dheader-1.0"}', *config]
        assert through(series_start) == series_start
    for number in range(4):
        raw = rng.integers(70, 150, dark.shape)
        raw[number, :2] = 0, 65535
        signal = raw - dark
        assert through(image(number, raw)) == image(number, np.where(signal < 12, 0, signal))
    sender.send_multipart(image(4, dark[1:]))
    series_end = [b'{"htype":"dseries_end-1.0"}']
    assert through(series_end) == series_end
    assert millrace.finish(signal=SIGINT, status=1)["failed"] == 1
    assert "differ in size" in millrace.notes


def test_score_follows_its_weights_file(serve, rng):
    def train():
        network = [rng.normal(0, 0.3, shape).astype("f4") for shape in ((16, 32), 32, 32, 1)]
        Path("weights").write_bytes(b"".join(layer.tobytes() for layer in network))
        return network

    def check(hidden, hidden_bias, output, output_bias):
        features = rng.normal(size=(50, 16)).astype("f4")
        for row in features:
            sender.send(row.tobytes())
        scores = np.frombuffer(b"".join(receiver.recv() for _ in features), "f4")
        logits = np.maximum(features.astype("f8") @ hidden + hidden_bias, 0) @ output + output_bias
        np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-5)

    first = train()
    millrace, sender, receiver = serve("score.c", ",weights=weights")
    check(*first)

    second = train()
    millrace.process.send_signal(SIGHUP)
    millrace.expect(": updated")
    check(*second)

    Path("weights").write_bytes(b"cut short")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("the weights must be")
    check(*second)
    assert millrace.finish(signal=SIGINT)["passed"] == 150


def energy(code):
    signs = np.array([1 if code >> bit & 1 else -1 for bit in range(64)])
    return int(np.sum(np.correlate(signs, signs, "full")[64:] ** 2))


def variation(code, n):
    hashed = n * 0x9E3779B97F4A7C15
    for i in range(6):
        code ^= 1 << (hashed >> (58 - 6 * i) & 63)
    return code


def test_search_finds_the_best_variation(serve):
    millrace, sender, receiver = serve("search.c")
    code = 0
    for tries in (1, 255, 256, 1000, 10_000):
        sender.send(struct.pack("QQ", code, tries))
        code = min((variation(code, n) for n in range(tries)), key=energy)
        assert struct.unpack("QQ", receiver.recv()) == (code, energy(code))
    millrace.finish(signal=SIGINT)
