"""fir, spectrum and the raw ports, against scipy and numpy in float64."""

import json
import re
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
import scipy.signal
import zmq

from harness import PATIENCE_S, run

THROUGH = "--in pull:ipc://in,bind --out push:ipc://out,bind"
WIDE = "--cpu-width 4 --blocks 3"
REAL_FORMATS = ["f32", "f64", "i8", "i16", "i32", "u8", "u16", "u32"]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def noise(rng, count, form="cf32"):
    """Returns the bytes of a stream, and the samples that they stand for."""
    is_complex, letter, bits = form[0] == "c", form.lstrip("c")[0], int(form.lstrip("cfiu"))
    kind, size = f"<{letter}{bits // 8}", count * (1 + is_complex)
    if letter == "f":
        values = rng.standard_normal(size, dtype=kind)
        samples = values.astype(np.float64)
    else:
        values = rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, size, kind, endpoint=True)
        middle = 127.5 if form == "cu8" else 2 ** (bits - 1) * (letter == "u")
        samples = (values.astype(np.float64) - middle) / 2 ** (bits - 1)
    return values.tobytes(), samples.view(np.complex128) if is_complex else samples


def save_taps(rng, count, *, is_complex=False):
    """Random taps weigh the oldest sample as much as the newest, so none is lost unseen."""
    taps = rng.standard_normal(count) + (1j * rng.standard_normal(count) if is_complex else 0)
    np.savetxt("taps", taps)
    return taps


def cut(rng, data):
    """Starts with the awkward sizes, so that they come at every length of stream."""
    sizes = [0, 1, 1, 2, 3, 7, 8, 19, 500, 4099, 32768, 70_001, 700_003]
    pieces, at = [], 0
    while at < len(data):
        size = sizes[len(pieces)] if len(pieces) < len(sizes) else rng.choice(sizes)
        pieces.append(data[at : at + size])
        at += size
    return pieces


def spectra(samples, size, window="hann", average=1):
    weights = scipy.signal.get_window("boxcar" if window == "rect" else window, size)
    frames = samples[: len(samples) // size * size].reshape(-1, size)
    powers = np.abs(np.fft.fft(frames * weights) / weights.sum()) ** 2
    return np.array([powers[i : i + average].mean(axis=0) for i in range(0, len(powers), average)])


def assert_close(data, expected):
    got = np.frombuffer(data, "<c8" if np.iscomplexobj(expected) else "<f4")
    assert got.size == expected.size > 0
    assert np.abs(got - expected.ravel()).max() < 3e-6 * np.abs(expected).max()


def exchange(millrace, peer, messages, expected, status=0, last=0):
    """Sends the messages, and returns the outputs, of which the `last` come only at the end."""
    sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=0, alone=True)
    receiver = peer(zmq.PULL, connect="ipc://out")
    for message in messages:
        sender.send_multipart(message)
    outputs, missing = [], expected[: len(expected) - last].size * expected.itemsize // 2
    while missing > 0:
        outputs.append(receiver.recv_multipart())
        missing -= max(map(len, outputs[-1]))
    sender.context.destroy(linger=-1)  # no output so far shows that the last messages have left
    millrace.process.send_signal(SIGINT)
    outputs += [receiver.recv_multipart() for _ in range(last)]
    millrace.wait(status, outputs=len(outputs))
    return outputs


@pytest.mark.parametrize(
    ("form", "count", "is_complex", "decimate", "options"),
    [
        ("cf32", 1024, False, 1, WIDE),
        ("cf32", 1, True, 1, ""),
        ("f32", 33, False, 3, WIDE),
        ("f32", 300, True, 5000, ""),
        ("ci16", 5001, True, 7, WIDE),
        ("ci8", 100, False, 1, ",fft=64"),
        ("cu8", 513, False, 10, ",fft=16384"),
    ],
)
def test_fir_equals_lfilter_however_the_stream_is_cut(
    start, peer, rng, form, count, is_complex, decimate, options
):
    taps = save_taps(rng, count, is_complex=is_complex)
    data, samples = noise(rng, 450_000, form)
    expected = scipy.signal.lfilter(taps, 1, samples)[::decimate]
    options = options if options.startswith(",") else f" {options}"
    millrace = start(f"{THROUGH} --stage fir:taps,format={form},decimate={decimate}{options}")
    outputs = exchange(millrace, peer, [[piece] for piece in cut(rng, data)], expected)
    assert_close(b"".join(part for (part,) in outputs), expected)


