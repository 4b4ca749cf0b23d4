"""fir, spectrum and the raw ports, against scipy and numpy in float64."""

import io
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest
import scipy.signal
import zmq

from harness import run

THROUGH = "--in pull:ipc://in,bind --out push:ipc://out,bind"
WIDE = "--cpu-width 4 --blocks 3"
FORMATS = {  # the type of a component, its middle and its full scale
    "cf32": ("<f4", 0, 1),
    "f32": ("<f4", 0, 1),
    "ci16": ("<i2", 0, 32768),
    "ci8": ("i1", 0, 128),
    "cu8": ("u1", 127.5, 128),
}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def noise(rng, count, form="cf32"):
    """Returns the bytes of a stream, and the samples that they stand for."""
    kind, middle, scale = FORMATS[form]
    size = count if form == "f32" else 2 * count
    if kind == "<f4":
        values = rng.standard_normal(size, dtype=np.float32)
    else:
        values = rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, size, kind, endpoint=True)
    samples = (values.astype(np.float64) - middle) / scale
    return values.tobytes(), samples if form == "f32" else samples.view(np.complex128)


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
    sender = peer(zmq.PUSH, connect="ipc://in", sndhwm=0)
    receiver = peer(zmq.PULL, connect="ipc://out")
    for message in messages:
        sender.send_multipart(message)
    outputs, missing = [], expected[: len(expected) - last].size * expected.itemsize // 2
    while missing > 0:
        outputs.append(receiver.recv_multipart())
        missing -= max(map(len, outputs[-1]))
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


def test_a_tone_shows_its_power_in_its_bin_and_a_partial_frame_gives_nothing(start):
    tone = 3 * np.exp(-2j * np.pi * 10 / 256 * np.arange(2 * 256 - 1))
    millrace = start("--in raw:- --stage spectrum:256,shift --out raw:-")
    millrace.finish(tone.astype("<c8").tobytes())
    expected = np.zeros(256)
    expected[128 - 11 : 128 - 8] = [9 / 4, 9, 9 / 4]
    assert_close(millrace.output, expected)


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
    millrace = start(f"--in raw:in,size={size} --out raw:out --out lines:lines")
    records = [data[at : at + size] + b"\n" for at in range(0, len(data), size)]
    assert millrace.wait()["accepted"] == len(records)
    is_same = Path("out").read_bytes() == data and Path("lines").read_bytes() == b"".join(records)
    assert is_same


# Options and taps are read on the host, so the rest runs on the cpu whatever the back end.


def run_stage(stage, data=b"", source="raw:-"):
    return run(
        "run", "--backend", "cpu", "--in", source, "--stage", stage, "--out", "raw:-", text=data
    )


def saved(values, **options):
    file = io.StringIO()
    np.savetxt(file, values, **options)
    return file.getvalue()


REAL = np.array([0.5, -0.25, 1, -0.00125] * 6)
COMPLEX = np.array([0.5 - 1j, -0.25 + 0.125j, 2j, 1] * 6)
SPELLINGS = {
    "savetxt": (saved(REAL, header="low pass"), REAL),
    "savetxt row": (saved([REAL], delimiter=","), REAL),
    "savetxt complex": (saved(COMPLEX), COMPLEX),
    "savetxt complex row": (saved([COMPLEX]), COMPLEX),
    "repr": (repr(REAL.astype(np.float32)), REAL),
    "repr complex": (repr(COMPLEX.astype(np.complex64)), COMPLEX),
    "print": (str(REAL), REAL),
    "print complex": (str(COMPLEX), COMPLEX),
    "list": (f"taps = {list(REAL)}", REAL),
    "list complex": (str(COMPLEX.tolist()), COMPLEX),
    "MATLAB ascii": ("   5.0000000e-01  -2.5000000e-01\r\n", REAL[:2]),
    "MATLAB script": ("% Low pass\nb = [0.5 -0.25 ...\n  1];\n", REAL[:3]),
    "MATLAB complex": ("0.5 - 1i\n-0.25+0.125i\n", COMPLEX[:2]),
    "MATLAB fcf": ("% Generated by MATLAB\n\nNumerator:\n 0.5\n-0.25\n", REAL[:2]),
    "GNU Radio": ("restype,fir\nfs,32000.0\ntaps,0.5,-0.25,1.0\nntaps,3\n", REAL[:3]),
    "GNU Radio complex": ("restype,fir\ntaps,(0.5-1j),(-0.25+0.125j)\n", COMPLEX[:2]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_impulse_gives_back_the_taps_as_tools_save_them(name):
    text, taps = SPELLINGS[name]
    Path("taps").write_text(text)
    done = run_stage("fir:taps", np.eye(1, 40, dtype="<c8").tobytes())
    assert done.returncode == 0, done.stderr
    assert_close(done.stdout, np.pad(taps.astype(complex), (0, 40 - len(taps))))


BAD_TAPS = {
    "word": ("0.5\n0.2x5\n", "line 2: '0.2x5' is not a number"),
    "nan": ("# taps\n1\nnan\n", "line 3: 'nan' is not a number"),
    "huge": ("1e99\n", "line 1: '1e99' is too large"),
    "decimal commas": ("0,5\n0,25\n", "line 1: '0,5' could be"),
    "decimal commas in a row": ("0,5 0,25\n", "line 1: '0,5 0,25' could be"),
    "columns": ("1 0\n0.5 2\n", "line 1: '1 0' could be"),
    "shortened repr": (repr(np.ones(2000)), "left out"),
    "shortened print": (str(np.ones(2000)), "left out"),
    "empty cell": ("1,,2\n", "line 1: '2' follows an empty cell"),
    "error cell": ("1\n#DIV/0!\n", "line 2: '#DIV/0!' is a spreadsheet's error"),
    "negative in brackets": ("1\n(0.25)\n", "line 2: '(0.25)' has a spreadsheet's"),
    "thousands": ('1,"1,234.5"\n', "spreadsheet's formatting"),
    "cut short": ("[1, 2,", "inside a bracket"),
    "two lists": ("b = [1 2]\na = [1 0.5]\n", "line 2: 'a = [1 0.5]' starts a second list"),
    "iir": ("restype,iir\nb,1,2\na,1,0.5\n", "design an FIR filter"),
    "binary": ("\0\0\0?\1\2\3", "binary"),
    "empty": ("# none\n", "no taps"),
    "too many": ("1\n" * 65537, "over 65536 taps"),
}


@pytest.mark.parametrize("name", BAD_TAPS)
def test_bad_taps_are_named(name):
    text, words = BAD_TAPS[name]
    Path("taps").write_text(text)
    done = run_stage("fir:taps")
    assert done.returncode == 2 and words in done.stderr.decode()


@pytest.mark.parametrize(
    ("stage", "source", "words"),
    [
        ("spectrum:1000", "raw:-", "1000 is not a power of two"),
        ("spectrum:64,average=0", "raw:-", "average: 0"),
        ("spectrum:64,skip=-1", "raw:-", "skip: -1"),
        ("fir:taps,decimate=0", "raw:-", "decimate: 0"),
        ("fir:taps,fft=32", "raw:-", "fft: 32"),
        ("fir:taps", "raw:-,size=0", "size: 0"),
    ],
)
def test_bad_options_are_named(stage, source, words):
    Path("taps").write_text("1\n")
    done = run_stage(stage, source=source)
    assert done.returncode == 2 and words in done.stderr.decode()
