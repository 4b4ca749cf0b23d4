"""The life of an output file: appending, torn ends, rotation, and the terminal."""

import os
import socket
import subprocess
import time
import zlib
from pathlib import Path
from signal import SIGHUP, SIGTERM

import pytest

from harness import MILLRACE, PATIENCE_S, join, numbered, run
from network import either_way
from recordings import Message, decode, encode, packet_tag
from test_pcap import ETHERNET, FRAME, MICRO, RAW, ask, pcap, read, tcpdump

SINKS = ["lines:out", "lines:out.gz", "record:out", "record:out.zst", "pcap:out", "pcap:out.pcapng"]


def command(backend, *arguments, **options):
    line = [MILLRACE, "run", "--backend", backend, *arguments]
    return subprocess.run(line, stderr=subprocess.PIPE, timeout=PATIENCE_S, **options)


def lines_in(backend, spec):
    done = run("run", "--backend", backend, "--in", spec, "--out", "lines:-,verbatim")
    assert done.returncode == 0, done.stderr
    return done.stdout


def await_true(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def feed_to_file(millrace, line, path):
    """Returns once the file has the line. gzip passes on what is not compressed."""
    reader = ["zstd" if path.suffix == ".zst" else "gzip", "-dcf", path]
    ask(reader[0], "--version")
    millrace.feed(line)
    await_true(lambda: line.strip() in subprocess.run(reader, capture_output=True).stdout)


def path_of(spec):
    return Path(spec.split(":")[1])


@pytest.mark.parametrize(
    ("source", "option", "kept"),
    [
        ("file", "", False),
        ("file", ",append", True),
        ("pipe", "", False),
        ("named pipe", "", True),
        ("socket", "", True),
        ("socket", ",overwrite", False),
    ],
)
def test_an_output_is_emptied_only_if_the_input_can_be_read_again(backend, source, option, kept):
    Path("out").write_bytes(b"old\n")
    if source == "file":
        Path("in").write_bytes(b"new\n")
        theirs = os.open("in", os.O_RDONLY)
    elif source == "named pipe":
        os.mkfifo("in")
        ours, theirs = os.open("in", os.O_RDWR), os.open("in", os.O_RDONLY)
    else:
        theirs, ours = os.pipe() if source == "pipe" else (s.detach() for s in socket.socketpair())
    line = [MILLRACE, "run", "--backend", backend, "--out", f"lines:out{option}"]
    with subprocess.Popen(line, stdin=theirs) as process:
        if source != "file":
            os.write(ours, b"new\n")
            os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
    assert Path("out").read_bytes() == (b"old\nnew\n" if kept else b"new\n")


def test_dead_letters_are_appended(start, backend):
    for text in (b"one\n", b"", b"two\n"):
        millrace = start("--stage pass,part=1 --dead-letter record:dead")
        millrace.feed(text)
        millrace.process.stdin.close()
        millrace.process.wait(PATIENCE_S)
    assert lines_in(backend, "record:dead") == b"one\ntwo\n"


@pytest.mark.parametrize("path", ["-", "/dev/stdout", "/dev/fd/1", "link"])
def test_standard_output_by_any_name_is_not_emptied(backend, path):
    Path("link").symlink_to("/dev/stdout")
    Path("log").write_bytes(b"old\n")
    with open("log", "ab") as log:
        done = command(backend, "--out", f"lines:{path}", input=b"new\n", stdout=log)
    assert done.returncode == 0 and Path("log").read_bytes() == b"old\nnew\n"


@pytest.mark.parametrize("spec", SINKS)
def test_a_run_that_was_killed_hides_nothing_of_the_next(start, backend, spec):
    for text in (b"the first run's only line\n", b"a second, which is killed as well\n"):
        millrace = start(f"--out {spec},append")
        feed_to_file(millrace, text, path_of(spec))
        millrace.close()
    start(f"--out {spec},append").finish(b"third\n")
    expected = b"the first run's only line\na second, which is killed as well\nthird\n"
    assert lines_in(backend, spec) == expected
    if spec == "lines:out.gz":
        assert ask("gzip", "-dc", "out.gz") == expected
    if spec.startswith("pcap"):
        assert tcpdump(path_of(spec)).count(b"\t0x0000:") == 3


@pytest.mark.parametrize("zeros", [0, 4096], ids=["torn", "zeros"])
@pytest.mark.parametrize("spec", ["record:out", "pcap:out", "pcap:out.pcapng"])
def test_a_torn_message_is_removed(start, backend, spec, zeros):
    start(f"--out {spec}").finish(b"whole\n")
    whole = path_of(spec).read_bytes()[: -32 if spec == "record:out" else None]
    start(f"--out {spec}").finish(b"whole\n" + b"torn" * 100 + b"\n")
    torn = path_of(spec).read_bytes()[:-100]
    path_of(spec).write_bytes(whole + bytes(zeros) if zeros else torn)
    start(f"--out {spec},append").finish(b"next\n")
    assert lines_in(backend, spec) == b"whole\nnext\n"


def test_a_torn_line_is_ended_and_kept(start):
    Path("out").write_bytes(b"whole\nto")
    packer = zlib.compressobj(wbits=31)
    torn = packer.compress(b"whole\nto") + packer.flush(zlib.Z_SYNC_FLUSH)
    Path("out.gz").write_bytes(ask("gzip", text=b"first\n") + torn)
    Path("padded.gz").write_bytes(ask("gzip", text=b"whole\nto") + bytes(512))
    sinks = " ".join(f"--out lines:{name},append" for name in ("out", "out.gz", "padded.gz"))
    start(sinks).finish(b"next\n")
    assert Path("out").read_bytes() == ask("gzip", "-dc", "padded.gz") == b"whole\nto\nnext\n"
    assert ask("gzip", "-dc", "out.gz") == b"first\nwhole\nto\nnext\n"


def test_zeros_at_the_end_of_a_torn_gzip_file_are_not_decoded(start):
    packed = ask("gzip", text=b"".join(b"line %d\n" % (i * i) for i in range(5000)))
    cuts = {"early.gz": (3000, 1), "late.gz": (9000, 1_100_000), "checksum.gz": (-6, 4096)}
    for name, (size, zeros) in cuts.items():
        Path(name).write_bytes(packed[:size] + bytes(zeros))
    start(" ".join(f"--out lines:{name},append" for name in cuts)).finish(b"next\n")
    for name, (size, _) in cuts.items():
        kept = zlib.decompressobj(wbits=31).decompress(packed[:size].rstrip(b"\0"))
        assert ask("gzip", "-dc", name) == kept.removesuffix(b"\n") + b"\nnext\n"


def test_a_long_zstd_file_that_is_torn_keeps_all_that_could_be_read(start):
    ask("zstd", "--version")
    start("--out lines:out.zst").finish(join(numbered(100_000, 99)))
    os.truncate("out.zst", Path("out.zst").stat().st_size - 1000)
    known = subprocess.run(["zstd", "-dc", "out.zst"], capture_output=True).stdout
    start("--out lines:out.zst,append").finish(b"next\n")
    assert len(known) > 9_000_000
    assert ask("zstd", "-dc", "out.zst") == known.removesuffix(b"\n") + b"\nnext\n"


def test_half_a_sample_does_not_shift_those_that_follow(start):
    Path("out").write_bytes(b"abcdef")
    start("--in raw:-,format=f32 --out raw:out,append").finish(b"ghij")
    assert Path("out").read_bytes() == b"abcdef\0\0ghij"


def test_packets_are_appended_under_the_header_that_a_capture_has(start):
    Path("old").write_bytes(pcap([(1, 2, FRAME, 99)], ">", MICRO))
    Path("in").write_bytes(pcap([(3, 4567, FRAME, 99)]))
    start("--in pcap:in --out pcap:old,append").wait()
    assert Path("old").read_bytes() == pcap([(1, 2, FRAME, 99), (3, 4, FRAME, 99)], ">", MICRO)


RECORDING = encode([Message([b"one"], 1, 2), Message([b"two"], 1, 2)])
OTHERS = {
    "looks like a recording": ("lines:out", RECORDING),
    "UTF-16LE text": ("lines:out", "text\n".encode("utf-16")),
    "holds uncompressed data, and its name says zstd": ("lines:out.zst", b"text\n"),
    "looks like text": ("record:out", b"text\n"),
    "fails its checksum": ("record:out", RECORDING.replace(b"one", b"1ne")[:-1]),
    "link type is RAW (101), not EN10MB (1)": ("pcap:out", pcap([], link_type=RAW)),
    "it is pcap, not pcapng": ("pcap:out.pcapng", pcap([])),
}


@pytest.mark.parametrize("words", OTHERS)
def test_a_file_that_cannot_be_continued_is_refused_and_left_alone(backend, words):
    spec, content = OTHERS[words]
    path_of(spec).write_bytes(content)
    Path("in").write_bytes(pcap([]))
    source = "pcap:in" if spec.startswith("pcap") else "-"
    sinks = ["--out", "raw:new", "--out", f"{spec},append"]
    done = run("run", "--backend", backend, "--in", source, *sinks)
    assert done.returncode == 2 and words in done.stderr.decode()
    assert path_of(spec).read_bytes() == content and not Path("new").exists()


def test_two_runs_cannot_share_an_output(start, backend):
    millrace = start("--out lines:out")
    feed_to_file(millrace, b"one\n", Path("out"))
    done = run("run", "--backend", backend, "--out", "lines:out", text=b"other\n")
    assert done.returncode == 2 and b"another run is writing it" in done.stderr
    millrace.finish(b"two\n")
    assert Path("out").read_bytes() == b"one\ntwo\n"


@pytest.mark.parametrize("how", ["rename", "truncate"])
@pytest.mark.parametrize("spec", SINKS)
def test_each_file_of_a_rotation_can_be_read_alone(start, backend, spec, how):
    path, old = path_of(spec), Path("old")
    millrace = start(f"--out {spec}")
    feed_to_file(millrace, b"a line from before the rotation\n", path)
    if how == "rename":
        path.rename(old)
        millrace.process.send_signal(SIGHUP)
        await_true(path.exists)
    else:
        os.truncate(path, 0)
    millrace.finish(b"after\n")
    assert lines_in(backend, spec) == b"after\n"
    if how == "rename":
        assert lines_in(backend, spec.split(":")[0] + ":old").startswith(b"a line from before")


def test_rotations_in_full_flow_lose_nothing(start):
    messages = [Message([line], 1, packet_tag(999, ETHERNET, 1)) for line in numbered(4000, 999)]
    content = encode(messages)
    millrace = start("--in record:- --out record:out --out pcap:out.pcapng")
    step = len(content) // 4
    for i in range(3):
        millrace.feed(content[i * step : (i + 1) * step])
        os.rename("out", f"{i}")
        os.rename("out.pcapng", f"{i}.pcapng")
        millrace.process.send_signal(SIGHUP)
        await_true(lambda: Path("out").exists() and Path("out.pcapng").exists())
    millrace.finish(content[3 * step :])
    names = ["0", "1", "2", "out"]
    assert [each for name in names for each in decode(Path(name).read_bytes())] == messages
    captures = [Path(f"{name}.pcapng").read_bytes() for name in names]
    parts = [each.parts for capture in captures for each in read(start, capture)[0]]
    assert parts == [each.parts for each in messages]


@either_way
@pytest.mark.parametrize("path", ["-", "stdout"])
def test_truncation_leaves_no_hole(start, guard, path):
    millrace = start(f"--out lines:{path}", preexec_fn=guard)
    feed_to_file(millrace, b"one\n", Path("stdout"))
    os.truncate("stdout", 0)
    millrace.finish(b"two\n")
    assert millrace.output == b"two\n"


def test_a_path_that_cannot_be_reopened_fails_the_run_and_loses_nothing(start):
    millrace = start("--out lines:out")
    os.rename("out", "old")
    os.mkdir("out")
    millrace.process.send_signal(SIGHUP)
    millrace.expect("Is a directory; it writes on in the file that had this name")
    millrace.finish(b"kept\n", status=1)
    assert Path("old").read_bytes() == b"kept\n"


def test_an_output_that_was_deleted_is_a_loss(start):
    millrace = start("--out lines:out")
    os.unlink("out")
    millrace.finish(b"gone\n", status=1)
    assert "the file was deleted while it was written" in millrace.notes


def test_a_stop_of_a_quiet_pipe_loses_nothing(start):
    millrace = start("--out lines:out")
    feed_to_file(millrace, b"one\n", Path("out"))
    assert millrace.finish(signal=SIGTERM)["passed"] == 1


@pytest.mark.parametrize(
    ("arguments", "text", "status", "shown"),
    [
        ("--out record:-", b"", 2, b""),
        ("--out pcap:/dev/stdout", b"", 2, b""),
        ("--stage spectrum:64", b"", 2, b""),
        ("--out lines:-", b"a\n\0\nb\n", 1, b"a\r\nb\r\n"),
        ("--out raw:-", b"a\n", 0, b"a"),
        ("--out raw:-,verbatim", b"\0\n", 0, b"\0"),
    ],
)
def test_binary_output_is_not_sent_to_a_terminal(backend, arguments, text, status, shown):
    screen, terminal = os.openpty()
    done = command(backend, *arguments.split(), input=text, stdout=terminal)
    os.write(terminal, b"END")
    seen = b""
    while not seen.endswith(b"END"):
        seen += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert (done.returncode, seen) == (status, shown + b"END")
    assert (b"not sent to a terminal" in done.stderr) == (status != 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--in pcap:in --stage bpf:udp", b"packets, which lines would spoil"),
        ("--in pcap:- --out lines:out", b"packets, which lines would spoil"),
        ("--in pcap:in --stage flows,max=64 --out pcap:out", b"flows makes lines of JSON"),
    ],
)
def test_packets_and_lines_are_not_taken_for_each_other(backend, arguments, words):
    Path("in").write_bytes(pcap([]))
    done = command(backend, *arguments.split(), input=b"", stdout=subprocess.PIPE)
    assert done.returncode == 2 and words in done.stderr and not Path("out").exists()
    assert command(backend, "--in", "pcap:in", stdout=subprocess.DEVNULL).returncode == 0