@pytest.mark.parametrize(
    ("form", "size", "window", "average", "options"),
    [
        ("cf32", 4096, "hann", 16, WIDE),
        ("ci16", 64, "rect", 3, WIDE),
        ("f32", 512, "hamming", 100, ""),
        ("cu8", 16384, "blackmanharris", 1, WIDE),
        ("ci8", 2048, "blackman", 2, ""),
    ],
)
def test_spectrum_equals_numpy_however_the_stream_is_cut(
    start, peer, rng, form, size, window, average, options
):
    data, samples = noise(rng, 800_000, form)
    expected = spectra(samples, size, window, average)
    stage = f"spectrum:{size},format={form},window={window},average={average}"
    millrace = start(f"{THROUGH} --stage {stage} {options}")
    messages = [[piece] for piece in cut(rng, data)]
    outputs = exchange(millrace, peer, messages, expected, last=len(samples) // size % average > 0)
    assert len(outputs) == len(expected)
    assert_close(b"".join(part for (part,) in outputs), expected)


def test_a_tone_shows_its_power_in_its_bin_and_a_partial_frame_is_counted(start):
    tone = 3 * np.exp(-2j * np.pi * 10 / 256 * np.arange(2 * 256 - 1))
    millrace = start("--in raw:- --stage spectrum:256,shift --out raw:-")
    summary = millrace.finish(tone.astype("<c8").tobytes())
    assert summary["stages"][0]["left_over"] == 255
    expected = np.zeros(256)
    expected[128 - 11 : 128 - 8] = [9 / 4, 9, 9 / 4]
    assert_close(millrace.output, expected)


def through(start, data, size, stages):
    """Returns the summary, and the output."""
    Path("in").write_bytes(data)
    millrace = start(f"--in raw:in,size={size} {stages} --out raw:-")
    assert millrace.process.wait(PATIENCE_S) == 0
    return json.loads(Path("summary.json").read_text()), millrace.output


@pytest.mark.parametrize("form", REAL_FORMATS + [f"c{form}" for form in REAL_FORMATS])
def test_every_type_of_sample_is_read_and_goes_down_the_chain(start, rng, form):
    """Messages of 7 bytes end at every place within a sample."""
    taps = save_taps(rng, 5)
    data, samples = noise(rng, 128, form)
    _, output = through(start, data, 7, f"--stage fir:taps,format={form} --stage spectrum:64")
    assert_close(output, spectra(scipy.signal.lfilter(taps, 1, samples), 64))


DOUBLER = """
#define MR_STAGE_SETUP
#define MR_STAGE_GROWTH 2
#include <millrace/stage.h>
MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_buffer out = mr_rewrite(call, 2 * mr_input(call).size);
    for (uint64_t i = 0; i < out.size / 8; i++)
        ((double *)out.data)[i] = ((const float *)mr_input(call).data)[i];
    return MR_PASS;
}
#ifndef __CUDACC__
static int mr_stage_setup(struct mr_setup *setup, struct mr_stage_options *options)
{
    (void)options;
    setup->note(setup, "before");
    uint32_t element = setup->input(setup).element;
    setup->note(setup, "given %s", mr_element_name(element));
    if (element != MR_F32)
        return setup->fail(setup, "it takes f32");
    setup->output.element = MR_F64;
    return 0;
}
#endif
"""


def test_a_custom_stage_reads_the_type_and_declares_its_own(start, rng):
    Path("taps").write_text("1\n")
    Path("doubler.c").write_text(DOUBLER)
    data, samples = noise(rng, 64, "f32")
    stages = "--stage fir:taps,format=f32 --stage custom:doubler.c --stage spectrum:64"
    millrace = start(f"{stages} --in raw:- --out raw:-")
    millrace.finish(data)
    assert_close(millrace.output, spectra(samples, 64))
    assert re.findall("doubler.c: (before|given.*)", millrace.notes) == ["before", "given f32"]


@pytest.mark.parametrize(("size", "options"), [(1000, ""), (1 << 26, ""), (100_000, WIDE)])
def test_a_long_average_does_not_drift(start, size, options):
    """Equal terms round the same way each time, so their errors add up."""
    frame = np.exp(2j * np.pi * 0.123 * np.arange(64)).astype("<c8")
    average = 2000 if options else 65536
    data = np.tile(frame, average * 3 // 2).tobytes()
    _, output = through(start, data, size, f"--stage spectrum:64,average={average} {options}")
    assert_close(output, np.tile(spectra(frame.astype(complex), 64), 2))


def test_an_unfinished_average_is_scaled_by_its_own_frames(start, rng):
    data, samples = noise(rng, 19 * 128 + 5)
    summary, output = through(start, data, 999, "--stage spectrum:128,average=16")
    assert_close(output, spectra(samples, 128, average=16))
    assert summary["stages"][0]["left_over"] == 5


def test_an_unfinished_average_with_too_many_parts_is_counted(start, peer, rng):
    data, samples = noise(rng, 3 * 64)
    millrace = start(f"{THROUGH} --stage spectrum:64,average=2")
    exchange(millrace, peer, [[b"part"] * 4 + [data]], spectra(samples[:128], 64, average=2))
    assert json.loads(Path("summary.json").read_text())["stages"][0]["left_over"] == 64


@pytest.mark.parametrize("stage", ["fir:taps", "spectrum:64"])
def test_a_stream_that_ends_inside_a_sample_is_a_loss(stage):
    Path("taps").write_text("1\n")
    done = run_stage(stage, bytes(64 * 8 + 7))
    assert done.returncode == 1 and b"inside a sample, with 7 bytes" in done.stderr
    assert len(done.stdout) == (512 if stage == "fir:taps" else 256)


@pytest.mark.parametrize(
    ("form", "count", "decimate", "options"),
    [("f32", 3, 1, ""), ("cf32", 101, 3, ",fft=64"), ("cf32", 700, 1, f" {WIDE}")],
)
def test_a_nan_or_an_infinity_spoils_what_it_does_in_lfilter(
    start, rng, form, count, decimate, options
):
    taps = save_taps(rng, count)
    _, samples = noise(rng, 12_000, form)
    samples[[0, 2045, 4999, 9000, 11_999]] = [np.nan, np.inf, np.nan, -np.inf, np.nan]
    kind = "<f4" if form == "f32" else "<c8"
    stage = f"--stage fir:taps,format={form},decimate={decimate}{options}"
    _, output = through(start, samples.astype(kind).tobytes(), 20_000, stage)
    got, expected = np.frombuffer(output, kind), scipy.signal.lfilter(taps, 1, samples)[::decimate]
    is_sound = np.isfinite(expected)
    assert np.array_equal(np.isfinite(got), is_sound)
    assert_close(got[is_sound].tobytes(), expected[is_sound])


def test_fir_and_spectrum_chain_on_one_part_after_a_header(start, peer, rng):
    taps = save_taps(rng, 65)
    data, samples = noise(rng, 300_000)
    expected = spectra(scipy.signal.lfilter(taps, 1, samples)[::2], 1024, average=4)
    stages = "--stage fir:taps,decimate=2,part=1,skip=5 --stage spectrum:1024,average=4,part=1"
    millrace = start(f"{THROUGH} {stages} {WIDE}")
    messages = [[b"topic", b"head:" + piece, b"tail"] for piece in cut(rng, data)]
    outputs = exchange(millrace, peer, [[b"topic", b"cut"], *messages], expected, status=1, last=1)
    assert "shorter than the header" in millrace.notes
    assert {(first, last) for first, _, last in outputs} == {(b"topic", b"tail")}
    assert_close(b"".join(part for _, part, _ in outputs), expected)


def test_a_message_of_100_mb_goes_through_both_stages(start, rng):
    taps = save_taps(rng, 8)
    data, samples = noise(rng, 12_600_000)
    Path("in").write_bytes(data)
    expected = spectra(scipy.signal.lfilter(taps, 1, samples), 8192, average=16)
    stages = "--stage fir:taps --stage spectrum:8192,average=16"
    millrace = start(f"--in raw:in,size=100000001 {stages} --out raw:out --blocks 3")
    assert millrace.wait(outputs=len(expected))["passed"] == 2
    assert_close(Path("out").read_bytes(), expected)


def test_each_source_is_a_stream_of_its_own(start, peer, rng):
    taps = save_taps(rng, 200)
    streams = {name: noise(rng, 50_000) for name in (b"a", b"b")}
    millrace = start(
        "--in pull:ipc://a,bind --in pull:ipc://b,bind --stage fir:taps --out push:ipc://out,bind"
    )
    senders = {name: peer(zmq.PUSH, connect=b"ipc://" + name) for name in streams}
    for at in range(0, 400_000, 10_001):
        for name, (data, _) in streams.items():
            senders[name].send_multipart([name, data[at : at + 10_001]])
    receiver = peer(zmq.PULL, connect="ipc://out")
    outputs = [receiver.recv_multipart() for _ in range(80)]
    millrace.finish(signal=SIGINT)
    for name, (_, samples) in streams.items():
        own = b"".join(part for topic, part in outputs if topic == name)
        assert_close(own, scipy.signal.lfilter(taps, 1, samples))


def tag_header(offset, tags=0):
    return b"\xf0\x5f\x01" + offset.to_bytes(8, "little") + tags.to_bytes(8, "little")


def test_a_gnu_radio_tag_header_is_named(start):
    millrace = start("--in raw:- --stage spectrum:64 --out raw:-")
    millrace.feed(tag_header(4096) + bytes(512))
    millrace.process.stdin.close()
    assert millrace.wait(status=1)["failed"] == 1
    assert "GNU Radio tag header" in millrace.notes and "skip=19" in millrace.notes


def test_a_tag_header_is_skipped_unless_it_holds_tags(start, peer, rng):
    data, samples = noise(rng, 8192)
    expected = spectra(samples, 128)
    messages = [[tag_header(at // 8) + data[at : at + 8000]] for at in range(0, len(data), 8000)]
    messages.insert(3, [tag_header(3000, tags=1) + bytes(999)])
    millrace = start(f"{THROUGH} --stage spectrum:128,skip=19")
    outputs = exchange(millrace, peer, messages, expected, status=1)
    assert "holds tags" in millrace.notes
    assert_close(b"".join(part for (part,) in outputs), expected)


@pytest.mark.parametrize("size", [7, 3_000_000])
def test_raw_ports_cut_and_join_a_file_exactly(start, rng, size):
    data = rng.bytes(min(5000 * size, 7_000_000) + 3)
    Path("in").write_bytes(data)
    millrace = start(f"--in raw:in,size={size} --out raw:out --out lines:lines,verbatim")
    records = [data[at : at + size] + b"\n" for at in range(0, len(data), size)]
    assert millrace.wait()["accepted"] == len(records)
    is_same = Path("out").read_bytes() == data and Path("lines").read_bytes() == b"".join(records)
    assert is_same


# Options are read on the host, so the rest runs on the cpu whatever the back end.


def run_stage(stage, data=b"", source="raw:-"):
    return run(
        "run", "--backend", "cpu", "--in", source, "--stage", stage, "--out", "raw:-", text=data
    )


@pytest.mark.parametrize(
    ("stage", "source", "words"),
    [
        ("spectrum:1000", "raw:-", "1000 is not a power of two"),
        ("spectrum:64,average=0", "raw:-", "average: 0"),
        ("spectrum:64,skip=-1", "raw:-", "skip: -1"),
        ("fir:taps,decimate=0", "raw:-", "decimate: 0"),
        ("fir:taps,format=f16", "raw:-", "'f16' is not one of"),
        ("fir:taps,fft=32", "raw:-", "fft: 32"),
        ("fir:taps", "raw:-,size=0", "size: 0"),
    ],
)
def test_bad_options_are_named(stage, source, words):
    Path("taps").write_text("1\n")
    done = run_stage(stage, source=source)
    assert done.returncode == 2 and words in done.stderr.decode()
