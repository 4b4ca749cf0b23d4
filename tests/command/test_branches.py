"""Branches on the command line, against grep."""

from pathlib import Path
from signal import SIGINT

import zmq

from harness import grep, run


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
