"""Pull, match and push, through the API and through the command, checked against grep.

It needs only millrace and pyzmq, and writes into the current folder. Its arguments, if any, are
the command to use in place of `python -m millrace`.
"""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import zmq

import millrace

BACKEND = os.environ.get("MILLRACE_TEST_BACKEND", "cpu")
SOURCE, STAGE, SINK = "pull:ipc://in,bind", "match:patterns.txt", "push:ipc://out,bind"


def exchange():
    """Gives how many lines were sent, and how many matched."""
    words = [b"ERROR", b"WARN", b"error", b"INFO", b"\xff\xfe", b"caf\xc3\xa9", b"a,b", b" "]
    choose = random.Random(1).choices
    lines = [b"".join(choose(words, k=i % 5)) for i in range(900)] + [b"ERROR last"]
    grep = subprocess.run(
        ["grep", "-aF", "-f", "patterns.txt"],
        input=b"\n".join(lines),
        stdout=subprocess.PIPE,
        env=os.environ | {"LC_ALL": "C"},
        check=True,
    )
    expected = grep.stdout.split(b"\n")[:-1]
    with (
        zmq.Context() as context,
        context.socket(zmq.PUSH) as push,
        context.socket(zmq.PULL) as pull,
    ):
        push.sndtimeo = pull.rcvtimeo = 60_000
        push.linger = 0
        push.connect(b"ipc://in")
        pull.connect(b"ipc://out")
        for line in lines:
            push.send(line)
        assert [pull.recv() for _ in expected] == expected
    assert 0 < len(expected) < len(lines)
    return len(lines), len(expected)


def through_the_api():
    with millrace.Pipeline(backend=BACKEND) as pipeline:
        pipeline.add_source(SOURCE)
        pipeline.add_stage(STAGE)
        pipeline.add_sink(SINK)
        pipeline.start()
        sent, matched = exchange()
    counters = pipeline.counters()
    assert (counters.accepted, counters.passed, counters.sinks[0].sent) == (sent, matched, matched)


def through_the_command(command):
    specs = ["--in", SOURCE, "--stage", STAGE, "--out", SINK]
    words = [*command, "run", "--backend", BACKEND, *specs]
    with subprocess.Popen(words, stderr=subprocess.PIPE) as run:
        try:
            assert run.stderr.readline().startswith(b"millrace: ready")
            exchange()
        finally:
            run.send_signal(signal.SIGINT)
        assert run.wait(60) == 0


def main(command):
    Path("patterns.txt").write_bytes(b"ERROR\nWARN\ncaf\xc3\xa9\n")
    through_the_api()
    through_the_command(command or [sys.executable, "-m", "millrace"])


if __name__ == "__main__":
    main(sys.argv[1:])