@pytest.mark.parametrize("source", ["record:saved", "record:-"])
def test_replayed_packets_are_not_written_as_lines(backend, source):
    Path("saved").write_bytes(saved := encode([Message([FRAME], 1, packet_tag(999, ETHERNET))]))

    def replay(*rest):
        return run("run", "--backend", backend, "--in", source, *rest, text=saved)

    done = replay()
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"a message is a packet, which lines would spoil" in done.stderr
    assert replay("--out", "lines:-,verbatim").stdout == FRAME + b"\n"
    assert replay("--out", "lines:/dev/null").returncode == 0


def test_text_that_a_stage_made_of_packets_is_replayed_as_lines(backend):
    Path("saved").write_bytes(encode([Message([b"udp"], 1, packet_tag(3, ETHERNET))]))
    done = run("run", "--backend", backend, "--in", "record:saved")
    assert (done.returncode, done.stdout) == (0, b"udp\n")


@pytest.mark.parametrize(
    ("source", "option", "status", "sent"),
    [
        ("pcap:in", "", 2, b""),
        ("record:saved", "", 1, b""),
        ("record:saved", ",verbatim", 0, FRAME + b"\n"),
        ("record:saved", ",frame=u32be", 0, len(FRAME).to_bytes(4, "big") + FRAME),
    ],
)
def test_packets_are_not_sent_as_lines(backend, source, option, status, sent):
    Path("in").write_bytes(pcap([]))
    Path("saved").write_bytes(encode([Message([FRAME], 1, packet_tag(999, ETHERNET))]))
    with socket.create_server(("127.0.0.1", 0)) as server:
        out = f"tcp:127.0.0.1:{server.getsockname()[1]}{option}"
        done = run("run", "--backend", backend, "--in", source, "--out", out)
        assert done.returncode == status, done.stderr
        assert (b"which lines would spoil; use frame=u32be" in done.stderr) == (status != 0)
        if sent:
            with server.accept()[0] as peer:
                assert peer.makefile("rb").read() == sent
