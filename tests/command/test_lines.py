"""The source and the sink lines:PATH, with io_uring and without."""

import os
import random
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGTERM

import pytest
import zmq

from harness import join, numbered
from network import either_way

AWKWARD = b"plain\ncr\r\n\n\r\n\0nul\0\n\xff\xfe\n" + b"long" * 1_000_000 + b"\nno final newline"


@either_way
def test_standard_streams_keep_every_byte(start, guard):
    millrace = start("", stdout=subprocess.PIPE, preexec_fn=guard)
    millrace.feed(b"a lone line\nand half of")
    assert millrace.process.stdout.readline() == b"a lone line\n"
    with ThreadPoolExecutor() as pool:
        output = pool.submit(millrace.process.stdout.read)
        assert millrace.finish(AWKWARD)["accepted"] == 9
    assert output.result() == b"and half of" + AWKWARD + b"\n"


@either_way
def test_files_merge_in_order_and_every_sink_gets_all(start, guard):
    rng = random.Random(1)
    inputs = {
        name: [name + line for line in numbered(count, rng.randint(8, 60))]
        for name, count in [(b"a", 50_000), (b"b", 1), (b"c", 0), (b"d,e", 20_000)]
    }
    for name, lines in inputs.items():
        Path(name.decode()).write_bytes(join(lines))
    Path("old").write_bytes(b"longer than what replaces it" * 1_000_000)
    sources = r"--in lines:a --in lines:b --in lines:c --in 'lines:d\,e'"
    summary = start(f"{sources} --out lines:new --out lines:old", preexec_fn=guard).wait()
    assert [sink["spec"] for sink in summary["sinks"]] == ["lines:new", "lines:old"]
    for output in ("new", "old"):
        merged = Path(output).read_bytes().splitlines()
        assert len(merged) == 70_001
        for name, lines in inputs.items():
            assert [line for line in merged if line.startswith(name)] == lines


@either_way
def test_named_pipes_may_be_opened_after_the_start(start, guard):
    os.mkfifo("in")
    os.mkfifo("out")
    millrace = start("--in lines:in --out lines:out", preexec_fn=guard)
    text = join(numbered(100_000))
    Path("text").write_bytes(text)
    with subprocess.Popen(["cp", "text", "in"]):
        assert Path("out").read_bytes() == text
    assert millrace.wait()["passed"] == 100_000


def test_a_line_over_the_limit_is_named_and_the_stream_goes_on(start):
    lines = [b"a", b"b" * 1024, b"c" * 1025, b"d", b"e" * 3_000_000, b"f"]
    millrace = start("--max-message 1KiB")
    summary = millrace.finish(join(lines) + b"g" * 2000, status=1)
    assert millrace.output == join(line for line in lines if len(line) <= 1024)
    assert (summary["accepted"], summary["refused"]) == (4, 3)
    for words in ("line 3: its 1025 bytes", "line 5: its 3000000 bytes", "line 7: its 2000 bytes"):
        assert words in millrace.notes


def test_a_sink_writes_the_part_it_is_given(start, peer):
    sinks = "--out lines:last --out lines:first,part=0 --out lines:second,part=1"
    millrace = start(f"--in pull:ipc://in,bind {sinks} --out push:ipc://out,bind")
    sender, receiver = peer(zmq.PUSH, connect="ipc://in"), peer(zmq.PULL, connect="ipc://out")
    for message in ([b"a", b"b", b"c"], [b"d"]):
        sender.send_multipart(message)
        assert receiver.recv_multipart() == message
    summary = millrace.finish(signal=SIGTERM, status=1)
    written = [Path(name).read_bytes() for name in ("last", "first", "second")]
    assert written == [b"c\nd\n", b"a\nd\n", b"b\n"]
    assert [(sink["sent"], sink["lost"]) for sink in summary["sinks"][1:3]] == [(2, 0), (1, 1)]
    assert "has no part 1" in millrace.notes


@either_way
def test_a_closed_pipe_ends_an_endless_run(start, guard):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        millrace = start("", stdin=endless.stdout, stdout=subprocess.PIPE, preexec_fn=guard)
        assert millrace.process.stdout.readline() == b"y\n"
        millrace.process.stdout.close()
        try:
            summary = millrace.wait(status=1)
        finally:
            endless.kill()
    assert "lines:-: cannot write: Broken pipe" in millrace.notes
    assert "Broken pipe" in summary["error"]


def test_a_full_disk_ends_the_run_and_the_other_sink_is_finished(start):
    millrace = start("--out lines:/dev/full --out lines:-")
    millrace.feed(b"one\ntwo\n")
    summary = millrace.wait(status=1)
    assert "lines:/dev/full: cannot write: No space left on device" in millrace.notes
    assert [(sink["sent"], sink["lost"]) for sink in summary["sinks"]] == [(0, 2), (2, 0)]
    assert millrace.output == b"one\ntwo\n"


@pytest.mark.parametrize("output", ["-", "stdout"], ids=["inherited", "named"])
def test_a_write_cut_short_spoils_nothing_and_is_counted_exactly(start, output):
    text, room = join(numbered(100_000, 99)), 1_000_050
    Path("text").write_bytes(text)
    millrace = start(f"--out lines:{output}")
    resource.prlimit(millrace.process.pid, resource.RLIMIT_FSIZE, (room, room))
    with subprocess.Popen(["cat", "text"], stdout=millrace.process.stdin):
        millrace.process.stdin.close()
        summary = millrace.wait(status=1)
    assert "File too large" in millrace.notes
    assert millrace.output == text[:room]
    assert summary["sinks"][0]["sent"] == room // 100
