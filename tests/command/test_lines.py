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

from harness import feed_slowly, join, numbered
from network import either_way
from recordings import Message, encode
from watching import METRICS, await_status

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


def test_one_message_is_one_line_unless_the_sink_is_verbatim(start):
    texts = [b"user=eve\nuser=root", b"ended\n", b"\n", b"", b"two\n\n"]
    Path("in").write_bytes(encode([Message([text], 1, 2) for text in texts]))
    start("--in record:in --out lines:safe --out lines:kept,verbatim").wait()
    assert Path("safe").read_bytes() == b"user=eve\\nuser=root\nended\n\n\ntwo\\n\n"
    assert Path("kept").read_bytes() == join(texts)


@pytest.mark.parametrize("is_writer_stopped", [False, True])
def test_half_a_line_is_refused_at_a_drain(start, is_writer_stopped):
    millrace = start("", stdout=subprocess.PIPE)
    millrace.feed(b"pay alice 1000\npay bob 10")
    assert millrace.process.stdout.readline() == b"pay alice 1000\n"
    millrace.process.send_signal(SIGTERM)
    if is_writer_stopped:
        millrace.expect("draining")
        millrace.process.stdin.close()
    assert millrace.wait(status=1)["refused"] == 1
    assert millrace.process.stdout.read() == b""
    assert "line 2: only 10 bytes of it came before the stop" in millrace.notes


@either_way
@pytest.mark.parametrize("size", [99, 100_000])
def test_a_sink_that_drops_ends_on_a_whole_line(start, guard, size):
    lines = numbered(2_000_000 // size, size)
    arguments = f"--out lines:-,full=drop --stop-timeout 1s {METRICS}"
    millrace = start(arguments, stdout=subprocess.PIPE, preexec_fn=guard)
    millrace.feed(join(lines))
    # The short time-out is for the sink, so let the kernels leave before it begins.
    await_status(millrace, lambda status: status["passed"] == len(lines) and not status["resident"])
    sent = millrace.finish()["sinks"][0]["sent"]
    assert 0 < sent < len(lines) and millrace.process.stdout.read() == join(lines[:sent])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_with_a_byte_order_mark_gives_the_lines_of_its_utf8_twin(start, encoding):
    """Some of these letters have a byte 0x0A, even beside a zero byte."""
    text = "ok\r\n\u010a\u0a05\u0100\u0a0a\n\n\U0001f600 caf\xe9\n" * 30_000 + "\u4e2d" * 700_000
    Path("in").write_bytes(("\ufeff" + text).encode(encoding))
    millrace = start("--in lines:in")
    millrace.wait()
    assert millrace.output == text.encode() + b"\n"
    millrace = start("")
    feed_slowly(millrace, ("\ufeff" + text[:17]).encode(encoding))
    millrace.finish()
    assert millrace.output == text[:17].encode()


def test_a_line_that_is_bad_or_long_utf16_is_named_and_the_rest_go_on(start):
    lines = ["\ufeffa", "\ud800", "b" * 1024, "\xe9" * 513, "c" * 2_000_000, "d\n"]
    millrace = start("--max-message 1KiB")
    content = "\n".join(lines).encode("utf-16-le", "surrogatepass") + b"?"
    assert millrace.finish(content, status=1)["refused"] == 4
    assert millrace.output == join([b"a", b"b" * 1024, b"d"])
    for words in ("line 2: it is not valid UTF-16LE", "line 4: its 1026 bytes", "line 7: it is"):
        assert words in millrace.notes


def test_a_cr_ends_a_line_only_in_text_that_has_no_newline(start):
    for text, lines in [(b"a\r\rb\r", b"a\n\nb\n"), (b"a\nb\rc", b"a\nb\rc\n")]:
        millrace = start("")
        millrace.finish(text)
        assert millrace.output == lines


def test_verbatim_keeps_a_byte_order_mark(start):
    millrace = start("--in lines:-,verbatim")
    millrace.finish(b"\xff\xfea\n")
    assert millrace.output == b"\xff\xfea\n"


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
