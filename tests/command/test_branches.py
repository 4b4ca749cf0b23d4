"""Branches on the command line, against grep."""

from pathlib import Path
from signal import SIGINT

import pytest
import zmq

from harness import grep, join, numbered, run
from watching import METRICS, await_status


def test_each_branch_gets_what_the_earlier_ones_left(start, real_logs):
    Path("first.txt").write_text("WARN\nError\n")
    Path("second.txt").write_text("blk_\n")
    millrace = start(
        "--out lines:all --branch match:first.txt --out lines:first"
        " --branch match:second.txt --stage match:second.txt --out lines:second"
    )
    millrace.feed(real_logs)
    millrace.process.stdin.close()
    first = grep("first.txt", real_logs)
    second = grep("second.txt", grep("first.txt", real_logs, "-v"))
    both = grep("first.txt", real_logs, "-f", "second.txt")
    millrace.wait(outputs=[text.count(b"\n") for text in (both, first, second)])
    assert [Path(name).read_bytes() for name in ("all", "first", "second")] == [both, first, second]


def test_branches_share_standard_output_by_default(backend):
    Path("a.txt").write_text("a\n")
    Path("b.txt").write_text("b\n")
    branches = ["--branch", "match:a.txt", "--branch", "match:b.txt"]
    result = run("run", "--backend", backend, *branches, text=b"a\nb\nc\nab\n")
    assert (result.returncode, result.stdout) == (0, b"a\nb\nab\n")


def test_a_branch_with_no_sink_is_refused(backend):
    Path("a.txt").write_text("a\n")
    branches = ["--branch", "match:a.txt", "--branch", "pass", "--out", "lines:rest"]
    result = run("run", "--backend", backend, *branches)
    assert result.returncode == 2 and b"the branch match:a.txt has no sink" in result.stderr
    assert not Path("rest").exists()


def test_a_server_answers_from_every_branch(start, peer):
    Path("a.txt").write_text("a\n")
    Path("b.txt").write_text("b\n")
    millrace = start("--branch match:a.txt --branch match:b.txt --serve router:ipc://s,bind")
    client = peer(zmq.REQ, connect="ipc://s")
    for request, reply in ((b"a", b"a"), (b"b", b"b"), (b"c", b"millrace:filtered")):
        client.send(request)
        assert client.recv() == reply
    millrace.process.send_signal(SIGINT)
    millrace.wait(outputs=3)


def test_each_tee_gets_every_line(start, real_logs):
    Path("first.txt").write_text("WARN\nError\n")
    Path("second.txt").write_text("blk_\n")
    millrace = start(
        "--out lines:all --tee --stage match:first.txt --out lines:first"
        " --tee --stage match:second.txt --out lines:second"
    )
    millrace.feed(real_logs)
    millrace.process.stdin.close()
    wanted = [real_logs, grep("first.txt", real_logs), grep("second.txt", real_logs)]
    millrace.wait(outputs=[text.count(b"\n") for text in wanted])
    assert [Path(name).read_bytes() for name in ("all", "first", "second")] == wanted


def test_a_monitor_that_nobody_watches_does_not_hold_up_a_recording(start):
    text = join(numbered(3000, 1000))
    monitor = "--tee --stage pass --out push:ipc://monitor,bind,full=latest"
    millrace = start(f"--ring 64KiB --stop-timeout 1s {METRICS} {monitor} --tee --out lines:kept")
    millrace.feed(text)
    # The short time-out is for the monitor, so let the kernels leave before it begins.
    await_status(millrace, lambda status: status["passed"] == 3000 and not status["resident"])
    millrace.finish()
    assert Path("kept").read_bytes() == text


def test_a_server_answers_from_the_trunk_while_a_tee_logs(start, peer):
    Path("a.txt").write_text("a\n")
    millrace = start("--serve router:ipc://s,bind --tee --stage match:a.txt --out lines:log")
    client = peer(zmq.REQ, connect="ipc://s")
    for request in b"a", b"b":
        client.send(request)
        assert client.recv() == request
    millrace.process.send_signal(SIGINT)
    millrace.wait(outputs=[1, 2])
    assert Path("log").read_text() == "a\n"


def test_a_sink_ahead_of_its_tees_stage_is_refused():
    result = run("run", "--tee", "--out", "lines:raw", "--stage", "pass")
    assert result.returncode == 2 and b"in a --tee of their own" in result.stderr


def test_a_tee_cannot_pass_a_request_that_no_branch_took_and_its_failure_is_told(start, peer):
    Path("a.txt").write_text("a\n")
    millrace = start(
        "--serve router:ipc://s,bind --branch match:a.txt --tee --stage pass,part=1 --out lines:log"
    )
    client = peer(zmq.REQ, connect="ipc://s")
    for request, reply in (
        ([b"a", b"x"], [b"a", b"x"]),
        ([b"b", b"y"], [b"millrace:filtered"]),
        ([b"a"], [b"millrace:failed"]),
    ):
        client.send_multipart(request)
        assert client.recv_multipart() == reply
    millrace.process.send_signal(SIGINT)
    millrace.wait(outputs=[2, 3])
    assert Path("log").read_text() == "x\ny\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("-", "give --in raw:- or"),
        ("tcp:127.0.0.1:0,bind", "add frame=raw or"),
        ("raw:-", "give their size"),
    ],
)
def test_a_source_suits_every_tee_or_is_refused(source, words):
    Path("a.txt").write_text("a\n")
    tees = "--tee --stage match:a.txt --out raw:a --tee --stage chunk:16 --out raw:b"
    tees += " --tee --stage spectrum:64,skip=8 --out raw:c"
    result = run("run", "--backend", "cpu", "--in", source, *tees.split())
    assert result.returncode == 2 and words in result.stderr.decode()


def test_a_tee_that_only_copies_gets_the_samples_that_another_takes(backend):
    tees = "--tee --out - --tee --stage chunk:2 --out raw:c"
    result = run("run", "--backend", backend, *tees.split(), text=b"a\n\nb")
    assert result.stdout == Path("c").read_bytes() == b"a\n\nb"


def test_standard_output_suits_its_own_tee(backend):
    Path("a.txt").write_text("a\n")
    flags = "--in lines:-,verbatim --tee --stage match:a.txt --out - --tee --stage chunk:2"
    result = run("run", "--backend", backend, *flags.split(), "--out", "raw:c", text=b"a1\nb\na2\n")
    assert (result.stdout, Path("c").read_bytes()) == (b"a1\na2\n", b"a1ba2")
