"""Files of samples: wav:, sigmf:, npy: and raw:, against NumPy and SciPy."""

import gzip
import io
import json
import struct
import wave
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

from harness import Run, feed_slowly, run
from recordings import decode
from test_outputs import await_true


@pytest.fixture
def millrace(backend):
    """Runs to the end, and returns standard output, or the notes of a run that must fail."""

    def millrace(arguments, text=b"", status=0):
        done = run("run", "--backend", backend, *arguments.split(), text=text)
        assert done.returncode == status, done.stderr
        return done.stderr.decode() if status else done.stdout

    return millrace


@pytest.fixture
def load(millrace):
    """Gives what a source holds, with its type, by way of the sink npy:."""

    def load(source, text=b"", status=0):
        millrace(f"--in {source} --out npy:out.npy", text, status)
        return np.load("out.npy")

    return load


def noise(shape, dtype):
    dtype = np.dtype(dtype)
    rng = np.random.default_rng(1)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    values = rng.standard_normal(shape)
    return (values + 1j * values[::-1] if dtype.kind == "c" else values).astype(dtype)


def assert_same(got, expected):
    """Two columns stand for I and Q where `got` is complex."""
    if got.dtype.names:
        got = np.stack([got["re"], got["im"]], -1)
    elif got.dtype.kind == "c" and expected.dtype.kind != "c":
        got = np.stack([got.real, got.imag], -1)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert np.array_equal(got, expected)


# ---- wav ----


def wav(samples):
    file = io.BytesIO()
    wavfile.write(file, 48_000, samples)
    return file.getvalue()


def chunk(name, body, order="<"):
    return name + struct.pack(order + "I", len(body)) + body + bytes(len(body) % 2)


