"""Tuning, resampling, channelise and long or overlapping spectra, against scipy in float64."""

import json
import subprocess
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.signal

from harness import PATIENCE_S, run
from recordings import encode
from test_signal import (
    THROUGH,
    assert_close,
    cut,
    exchange,
    noise,
    run_stage,
    save_taps,
    spectra,
    tag_header,
)

WIDE = "--cpu-width 2 --blocks 3"
SOURCE = Path(__file__).parent / "../.."


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def process(start, data, size, stage):
    """Returns the samples left over, and the array, whose type and shape come from the stage."""
    Path("in").write_bytes(data)
    millrace = start(f"--in raw:in,size={size} --out npy:out.npy,overwrite --stage {stage}")
    assert millrace.process.wait(PATIENCE_S) == 0
    return json.loads(Path("summary.json").read_text())["stages"][0]["left_over"], np.load(
        "out.npy"
    )


def assert_equal(got, expected):
    assert got.shape == expected.shape and np.iscomplexobj(got) == np.iscomplexobj(expected)
    assert_close(got.tobytes(), expected)


def shifted(samples, cycles):
    return samples * np.exp(2j * np.pi * cycles * np.arange(len(samples))) if cycles else samples


@pytest.mark.parametrize(
    ("form", "count", "up", "down", "cycles", "size", "options"),
    [
        ("cu8", 101, 1, 10, -0.125, 4099, ",rate=2.4e6,shift=-300e3"),
        ("f32", 300, 1, 1, 0.1234567, 333, ",shift=0.1234567,fft=64"),
        ("f32", 961, 3, 16, 0, 20_001, f" {WIDE}"),
        ("ci16", 3000, 147, 160, 0.5, 7, ",shift=0.5"),
        ("cf32", 250, 4, 2, -0.01, 50_001, ",shift=-0.01,fft=64"),
        ("i8", 5, 7, 1, 0, 1, ""),
    ],
)
def test_fir_equals_a_mixer_and_upfirdn(start, rng, form, count, up, down, cycles, size, options):
    taps = save_taps(rng, count, is_complex=form == "cf32")
    data, samples = noise(rng, min(300 * size, 20_011), form)
    stage = f"fir:taps,format={form},interpolate={up},decimate={down}{options}"
    wanted = -(-len(samples) * up // down)
    expected = scipy.signal.upfirdn(np.r_[taps, np.zeros(up)], shifted(samples, cycles), up, down)
    assert_equal(process(start, data, size, stage)[1], expected[:wanted])


PHASES = r"""
#include <kernels/stages/fir/oscillator.h>
#include <stdio.h>
int main(void)
{
    double hertz, rate;
    unsigned long long sample;
    while (scanf("%lf %lf %llu", &hertz, &rate, &sample) == 3)
        printf("%lu\n", oscillator_phase(oscillator_make(hertz, rate), sample));
}
"""


def test_the_oscillator_is_exact_after_years_of_samples():
    if not (SOURCE / "kernels").exists():
        pytest.skip("it needs the sources")
    Path("phases.c").write_text(PHASES)
    subprocess.run(["cc", f"-I{SOURCE}", f"-I{SOURCE}/include", "phases.c", "-lm"], check=True)
    cases = [(100e3, 2.4e6, 10**13 + 1), (-123456.789, 61.44e6, 2**55 + 5), (-0.25, 1.0, 3)]
    text = "".join(f"{hertz!r} {rate!r} {sample}\n" for hertz, rate, sample in cases)
    phases = subprocess.check_output("./a.out", input=text, text=True).split()
    for (hertz, rate, sample), phase in zip(cases, phases, strict=True):
        exact = Fraction(hertz) / Fraction(rate) * sample % 1
        assert abs(Fraction(int(phase), 2**64) - exact) < 1e-12


def channel(samples, taps, count, index):
    band_pass = taps * np.exp(2j * np.pi * index / count * np.arange(len(taps)))
    return scipy.signal.fftconvolve(samples, band_pass)[count - 1 : len(samples) : count]


@pytest.mark.parametrize(
    ("form", "count", "length", "size", "options"),
    [
        ("ci8", 1024, None, 100_001, f" {WIDE}"),
        ("cf32", 2, 7, 5, ""),
        ("f32", 8, 163, 4099, f" {WIDE}"),
        ("i8", 4, 4096, 1200, ""),
        ("f64", 16, 200, 4000, ""),
        ("ci16", 64, 1000, 40_000, ""),
        ("cf64", 32, 32, 1000, ",shift"),
        ("cu8", 8192, 20_000, 30_001, ""),
    ],
)
def test_a_channel_equals_a_band_pass_filter(start, rng, form, count, length, size, options):
    if length:
        taps, options = save_taps(rng, length), f",taps=taps{options}"
    else:
        taps = scipy.signal.firwin(16 * count, 1 / count, window=("kaiser", 8))
    rows = min(601, 90_000 // count)
    data, samples = noise(rng, rows * count + 1, form)
    left_over, got = process(start, data, size, f"channelise:{count},format={form}{options}")
    assert got.shape == (rows, count) and left_over == 1
    got = np.fft.ifftshift(got, axes=1) if "shift" in options else got
    chosen = rng.permutation(count)[:8]
    expected = np.transpose([channel(samples, taps, count, index) for index in chosen])
    assert_equal(got[:, chosen], expected)


def test_each_row_of_channels_has_the_other_parts_of_its_message(start, peer, rng):
    taps = save_taps(rng, 40)
    data, samples = noise(rng, 8 * 500)
    expected = np.transpose([channel(samples, taps, 8, index) for index in range(8)])
    millrace = start(f"{THROUGH} --stage channelise:8,taps=taps,part=1 {WIDE}")
    messages = [[b"topic", piece, b"tail"] for piece in cut(rng, data)]
    outputs = exchange(millrace, peer, messages, expected)
    assert {(first, last) for first, _, last in outputs} == {(b"topic", b"tail")}
    assert_close(b"".join(part for _, part, _ in outputs), expected)


def test_a_nan_spoils_only_the_rows_whose_taps_reach_it(start, rng):
    _, samples = noise(rng, 64 * 30)
    samples[64 * 10 + 5] = np.nan
    _, got = process(
        start, samples.astype("<c8").tobytes(), 999, "channelise:64,taps_per_channel=3"
    )
    assert np.flatnonzero(~np.isfinite(got).all(axis=1)).tolist() == [10, 11, 12]


@pytest.mark.parametrize(
    ("form", "bins", "overlap", "average", "count", "size", "options"),
    [
        ("cf32", 4096, 2048, 1, 30_000, 4099, ",db"),
        ("ci16", 64, 62, 3, 1001, 7, ",db"),
        ("f32", 256, 100, 40, 30_000, 50_001, f",db {WIDE}"),
        ("ci8", 4096, 0, 100, 900_000, 16_384, f" {WIDE}"),  # short messages fill the ring
        ("ci8", 1024, 1, 600, 900_000, 1_500_001, ""),  # and one message does so twice
    ],
)
def test_spectrum_equals_welch(start, rng, form, bins, overlap, average, count, size, options):
    data, samples = noise(rng, count, form)
    stage = f"spectrum:{bins},format={form},overlap={overlap},average={average}{options}"
    left_over, got = process(start, data, size, stage)
    hop, step = bins - overlap, (bins - overlap) * average
    settings = {"detrend": False, "return_onesided": False, "scaling": "spectrum"}
    expected = [
        scipy.signal.welch(samples[at : at + step + overlap], 1, "hann", bins, overlap, **settings)[
            1
        ]
        for at in range(0, count - bins + 1, step)
    ]
    assert left_over == (count - bins) % hop
    if "db" in options:
        got = (10 ** (got.astype(float) / 10)).astype("<f4")
    assert_equal(got, np.array(expected))


@pytest.mark.parametrize("options", ["", "--cpu-width 8 --blocks 3"])
def test_a_backlog_of_short_messages_is_averaged_without_the_bad_ones(start, rng, options):
    """A recording comes in long batches. Some messages end inside a sample, and some have none."""
    sizes = rng.choice([0, 4, 40, 400, 4000], 600, p=[0.1, 0.2, 0.3, 0.32, 0.08])
    sizes[[100, 104, 500, 501]] = 41, 43, 2, 402
    pieces = [rng.bytes(size) for size in sizes]
    messages = [tag_header(0) + piece for piece in pieces]
    messages[200:200] = [tag_header(0, tags=1) + bytes(400)]
    messages[400:400] = [b"cut"]
    Path("in").write_bytes(encode([([message], 0, 0) for message in messages]))
    samples = (np.frombuffer(b"".join(pieces), "<i2") / 2**15).view(complex)
    expected = spectra(samples, 64, average=300)
    stage = "spectrum:64,format=ci16,average=300,skip=19"
    millrace = start(f"--in record:in --stage {stage} --out raw:out {options}")
    summary = millrace.wait(status=1, outputs=len(expected))
    assert summary["failed"] == 2 and summary["stages"][0]["left_over"] == len(samples) % 64
    assert_close(Path("out").read_bytes(), expected)


def test_the_rate_travels_through_the_stages():
    Path("taps").write_text("1\n")
    chain = ["fir:taps,rate=256e3,interpolate=3,decimate=16", "chunk:32"]
    chain += ["spectrum:64,overlap=32,average=8", "fir:taps,rate=1"]
    done = run("run", "--backend", "cpu", *(f"--stage={stage}" for stage in chain))
    assert done.returncode == 2 and b"the stream, which has 12000 samples a second" in done.stderr


@pytest.mark.parametrize("between", ["pass", "chunk:32"])
def test_channels_are_not_taken_for_one_stream_of_samples(between):
    chain = ["channelise:4", between, "spectrum:64"]
    done = run("run", "--backend", "cpu", *(f"--stage={stage}" for stage in chain))
    assert done.returncode == 2 and b"holds several channels in turn" in done.stderr


def test_a_recording_of_channels_is_not_taken_for_one_stream_of_samples():
    saved = run(
        "run", "--backend=cpu", "--stage=channelise:4", "--out=record:saved", text=bytes(64)
    )
    assert saved.returncode == 0
    done = run("run", "--backend=cpu", "--in=record:saved", "--stage=spectrum:64")
    assert done.returncode == 2 and b"holds several channels in turn" in done.stderr


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("fir:taps,shift=250e3", "to give it in Hz, add rate="),
        ("fir:taps,shift=99.5e6,rate=2e6", "beyond half of the rate"),
        ("fir:taps,rate=-1", "rate: -1"),
        ("fir:taps,interpolate=4097", "from 1 to 4096"),
        ("spectrum:64,overlap=63", "from 0 to 62"),
        ("channelise:10", "power of two from 2 to 16384"),
        ("channelise:16384,taps_per_channel=17", "from 1 to 16"),
        ("channelise:4,taps=taps,taps_per_channel=2", "not both"),
        ("channelise:4,taps=taps", "complex"),
    ],
)
def test_bad_options_are_named(stage, words):
    Path("taps").write_text("1+1j\n")
    done = run_stage(stage)
    assert done.returncode == 2 and words in done.stderr.decode()
