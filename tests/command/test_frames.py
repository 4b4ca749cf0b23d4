"""decompress, hits and profile, and the sinks of frames, against liblz4 and numpy."""

import socket
import struct
from pathlib import Path

import numpy as np
import pytest

import frame_kit as kit
import model_kit
import recordings
from frame_kit import frame, picture, series
from harness import PATIENCE_S, run

TYPES = [np.uint8, np.uint16, np.uint32]
CROWD = "--cpu-width 4 --blocks 3"


def pixels_in(path="out.rec"):
    return [message.parts[-1] for message in kit.load(path)]


def refusal(*arguments):
    done = run("run", "--backend", "cpu", *arguments)
    assert done.returncode == 2
    return done.stderr.decode()


# ---- decompress ----


def every_encoding(pixels):
    yield frame(pixels)
    yield frame(pixels, "bslz4")
    yield frame(pixels, "bslz4", kit.bslz4(pixels, 24576))
    yield frame(pixels, "lz4")
    yield frame(pixels, "lz4", kit.framed_lz4(pixels, 1000))
    yield frame(pixels, "lz4", kit.lz4(pixels.tobytes()))


def check_decompression(start, pairs, options=""):
    kit.save(series(message for message, _ in pairs))
    start(f"--in record:in.rec --stage decompress --out record:out.rec {options}").finish()
    assert kit.load() == series(m._replace(parts=[m.parts[0], p.tobytes()]) for m, p in pairs)


def test_decompress_gives_the_pixels_of_every_type_and_encoding(start):
    shapes = [(1, 1), (1, 7), (2, 4), (64, 128), (131, 517)]
    pictures = [picture(1, shape, dtype) for dtype in TYPES for shape in shapes]
    pictures += [np.random.default_rng(2).integers(256, size=(90, 99), dtype=np.uint8)]
    pictures += [np.resize(np.arange(n, dtype=np.uint8), (70, 999)) for n in (1, 2, 3, 33, 200)]
    pairs = [(message, each) for each in pictures for message in every_encoding(each)]
    check_decompression(start, pairs)


def test_decompress_gives_the_same_with_many_lanes_and_blocks(start):
    sparse = np.zeros((301, 333), np.uint16)
    sparse[::7, ::101] = 0x1234
    check_decompression(start, [(message, sparse) for message in every_encoding(sparse)], CROWD)


