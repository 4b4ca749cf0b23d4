"""chunk, against slices of the whole stream."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest

from harness import run
from recordings import Message, decode, encode

WIDE = "--cpu-width 8 --blocks 3"


def cut(rng, data, sizes):
    pieces, at = [], 0
    while at < len(data):
        pieces.append(data[at : at + rng.choice(sizes)])
        at += len(pieces[-1])
    return pieces


def save(name, messages):
    Path(name).write_bytes(encode([Message(parts, 1, 0) for parts in messages]))


def chunks_of(data, size, overlap=0):
    """A chunk is made for as long as it has a byte that no earlier one had."""
    starts = range(0, len(data), size - overlap)
    return [data[at : at + size] for at in starts if at == 0 or at + overlap < len(data)]


@pytest.fixture
def millrace(backend):
    def millrace(arguments, status=0, text=b""):
        words = ["run", "--backend", backend, "--summary", "summary.json", *arguments.split()]
        done = run(*words, text=text)
        assert done.returncode == status, done.stderr.decode()
        return done

    return millrace


def outputs():
    return [message.parts for message in decode(Path("out").read_bytes())]


@pytest.mark.parametrize(
    ("size", "overlap", "total", "sizes", "options"),
    [
        (1, 0, 300, [0, 1, 7, 100], ""),
        (7, 6, 1000, [0, 1, 2, 7, 30, 300], WIDE),
        (64, 16, 9000, [16, 48, 64, 1024], ""),
        (100, 0, 100_000, [0, 1, 99, 100, 101, 70_001], WIDE),
        (1000, 333, 100_000, [1, 15, 667, 1000, 4099], ""),
        (4096, 3072, 100_000, [1, 16, 1024, 20_000], WIDE),
        (200_001, 70_000, 1_500_000, [5, 65_536, 150_000, 500_003], WIDE),
        (4096, 1024, 100, [30], ""),
    ],
)
def test_chunks_do_not_depend_on_how_the_stream_was_cut(
    millrace, size, overlap, total, sizes, options
):
    rng = np.random.default_rng(size)
    data = rng.bytes(total)
    save("in", [[piece] for piece in cut(rng, data, sizes)])
    millrace(f"--in record:in --stage chunk:{size},overlap={overlap} --out record:out {options}")
    assert outputs() == [[chunk] for chunk in chunks_of(data, size, overlap)]


def test_one_message_may_make_more_chunks_than_fit_in_a_lease(millrace):
    data = np.random.default_rng(5).bytes(1_200_000)
    done = millrace("--in raw:-,size=2MB --stage chunk:12 --lease 1ms --out raw:-", text=data)
    assert done.stdout == data


def test_each_source_is_its_own_stream_and_chunks_keep_the_other_parts(millrace):
    rng = np.random.default_rng(2)
    streams = {b"a": rng.bytes(5000), b"b": rng.bytes(7001)}
    for topic, data in streams.items():
        save(topic.decode(), [[topic, piece, b"end"] for piece in cut(rng, data, [3, 256, 1024])])
    millrace("--in record:a --in record:b --stage chunk:256,part=1 --out record:out")
    for topic, data in streams.items():
        expected = [[topic, chunk, b"end"] for chunk in chunks_of(data, 256)]
        assert [parts for parts in outputs() if parts[0] == topic] == expected


def test_a_last_chunk_that_cannot_keep_its_other_parts_is_a_loss(millrace):
    save("in", [[b"t" * 4097, b"abcdef"]])
    done = millrace("--in record:in --stage chunk:4,last=pad --out record:out", status=1)
    assert outputs() == [[b"t" * 4097, b"abcd"], [b"ef\0\0"]]
    assert b"lost 1: times that the last chunk left without its other parts" in done.stderr


@pytest.mark.parametrize(
    "stage", ["chunk:256,overlap=192", "spectrum:64,overlap=48,average=2", "channelise:64"]
)
def test_a_bound_holds_for_all_the_messages_of_one_input_together(millrace, stage):
    """Short inputs in pieces of a byte complete outputs from what was held."""
    rng = np.random.default_rng(6)
    save("in", [[piece] for piece in cut(rng, rng.bytes(1500), [1, 2, 3, 65, 129])])
    results = []
    for first in "", "--stage chunk:1":
        millrace(f"--in record:in {first} --stage {stage},format=ci8 --out record:out")
        results.append([parts[0] for parts in outputs()])
    kind = "i1" if stage.startswith("chunk") else "f4"
    whole, pieces = (np.frombuffer(b"".join(each), kind) for each in results)
    assert len(results[1]) == len(results[0]) > 10
    assert np.allclose(pieces, whole, atol=1e-5 * whole.max())


def test_one_chunk_stage_feeds_another_and_standard_input_is_read_as_bytes(millrace):
    data = np.random.default_rng(3).bytes(20_000)
    done = millrace("--stage chunk:48 --stage chunk:1KiB,overlap=24", text=data)
    assert done.stdout == b"".join(chunks_of(data, 1024, 24))


def test_a_later_stage_still_takes_an_untyped_stream_for_cf32(millrace):
    data = np.random.default_rng(4).standard_normal(1024, dtype=np.float32).tobytes()
    direct = millrace("--stage spectrum:64", text=data).stdout
    assert millrace("--stage chunk:512 --stage spectrum:64", text=data).stdout == direct != b""


@pytest.fixture
def samples():
    samples = np.arange(1, 1001, dtype="<i2")
    with wave.open("in.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return samples


@pytest.mark.parametrize(("last", "count", "left_over"), [("pad", 1024, 0), ("drop", 960, 40)])
def test_the_chunks_are_rows_of_the_same_type(millrace, samples, last, count, left_over):
    millrace(f"--in wav:in.wav --stage chunk:128,last={last} --out npy:out.npy")
    rows = np.load("out.npy")
    assert rows.dtype == samples.dtype
    assert rows.tolist() == np.pad(samples, (0, 24))[:count].reshape(-1, 64).tolist()
    assert json.loads(Path("summary.json").read_text())["stages"][0]["left_over"] == left_over


@pytest.mark.usefixtures("samples")
def test_a_short_last_chunk_never_passes_for_a_row(millrace):
    done = millrace("--in wav:in.wav --stage chunk:128 --out npy:out.npy", status=1)
    assert b"has 80 of its 128 bytes; where rows must be whole, give last=pad" in done.stderr


def test_a_stream_that_ends_inside_a_sample_is_a_loss(millrace):
    done = millrace("--stage chunk:16,format=f32", status=1, text=bytes(range(23)))
    assert done.stdout == bytes(range(20))
    assert b"ended inside a sample, with 3 bytes" in done.stderr


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("chunk", "write chunk:VALUE"),
        ("chunk:0", "size: 0 is not from 1"),
        ("chunk:1GiB", "is not from 1 to 134217728"),
        ("chunk:many", "'many' is not a size"),
        ("chunk:64,overlap=64", "overlap: 64 is not from 0 to 63"),
        ("chunk:63", "size: 63 is no whole number of i16 samples"),
        ("chunk:64,overlap=1", "overlap: 1 is no whole number of i16 samples"),
        ("chunk:64,format=f32", "the stream holds i16"),
        ("chunk:64,overlap=32 --stage fir:in.taps", "the chunks before it overlap"),
        ("chunk:64,overlap=32 --stage channelise:8", "the chunks before it overlap"),
        ("chunk:64,format=float", "'float' is not one of"),
    ],
)
def test_wrong_options_are_refused(millrace, spec, words):
    Path("in.taps").write_text("0.5\n0.5\n")
    assert words in millrace(f"--in wav:in.wav --stage {spec}", status=2).stderr.decode()


@pytest.mark.parametrize("form", ["", ",format=cf32"])
@pytest.mark.parametrize("between", ["", "--stage chunk:128"])
def test_a_filter_refuses_chunks_that_overlap_whatever_is_known_of_them(millrace, form, between):
    Path("in").write_bytes(data := np.arange(64, dtype="c8").tobytes())
    Path("taps").write_text("1\n")
    chunks = f"--in raw:in{form} --stage chunk:64,overlap=32 {between}"
    millrace(f"{chunks} --out record:saved")
    for source in (chunks, "--in record:saved", f"--in record:saved --in raw:in{form}"):
        for stage in ("fir:taps", "channelise:8"):
            done = millrace(f"{source} --stage {stage}", status=2)
            assert b"the chunks before it overlap" in done.stderr
    assert len(millrace(f"{chunks} --stage spectrum:64 --out raw:-").stdout) == 64 * 4
    output = millrace(f"--in raw:in{form} --stage chunk:64 {between} --stage fir:taps").stdout
    assert np.allclose(np.frombuffer(output, "c8"), np.frombuffer(data, "c8"), atol=1e-3)
