"""The sink jsonl:, as Python's json and jq read it."""

import base64
import gzip
import json
import random
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

from harness import PATIENCE_S, join, numbered, run
from network import wait_until
from recordings import Message, encode
from watching import METRICS, await_status, moody


def bytes_of(part):
    return part.encode() if isinstance(part, str) else base64.b64decode(part["base64"], None, True)


def objects(content):
    """splitlines ends a line at many characters, and none of those may stand in one."""
    return [json.loads(line) for line in content.decode().splitlines()]


def texts(content):
    return [bytes_of(each["parts"][-1]) for each in objects(content)]


def is_utf_8(part):
    return part.decode(errors="ignore").encode() == part


PIECES = [b"\0", b"\n", b"\r", b'"', b"\\", b"\x1b[2J", b"\x7f", b"text", b'{"base64":"AA=="}']
PIECES += [each.encode() for each in "é\x85\x9b\u2028\u2029\ufeff\uffff\U0001f600"]
NOT_UTF_8 = [b"\xff", b"\xc3", b"\xc0\x80", b"\xe2\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]


@pytest.fixture
def awkward(start):
    """Gives messages, and what the sink has made of them."""
    rng = random.Random(1)

    def part():
        pieces = rng.choice([PIECES, PIECES + NOT_UTF_8])
        return b"".join(rng.choices(pieces, k=rng.randrange(6)))

    lists = [[part() for _ in range(rng.randint(1, 4))] for _ in range(500)]
    lists += [[bytes([i]) for i in range(256)], [b"\0" * 100_000, rng.randbytes(300_000)]]
    times = [1, 2**64 - 2] + [rng.getrandbits(62) for _ in lists[2:]]
    messages = [Message(parts, time, 0) for parts, time in zip(lists, times, strict=True)]
    Path("in").write_bytes(encode(messages))
    millrace = start("--in lines:/dev/null --in record:in --out jsonl:-")
    millrace.wait()
    return messages, millrace.output


def test_every_byte_and_nanosecond_survives(awkward):
    messages, output = awkward
    assert not {*"\0\x1b\x9b"} & {*output.decode()}
    for sequence, (message, got) in enumerate(zip(messages, objects(output), strict=True)):
        seconds, rest = divmod(message.time_ns, 10**9)
        time = f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{rest:09}Z"
        parts = got.pop("parts")
        assert got == {"version": 1, "time": time, "source": 1, "sequence": sequence}
        assert list(map(bytes_of, parts)) == message.parts
        assert [isinstance(each, str) for each in parts] == list(map(is_utf_8, message.parts))


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_jq_reads_the_same(awkward):
    _, output = awkward
    done = subprocess.run(["jq", "-ac", "."], input=output, capture_output=True, timeout=PATIENCE_S)
    assert objects(done.stdout) == objects(output)


def test_a_dead_letter_has_its_verdict(start):
    millrace = start(f"--stage {moody()} --dead-letter jsonl:dead {METRICS}")
    millrace.feed(b"fails\n")
    await_status(millrace, lambda status: status["failed"])
    millrace.feed(b"yields\n")
    await_status(millrace, lambda status: status["accepted"] == 2)
    millrace.process.send_signal(SIGINT)
    millrace.expect("draining")
    millrace.finish(signal=SIGTERM, status=1)
    letters = [(each["verdict"], each["parts"]) for each in objects(Path("dead").read_bytes())]
    assert letters == [("failed", ["fails"]), ("dropped", ["yields"])]


def test_a_slow_reader_gets_everything(start):
    lines = [*numbered(3000, 300), b"." * 600_000, b"last"]
    Path("in").write_bytes(join(lines))
    millrace = start("--in lines:in --out jsonl:-", stdout=subprocess.PIPE)
    assert texts(b"".join(iter(lambda: millrace.process.stdout.read1(999), b""))) == lines
    millrace.wait()


OLD = b'{"version":1,"parts":["old"]}'


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("out", OLD + b'\n{"version":1,"parts":["a]}', 1),
        ("out", OLD + b"\n" + bytes(100), 1),
        ("out", b'{"ver', 0),
        ("out", OLD + b"\n" + OLD, 2),
        ("out", b'{"parts": ["old"]}', 1),
        ("out.gz", OLD + b"\n" + OLD[:20], 1),
    ],
    ids=["torn", "zeros", "only-line", "whole", "foreign", "gzip"],
)
def test_a_torn_last_line_is_removed_and_a_whole_one_kept(start, name, content, kept):
    pack, unpack = (gzip.compress, gzip.decompress) if ".gz" in name else (bytes, bytes)
    Path(name).write_bytes(pack(content))
    start(f"--out jsonl:{name},append").finish(b"new\n")
    assert texts(unpack(Path(name).read_bytes())) == [b"old"] * kept + [b"new"]


@pytest.mark.parametrize("content", [b"a plain log", OLD.decode().encode("utf-16")])
def test_a_file_of_another_kind_is_not_appended_to(content):
    Path("out").write_bytes(content)
    done = run("run", "--backend", "cpu", "--out", "jsonl:out,append", text=b"new\n")
    assert done.returncode == 2 and b"cannot append" in done.stderr
    assert Path("out").read_bytes() == content


def test_rotation_leaves_two_files_that_can_be_read_alone(start):
    millrace = start("--out jsonl:out.gz")
    millrace.feed(b"first\n")
    wait_until(lambda: Path("out.gz").stat().st_size)
    Path("out.gz").rename("old.gz")
    millrace.process.send_signal(SIGHUP)
    wait_until(Path("out.gz").exists)
    millrace.finish(b"second\n")
    both = [texts(gzip.decompress(Path(name).read_bytes())) for name in ("old.gz", "out.gz")]
    assert both == [[b"first"], [b"second"]]