def test_decompress_takes_more_blocks_than_it_has_runs_and_goes_on_after_a_lease(start):
    blank, busy = np.zeros((1100, 1000), np.uint8), picture(3, (700, 1000))
    tiny_blocks = kit.chunk(blank.nbytes, 8, [kit.lz4(bytes(8))] * (blank.nbytes // 8))
    pairs = [(frame(blank, "bslz4", tiny_blocks), blank), (frame(busy, "lz4"), busy)]
    noise = np.random.default_rng(3).integers(256, size=(300, 333), dtype=np.uint8)
    pairs += [(message, noise) for message in every_encoding(noise)]  # stored, or one long literal
    check_decompression(start, pairs, "--lease 1ms")


def test_a_damaged_frame_fails_alone(start):
    pixels, small = picture(4, (100, 301)), np.zeros((1, 32), np.uint8)
    good = kit.bslz4(pixels)
    damaged = [
        b"",
        good[:11],
        good[:-1],
        good + b"\0",
        good[: len(good) // 2],
        struct.pack(">Q", pixels.nbytes + 16) + good[8:],
        good[:8] + struct.pack(">I", 0) + good[12:],
        good[:8] + struct.pack(">I", 8200) + good[12:],
        good[:12] + b"\xff\xff\xff\xfc" + good[16:],
    ]
    blocks = [
        b"\x1fa\x00\x00\x0b\x10b",  # an offset of 0
        b"\x1fa\x02\x00\x0b\x10b",  # a match from before the start
        b"\x1fa\x01\x00\x0d\x10b",  # a match past the end
        b"\x1fa\x01\x00\x0a\x10b",  # too little
        b"\x1fa\x01\x00\x0b\x20b",  # literals that are not there
        b"\xf0" + b"\xff" * 40,
    ]
    bad = [frame(pixels, "bslz4", each) for each in damaged]
    bad += [frame(small, "lz4", each) for each in blocks]
    bad += [frame(small, "bslz4", kit.chunk(32, 32, [each])) for each in blocks]
    large = np.zeros((512, 512), np.uint8)
    bad += [frame(large, "bslz4", kit.bslz4(large, large.nbytes))]
    bad += [recordings.Message([b"no frame"], 1, 0), frame(small, "none", b"short")]
    sound = frame(small, "lz4", b"\x1fa\x01\x00\x0b\x10b")
    kit.save([each for message in bad for each in (message, sound)])
    millrace = start("--in record:in.rec --stage decompress --out record:out.rec")
    assert millrace.finish(status=1)["failed"] == len(bad)
    assert pixels_in() == [b"a" * 31 + b"b"] * len(bad)
    for reason in ("are damaged", "have a header", "over the limit of", "not a detector's frame"):
        assert reason in millrace.notes


# ---- hits and profile ----


@pytest.mark.parametrize("options", ["", CROWD])
def test_hits_counts_the_valid_pixels_over_the_threshold(start, options):
    frames, kept = [], []
    for dtype in TYPES:
        for shape in ((3, 7), (301, 1001)):
            for count in (4, 5):
                pixels = np.full(shape, 20, dtype)
                pixels.flat[1::2] = np.iinfo(dtype).max
                pixels.flat[np.linspace(0, pixels.size - 1, count, dtype=int)] = 21
                pixels.flat[0] = np.iinfo(dtype).max - 1
                frames.append(frame(pixels))
                kept += frames[-1:] * (count == 5)
    kit.save(series(frames))
    stage = "--stage hits:threshold=20,least=5"
    start(f"--in record:in.rec {stage} --out record:out.rec {options}").finish()
    assert kit.load() == series(kept)


@pytest.mark.parametrize(("count", "options"), [(50, ""), (50, CROWD), (20000, "")])
def test_profile_gives_the_exact_mean_of_the_valid_pixels(start, count, options):
    shape = (301, 1001)
    bins = np.random.default_rng(5).integers(-2, count, shape)
    bins[bins == 7] = -1
    np.save("bins.npy", bins)
    pictures = [picture(6, shape, dtype) for dtype in TYPES]
    pictures += [np.full(shape, 2**32 - 2, np.uint32), np.full(shape, 255, np.uint8)]
    kit.save(series(map(frame, pictures)))
    sinks = "--out npy:out.npy --out lines:out.json,part=0"
    summary = start(f"--in record:in.rec --stage profile:bins.npy {sinks} {options}").wait(
        0, [5, 7]
    )
    assert summary["sinks"][0]["dropped"] == 0
    profiles = np.load("out.npy")
    assert profiles.dtype == np.float32
    assert np.array_equal(profiles, [kit.profile(each, bins) for each in pictures])
    assert Path("out.json").read_text().count("image") == 5


@pytest.mark.parametrize("make", [model_kit.network, model_kit.lstm])
def test_a_model_scores_profiles_and_passes_the_start_and_the_end(start, make):
    bins = np.arange(12 * 20).reshape(12, 20) % 6
    np.save("bins.npy", bins)
    pictures = [picture(seed, bins.shape, np.uint8) % 3 for seed in range(4)]
    kit.save(series(map(frame, pictures)))
    content, function = make(1, 6, 3)
    Path("model.onnx").write_bytes(content)
    stages = "--stage profile:bins.npy --stage model:model.onnx"
    start(f"--in record:in.rec {stages} --out npy:out.npy --out record:out.rec").wait(0, [4, 6])
    profiles = np.array([kit.profile(each, bins) for each in pictures])
    model_kit.assert_close(np.load("out.npy"), function(profiles))
    assert kit.load()[::5] == series([])


def test_signed_pixels_are_invalid_where_a_pilatus_marks_them(start):
    bins = np.arange(301 * 301).reshape(301, 301) % 5 - 1
    np.save("bins.npy", bins)
    values = np.array([-2, -1, 0, 7, 20, 2**31 - 1], "i4")
    hit = np.random.default_rng(9).choice(values, bins.shape)
    hit[0, 0], hit[-1, -2:] = -3, 2**31 - 2  # the first is masked
    miss, subtracted = hit.copy(), hit.copy()
    miss[-1, -1], subtracted[-1, -3] = -1, -3
    np.save("in.npy", [hit, miss, subtracted])
    stages = "--stage hits:threshold=20,least=2 --stage profile:bins.npy"
    millrace = start(f"--in npy:in.npy {stages} --out npy:out.npy")
    assert millrace.finish(status=1)["failed"] == 1
    assert "it has a pixel below -2" in millrace.notes
    is_valid = (hit >= 0) & (hit < 2**31 - 1)
    means = [hit[is_valid & (bins == each)].mean() for each in range(4)]
    assert np.array_equal(np.load("out.npy"), np.float32([means]))


def test_a_table_gives_the_same_however_numpy_saved_it(start):
    pixels, bins = picture(7, (9, 14)), np.arange(9 * 14).reshape(9, 14) % 11 - 1
    tables = [bins.astype(each) for each in ("i1", ">i2", "<f4", ">f8")]
    tables += [np.asfortranarray(bins), bins.ravel()]
    tees = ""
    for i, table in enumerate(tables):
        np.save(f"{i}.npy", table)
        tees += f" --tee --stage profile:{i}.npy,length=12 --out npy:out{i}.npy"
    np.save("frames.npy", pixels[None])
    start(f"--in npy:frames.npy --stage hits {tees}").finish()
    for i in range(len(tables)):
        assert np.load(f"out{i}.npy").tolist() == [[*kit.profile(pixels, bins), 0, 0]]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (np.array([[0, 1.5]]), "row 0, column 1: 1.5 is not a bin"),
        (np.array([0, np.nan]), "nan is not a bin"),
        (np.array([2**32 - 1], np.uint32), "4294967295 is not a bin"),
        (np.array([-1]), "masks every pixel"),
        (np.zeros((2, 2, 2), int), "the shape of one frame"),
        (np.array(["a"]), "its dtype is '<U1'"),
    ],
)
def test_a_wrong_table_is_refused(table, complaint):
    np.save("bins.npy", table)
    assert complaint in refusal("--stage", "profile:bins.npy")


def test_frames_that_do_not_suit_a_stage_fail_with_the_reason(start):
    np.save("bins.npy", np.zeros((40, 50), int))
    wrong = [picture(8, (50, 40)), picture(8, (41, 50))]
    kit.save([*map(frame, wrong), frame(picture(8, (40, 50)), "bslz4")])
    millrace = start("--in record:in.rec --stage profile:bins.npy --out npy:out.npy")
    assert millrace.finish(status=1)["failed"] == 3
    for reason in ("transposed", "2050 pixels, and the table of bins has 2000", "decompress first"):
        assert reason in millrace.notes


# ---- Sinks ----


def test_a_recording_replays_through_the_same_stages_compressed_or_not(start):
    pictures = [picture(seed, (33, 65), np.uint32) for seed in range(3)]
    kit.save(series(frame(each, "bslz4") for each in pictures))
    for source, sink in (("in", "once"), ("once", "twice")):
        sinks = f"--out record:{sink}.rec --out npy:{sink}.npy --out raw:{sink}.raw"
        stages = "--stage decompress --stage hits"
        start(f"--in record:{source}.rec {stages} {sinks}").wait(0, [5, 3, 3])
        frames = np.load(f"{sink}.npy")
        assert frames.dtype == np.uint32 and np.array_equal(frames, pictures)
        assert Path(f"{sink}.raw").read_bytes() == frames.tobytes()
    assert kit.load("once.rec") == kit.load("twice.rec")


def test_an_array_takes_further_frames_of_its_own_shape_alone(start):
    pixels = picture(9, (6, 4), np.uint8)
    arguments = "--in record:in.rec --out npy:out.npy,append"
    for frames in ([], [frame(pixels)]):
        kit.save(series(frames))
        start(arguments).wait(0, len(frames))
        assert len(np.load("out.npy")) == len(frames)
    kit.save([frame(pixels.T.copy()), frame(pixels, "bslz4"), frame(pixels + 1)])
    millrace = start(arguments)
    assert millrace.wait(1)["sinks"][0]["sent"] == 1
    assert "has 4 rows of 6 u8" in millrace.notes and "add the stage decompress" in millrace.notes
    assert np.array_equal(np.load("out.npy"), [pixels, pixels + 1])


def test_datagrams_leave_out_the_start_and_the_end(start):
    pixels = picture(10, (4, 4))
    kit.save(series([frame(pixels)]))
    with socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.bind(("127.0.0.1", 0))
        receiver.settimeout(PATIENCE_S)
        start(f"--in record:in.rec --out udp:127.0.0.1:{receiver.getsockname()[1]}").wait(0, 1)
        assert receiver.recv(100) == pixels.tobytes()


def test_a_waterfall_draws_profiles_and_leaves_out_the_start_and_the_end(start):
    kit.save(series([frame(picture(5, (8, 8)))] * 3))
    np.save("bins.npy", np.arange(64).reshape(8, 8) // 4)
    start("--in record:in.rec --stage profile:bins.npy --out waterfall:out.png").wait(outputs=3)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_pixels_are_not_written_as_lines():
    kit.save(series([]))
    assert "part=0 for the metadata" in refusal("--in", "record:in.rec", "--out", "lines:out")


@pytest.mark.parametrize("sink", ["npy:out.npy", "waterfall:out.png"])
def test_a_sink_that_is_given_a_type_takes_only_plain_pixels_of_that_type(start, sink):
    pixels = picture(11, (16, 32))
    kit.save([frame(pixels, "bslz4"), frame(pixels.astype(np.uint32)), frame(pixels)])
    millrace = start(f"--in record:in.rec --out {sink},format=u16")
    summary = millrace.wait(1)["sinks"][0]
    assert (summary["sent"], summary["dropped"]) == (1, 2)
    assert "add the stage decompress" in millrace.notes
    assert "format=u16 contradicts a frame, which holds u32" in millrace.notes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--stage decompress --stage spectrum:64", "read cf32 samples, but the stream holds a det"),
        ("--stage decompress --stage chunk:64,format=f32", "read f32 samples"),
        ("--stage chunk:64,format=u16", "read u16 samples"),
        ("--stage decompress --out waterfall:out.png", "put the stage profile before it"),
    ],
)
def test_pixels_are_not_read_as_other_numbers(arguments, words):
    kit.save(series([]))
    assert words in refusal("--in", "record:in.rec", "--out", "raw:out", *arguments.split())


def test_what_only_has_the_tag_of_a_frame_is_replayed_without_its_format(start):
    numbers = np.arange(5, dtype=np.float32)
    kit.save([frame(picture(12, (4, 4)), data=numbers.tobytes())])
    start("--in record:in.rec,ignore_format --out npy:out.npy,format=f32").wait(outputs=1)
    assert np.array_equal(np.load("out.npy"), [numbers])