def riff(data, code=1, bits=16, before=b"", after=b"", order="<"):
    fields = struct.pack(order + "HHIIHH", code, 1, 8000, 1000 * bits, bits // 8, bits)
    body = chunk(b"fmt ", fields, order) + before + chunk(b"data", data, order) + after
    return chunk(b"RIFF" if order == "<" else b"RIFX", b"WAVE" + body, order)


TONE = noise(40_001, "i2")


@pytest.mark.parametrize("shape", [(40_001,), (40_001, 2)], ids=["real", "complex"])
@pytest.mark.parametrize("dtype", ["i2", "i4", "f4", "f8"])
def test_wav_gives_what_scipy_wrote(load, dtype, shape):
    Path("in").write_bytes(wav(samples := noise(shape, dtype)))
    assert_same(load("wav:in"), samples)


@pytest.mark.parametrize("width", [1, 3])
def test_odd_widths_are_widened_to_full_scale(load, width):
    with wave.open("in", "wb") as file:
        file.setparams((2, width, 8000, 0, "NONE", ""))
        file.writeframes(noise(40_001 * 2 * width, "u1").tobytes())
    expected = wavfile.read("in")[1]
    assert_same(load("wav:in"), (expected.astype("i2") - 128) << 8 if width == 1 else expected)


def test_mu_law_is_expanded(load):
    expected = np.array([-32124, 0, 32124], "i2")  # the ends and the middle of G.711's table
    assert_same(load("wav:-", riff(b"\x00\xff\x80", code=7, bits=8)), expected)


def with_size(content, size):
    return content[:40] + struct.pack("<I", size) + content[44:]


def with_align(content, align):
    return content[:32] + struct.pack("<H", align) + content[34:]


def rf64(data):
    sizes = chunk(b"ds64", struct.pack("<QQQI", len(data) + 72, len(data), len(data) // 2, 0))
    return b"RF64\xff\xff\xff\xffWAVE" + sizes + with_size(riff(data), 0xFFFFFFFF)[12:]


def wave64(data, junk=None):
    def part(name, body):
        guid = name + bytes.fromhex("f3acd3118cd100c04f8edb8a")
        return guid + struct.pack("<Q", len(body) + 24) + body + bytes(-len(body) % 8)

    parts = part(b"fmt ", riff(b"")[20:36]) + part(b"data", data)
    parts += part(b"junk", junk) if junk else b""
    head = b"riff" + bytes.fromhex("2e91cf11a5d628db04c10000") + struct.pack("<Q", len(parts) + 40)
    return head + part(b"wave", b"")[:16] + parts


LIST = chunk(b"LIST", b"INFO")
ODD = chunk(b"note", b"odd")
ID3 = b"ID3\4\0\0\0\0\1\1" + b"x" * 129
APE = b"APETAGEX" + struct.pack("<II", 2000, 40) + b"x" * 56

WAVS = {
    "wave64": wave64(TONE.tobytes(), junk=b"odd"),
    "big-endian": riff(TONE.astype(">i2").tobytes(), after=chunk(b"cue ", b"x", ">"), order=">"),
    "rf64": rf64(TONE.tobytes()),
    "chunks": riff(
        TONE.tobytes(),
        before=chunk(b"JUNK", bytes(300_001)),
        after=ODD + ODD[:-1] + chunk(b"id3 ", b"x" * 1_500_000) + ODD[:-1] + b"\xff" + LIST,
    ),
    "tagged": wav(TONE) + ID3 + APE + b"TAG" + b"x" * 125 + bytes(500),
    "gzip": gzip.compress(wav(TONE)),
    "no block align": with_align(wav(TONE), 0),
    "unfinished": with_size(wav(TONE), 0),
    "from ffmpeg": with_size(wav(TONE), 0xFFFFFFFF),
    "from sox": with_size(wav(TONE), 0x7FFFF000),
}


@pytest.mark.parametrize("form", WAVS)
def test_wav_as_programs_write_it_is_read_from_a_file_or_a_pipe(load, form):
    Path("in").write_bytes(WAVS[form])
    assert_same(load("wav:in"), TONE)
    assert_same(load("wav:-", WAVS[form]), TONE)


def test_an_empty_wav_has_no_samples(load):
    for after in (b"", LIST):
        assert_same(load("wav:-", riff(b"", after=after)), TONE[:0])


@pytest.mark.parametrize("start", [b"A1R2A1R2", b"A1R2\0\0\x10\0"])
def test_an_unfinished_wav_is_read_though_it_begins_like_a_chunk(load, start):
    data = start + TONE.tobytes()
    assert_same(load("wav:-", with_size(riff(data), 0)), np.frombuffer(data, "i2"))


TRAILERS = {
    "list": LIST,
    "chunks": chunk(b"cue ", bytes(28)) + ODD + chunk(b"id3 ", b"x" * 1_500_000) + LIST,
    "id3": ID3,
    "ape": APE,
    "id3v1": b"TAG" + b"x" * 125,
}


@pytest.mark.parametrize("form", TRAILERS)
def test_metadata_ends_a_wav_that_states_no_size(load, form):
    for size, count in [(0, 40_001), (0x7FFF0000, 32_767), (0xFFFFFFFF, 32_768)]:
        content = with_size(wav(TONE[:count]), size) + TRAILERS[form]
        Path("in").write_bytes(content)
        assert_same(load("wav:in"), TONE[:count])
        assert_same(load("wav:-,size=2KiB", content), TONE[:count])


def test_metadata_is_found_after_padding_and_however_it_is_cut(backend, request):
    millrace = Run(backend, "--in wav:-,size=4 --out raw:-")  # it is ready only after the header
    request.addfinalizer(millrace.close)
    content = riff(b"\1\2\3" * 11, bits=24, after=LIST + ODD + LIST)
    feed_slowly(millrace, with_size(content, 0x7FFF0000))
    millrace.finish()
    assert millrace.output == b"\0\1\2\3" * 11


@pytest.mark.parametrize("middle", [LIST, b"LIST\0\0\x10\0", b"LIST\0\0\0\x70", b"TAGx"])
def test_samples_that_only_begin_like_metadata_are_read(load, middle):
    data = TONE.tobytes() + middle + TONE.tobytes() + b"LI"
    assert_same(load("wav:-", with_size(riff(data), 0)), np.frombuffer(data, "i2"))


@pytest.mark.parametrize("bits", [16, 24])
def test_a_wav_whose_samples_could_lie_in_several_ways_is_refused(millrace, bits):
    content = with_align(riff((TONE.astype("<i4") << 8).tobytes(), bits=bits), 4)
    assert f"{bits} bits lie in a block align of 4" in millrace("--in wav:-", content, 2)


def test_one_of_many_channels_must_be_chosen(millrace, load):
    Path("in").write_bytes(wav(samples := noise((30_000, 3), "i2")))
    assert "it has 3 channels; choose one" in millrace("--in wav:in", status=2)
    assert_same(load("wav:in,channel=2"), samples[:, 2])
    assert_same(load("wav:-,channel=1", wav(samples[:, :2].copy())), samples[:, 1])


@pytest.mark.parametrize(
    ("content", "count", "words"),
    [
        (wav(TONE)[:-3], 39_999, "3 bytes of the samples that it states are missing"),
        (with_size(wav(TONE), 1000), 500, "more data follows"),
        (wav(TONE) * 2, 40_001, "more data follows"),
        (riff(TONE.tobytes(), after=LIST) * 2, 40_001, "more data follows"),
        (wave64(b"") + wave64(TONE.tobytes()), 0, "more data follows"),
        (wav(TONE) + b"ROMJHGED" * 100, 40_001, "more data follows"),
        (wav(TONE) + bytes(100), 40_001, "more data follows"),
        (with_size(wav(TONE), 0xFFFFFFFF) * 2, 40_001, "more data follows"),
    ],
    ids=["cut", "stale", "joined", "after a chunk", "after none", "text", "silence", "unsized"],
)
def test_a_wav_that_belies_its_header_is_an_error_after_its_samples(
    millrace, content, count, words
):
    Path("in").write_bytes(content)
    assert words in millrace("--in wav:in --out npy:out.npy", status=1)
    assert_same(np.load("out.npy"), TONE[:count])


# ---- sigmf ----


def save_sigmf(data, datatype, captures=(), **fields):
    fields = {f"core:{key}": value for key, value in {"datatype": datatype, **fields}.items()}
    captures = [{"core:sample_start": at, "core:header_bytes": size} for at, size in captures]
    Path("x.sigmf-meta").write_text(json.dumps({"global": fields, "captures": captures}))
    Path("x.sigmf-data").write_bytes(data)


@pytest.mark.parametrize("number", ["f32", "f64", "i32", "i16", "u32", "u16", "i8", "u8"])
def test_sigmf_reads_every_datatype(load, number):
    size = int(number[1:]) // 8
    for order, suffix in [("<", "_le"), (">", "_be")] if size > 1 else [("|", "")]:
        for prefix, shape in [("r", (1001,)), ("c", (1001, 2))]:
            samples = noise(shape, f"{order}{number[0]}{size}")
            save_sigmf(samples.tobytes(), prefix + number + suffix)
            assert_same(load("sigmf:x.sigmf-meta"), samples)


def test_sigmf_takes_any_name_of_the_pair(millrace, load):
    samples = np.frombuffer(b"\x1f\x8b\x08\x00" * 9, "<i2")  # as gzip begins
    save_sigmf(samples.tobytes(), "ri16_le")
    Path("x.sigmf-data.gz").write_bytes(gzip.compress(samples.tobytes()))
    for name in ("x", "x.sigmf-data", "x.sigmf-data.gz"):
        assert_same(load(f"sigmf:{name}"), samples)
    assert "same file" in millrace("--in sigmf:x --out raw:x.sigmf-meta", status=2)


def test_sigmf_passes_over_headers_and_picks_a_channel(load):
    samples = noise((50_000, 2), "<f4")
    data = b"head" + samples[:30].tobytes() + bytes(70_001) + samples[30:].tobytes() + b"end"
    fields = {"num_channels": 2, "trailing_bytes": 3, "dataset": "other.dat"}
    save_sigmf(b"", "rf32_le", [(0, 4), (7, 0), (30, 70_001)], **fields)
    Path("other.dat").write_bytes(data)
    assert_same(load("sigmf:x.sigmf-meta,channel=1"), samples[:, 1])


@pytest.mark.parametrize("offset", [0, 10**15])
def test_a_sigmf_capture_past_the_end_shows_that_the_dataset_is_cut(millrace, load, offset):
    save_sigmf(TONE.tobytes(), "ri16_le", [(offset, 0), (offset + 40_001, 0)], offset=offset)
    assert_same(load("sigmf:x"), TONE)
    Path("x.sigmf-data").write_bytes(TONE[:-1].tobytes())
    assert "cut short: 2 bytes" in millrace("--in sigmf:x --out npy:out.npy", status=1)
    assert_same(np.load("out.npy"), TONE[:-1])


@pytest.mark.parametrize(
    ("datatype", "fields", "words"),
    [
        ("cf32", {}, "lacks its byte order"),
        ("cf24_le", {}, "SigMF does not define"),
        ("f32_le", {}, "SigMF does not define"),
        (None, {}, "no core:datatype"),
        ("ru8", {"sample_rate": "1 MHz"}, "core:sample_rate is not"),
        ("ru8", {"num_channels": 1.5}, "core:num_channels is not"),
        ("ru8", {"metadata_only": True}, "no samples"),
        ("ru8", {"dataset": "../x"}, "bare name"),
        ("ru8", {"gain": float("nan")}, "is not JSON, at line 1"),
    ],
)
def test_bad_sigmf_metadata_is_named(millrace, datatype, fields, words):
    save_sigmf(bytes(8), datatype, **fields)
    assert words in millrace("--in sigmf:x", status=2)


# ---- npy ----


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.parametrize(
    "dtype", ["i1", ">i2", "i4", ">i8", "u1", "u2", ">u4", "u8", "f2", ">f4", "f8", ">c8", "c16"]
)
def test_npy_of_any_number_comes_back_the_same(load, dtype):
    assert_same(load("npy:-", npy(array := noise(70_001, dtype))), array)


ARRAYS = {
    "rows": noise((3000, 7), "f4"),
    "images": noise((5, 200, 300), ">u2"),
    "transposed": noise((4, 300, 500), "i2").T,
    "none": noise((0, 3), "f4"),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_a_row_of_an_array_is_a_message(millrace, form):
    array = ARRAYS[form]
    Path("in").write_bytes(npy(array, (2, 0) if form == "rows" else (3, 0)))
    millrace("--in npy:in --out npy:out.npy --out record:messages")
    assert_same(np.load("out.npy"), array)
    messages = decode(Path("messages").read_bytes())
    assert [each.parts for each in messages] == [[row.tobytes()] for row in np.load("out.npy")]


def test_complex_integers_are_a_pair_of_fields(load):
    pairs = noise((100, 2), "i2")
    assert_same(load("npy:-", npy(pairs.view([("r", "i2"), ("i", "i2")]).ravel())), pairs)


def test_an_array_that_belies_its_header_is_an_error_after_its_rows(load):
    rows = ARRAYS["rows"]
    assert_same(load("npy:-", npy(rows)[:-5], status=1), rows[:-1])
    assert_same(load("npy:-", npy(rows) * 2, status=1), rows)


def test_untyped_messages_are_rows_of_the_format_that_is_given(millrace):
    data = (values := noise(13, "f4")).tobytes()
    assert "add format=" in millrace("--in raw:- --out npy:out.npy", data, status=2)
    assert not Path("out.npy").exists()
    sinks = "--out npy:rows.npy,format=f32 --out npy:flat.npy,format=f32,rows=off"
    notes = millrace(f"--in raw:-,size=16 {sinks}", data, status=1)
    assert "a message has 1 elements, and the array's rows have 4" in notes
    assert_same(np.load("rows.npy"), values[:12].reshape(3, 4))
    assert_same(np.load("flat.npy"), values)


def test_an_array_can_be_loaded_while_it_grows_and_continued_after_a_crash(start, millrace):
    rows = ARRAYS["rows"][:6]
    np.save("out.npy", rows[:2])
    arguments = "--in raw:-,size=28 --out npy:out.npy,format=f32,append"
    killed = start(arguments)
    killed.feed(rows[2:4].tobytes())
    await_true(lambda: b"(4, 7)" in Path("out.npy").read_bytes())
    killed.close()
    assert_same(np.load("out.npy"), rows[:4])
    with open("out.npy", "ab") as file:
        file.write(rows[4].tobytes() + b"torn")
    millrace(arguments, rows[5].tobytes())
    assert_same(np.load("out.npy"), rows)
    assert "its dtype is not" in millrace("--out npy:out.npy,format=i32,append", status=2)


# ---- Down the chain ----


@pytest.mark.parametrize("source", ["wav:in.wav", "sigmf:x", "npy:in.npy", "-"])
def test_a_tone_is_found_in_its_bin_with_no_format_given(millrace, source):
    tone = (0.5 * np.exp(2j * np.pi * 5 / 64 * np.arange(6400))).astype("c8")
    tone.view("u1")[::4] = 0x0A  # the lowest byte of each number
    Path("in.wav").write_bytes(wav((tone.view("f4").reshape(-1, 2) * 32768).astype("i2")))
    save_sigmf(tone.astype(">c16").tobytes(), "cf64_be")
    np.save("in.npy", tone)
    arguments = "" if source == "-" else f"--in {source}"
    output = millrace(f"{arguments} --stage spectrum:64", tone.tobytes())
    spectra = np.frombuffer(output, "f4").reshape(-1, 64)
    expected = millrace("--in raw:- --stage spectrum:64 --out raw:-", tone.tobytes())
    assert set(spectra.argmax(1)) == {5}
    assert np.allclose(spectra.ravel(), np.frombuffer(expected, "f4"), atol=spectra.max() / 1000)


@pytest.mark.parametrize("offset", [3, 2_000_000])
def test_raw_begins_at_its_offset(millrace, offset):
    data = noise(2_100_000, "u1").tobytes()
    Path("in").write_bytes(data)
    Path("in.gz").write_bytes(gzip.compress(data, 0))
    for path in ("in", "in.gz", "-"):
        assert millrace(f"--in raw:{path},offset={offset} --out raw:-", data) == data[offset:]


def test_raw_takes_a_file_with_a_header_if_it_is_told_to(millrace):
    Path("in").write_bytes(content := wav(TONE))
    assert millrace("--in raw:in,verbatim --out raw:-") == content
    assert millrace("--in raw:in,offset=44 --out raw:-") == TONE.tobytes()
    assert "which wav: reads" in millrace("--stage spectrum:64", content, status=1)


@pytest.mark.parametrize("sink", ["-", "raw:out", "record:out", "npy:out,format=f32,rows=off"])
def test_a_sink_takes_samples_of_one_type(millrace, sink):
    np.save("a.npy", TONE)
    np.save("b.npy", TONE.astype("f4"))
    notes = millrace(f"--in npy:a.npy --in npy:b.npy --out {sink}", status=2)
    assert "one source holds i16 and another f32" in notes and not Path("out").exists()


def test_streams_of_samples_are_not_interleaved(millrace):
    Path("in").write_bytes(wav(TONE[:64]))
    Path("taps").write_text("1")
    both = "--in wav:in --in wav:in"
    for rest in ("--out raw:out", "--out npy:out", "--stage fir:taps"):
        assert "would be interleaved" in millrace(f"{both} {rest}", status=2)
    Path("bare").write_bytes(TONE.tobytes())
    assert "would be interleaved" in millrace("--in wav:in --in raw:bare", status=2)
    millrace(f"{both} --out record:out --out npy:out.npy,rows --out raw:/dev/null")
    assert len(millrace(f"{both} --stage spectrum:64")) == 2 * 64 * 4


@pytest.mark.parametrize(
    "rest",
    [
        "--stage spectrum:64",
        "--stage pass --stage chunk:128 --stage spectrum:64",
        "--out npy:out,rows",
        "--out record:out",
        "--out waterfall:out.png",
    ],
)
def test_an_untyped_source_does_not_take_the_type_of_another(millrace, rest):
    np.save("a.npy", TONE[:64].reshape(1, 64))
    Path("b").write_bytes(np.ones(64, "c8").tobytes())
    notes = millrace(f"--in raw:b --in npy:a.npy {rest}", status=2)
    assert "one source holds i16, and another does not say what it holds" in notes


def test_an_untyped_source_is_read_beside_a_typed_one_as_it_is_alone(millrace):
    ones = np.ones(64, "c8")
    for samples, source, stage in [
        (ones, "", ""),
        (ones.real / 2, ",format=f32", ""),
        (ones.real / 2, "", ",format=f32"),
    ]:
        np.save("a.npy", samples)
        Path("b").write_bytes(samples.tobytes())
        output = millrace(f"--in npy:a.npy --in raw:b{source} --stage spectrum:64{stage}")
        assert np.allclose(np.frombuffer(output, "f4")[::64], [abs(samples[0]) ** 2] * 2)
    np.save("a.npy", samples.reshape(1, 64))
    millrace("--in npy:a.npy --in raw:b --out npy:out.npy,format=f32,rows")
    assert_same(np.load("out.npy"), np.stack([samples] * 2))


REFUSALS = {
    "a WAV file, which wav: reads": ("--in raw:in", wav(TONE)),
    "a NumPy array, which npy: reads": ("--in raw:in", gzip.compress(npy(TONE))),
    "which sigmf: reads": ("--in raw:x.sigmf-data", b""),
    "which pcap: reads": ("--in raw:in --stage spectrum:64", b"\xd4\xc3\xb2\xa1" + bytes(20)),
    "past the end of its 4 bytes": ("--in raw:in,offset=5", b"four"),
    "no whole number of i16 samples": ("--in wav:in,size=7", wav(TONE)),
    "lines would lose each byte 0x0A": ("--in lines:in --stage spectrum:64", b""),
    "which lines would spoil": ("--in wav:in --out lines:out", wav(TONE)),
    "not a WAV file: it looks like a NumPy": ("--in wav:in", npy(TONE)),
    "its header cannot be read": ("--in wav:in", wav(TONE)[:30]),
    "not a NumPy array: it looks like a WAV": ("--in npy:in", wav(TONE)),
    "cut short in its header": ("--in npy:in", npy(TONE)[:50]),
    "its dtype is '<U1'": ("--in npy:in", npy(np.array(["a"]))),
    "its dtype has fields": ("--in npy:in", npy(np.zeros(2, "i2,i2"))),
    "rows of 2000 bytes are over": ("--in npy:in --max-message 1KiB", npy(np.zeros((1, 250)))),
    "contradicts the stream": ("--in npy:in --out npy:out,format=f32", npy(TONE)),
    "use raw: for a pipe": ("--in npy:in --out npy:-", npy(TONE)),
    "unpack it with tar": ("--in sigmf:x.sigmf", b""),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_would_be_misread_is_refused_before_the_start(millrace, words):
    arguments, content = REFUSALS[words]
    Path("in").write_bytes(content)
    assert words in millrace(arguments, status=2)
    assert not Path("out").exists()
