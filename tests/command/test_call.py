"""The command line: help, the summary, and calls that cannot start."""

import gzip
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from harness import MILLRACE, run

WRONG_CALLS = {
    "--in pul:tcp://127.0.0.1:1": ["'pul'", "pull, raw, record, s"],
    "--in push:tcp://127.0.0.1:1": ["'push'", "pull, raw, record, s"],
    "--out pull:tcp://127.0.0.1:1": ["'pull'", "lines, npy, p"],
    "--stage macth:patterns": ["'macth'", "match"],
    "--stage match:patterns,nocas": ["'nocas'", "invert", "nocase"],
    "--stage match:patterns,invert=maybe": ["'maybe'", "true"],
    "--stage match": ["match", "patterns"],
    "--stage match:absent": ["'absent'", "No such file"],
    "--stage match:packed": ["'packed'", "NUL", "compressed"],
    "--stage match:bare-utf-16": ["UTF-16", "byte order mark"],
    "--stage match:kept": ["same file"],
    "--in ''": ["empty", "KIND"],
    "--in pull": ["pull:ENDPOINT"],
    "--in pull:127.0.0.1:1": ["'127.0.0.1:1'", "tcp://HOST:PORT"],
    "--in pull:tcp://127.0.0.1:70000": ["70000", "65535"],
    "--in pull:tcp://*:1": [",bind"],
    "--in pull:ipc://in,bnd": ["'bnd'", "bind, hwm"],
    "--in pull:ipc://in,topic=a": ["'topic'", "bind, hwm"],
    "--in pull:ipc://in,hwm=many": ["hwm", "'many'"],
    "--in pull:ipc://in,bind --out push:ipc://in,bind": ["same file", "ipc://in"],
    "--in pull:ipc://patterns,bind": ["'patterns'", "not a socket"],
    "--out push:ipc://out,full=oldest": ["'oldest'", "block|drop|latest"],
    "--out push:ipc://out,queue=big": ["'big'", "64KiB"],
    "--in lines:absent": ["'absent'", "No such file"],
    "--in lines:.": ["directory"],
    "--in lines:kept": ["same file"],
    "--in lines:- --in lines:-": ["same"],
    "--out lines:./kept": ["same file"],
    "--out lines:./new": ["same file"],
    "--out lines:absent/file": ["'absent/file'", "No such file"],
    "--summary absent/file": ["'absent/file'"],
    "--summary kept": ["'kept'", "lines:kept"],
    "--summary ./new": ["'./new'", "lines:new"],
    "--in pull:ipc://in,bind,curve_key=kept": ["lines:kept", "same file"],
    "--stage pull:ipc://in,curve_key=secret": ["curve_key= must follow"],
    "--backend gpu": ["'gpu'", "auto|cuda|cpu"],
    "--lease 10": ["'10'", "ms"],
    "--max-message lots": ["'lots'"],
    "--ring 5000": ["5000", "power of two"],
    "--cpus 1-": ["'1-'"],
    "--inn lines:-": ["'--inn'", "--in, --stage, --branch, --tee, --out"],
    "match:patterns": ["'match:patterns'", "--stage"],
    "--stage": ["--stage needs a value"],
}


def refusal(arguments):
    """Checks that the call is refused with no output touched, and returns the message."""
    Path("kept").write_bytes(b"precious\n")
    outputs = ["--out", "lines:kept", "--out", "lines:new", "--summary", "summary.json"]
    done = run("run", "--backend", "cpu", *outputs, *shlex.split(arguments))
    assert (done.returncode, done.stdout) == (2, b""), done.stderr
    assert Path("kept").read_bytes() == b"precious\n"
    assert not Path("new").exists() and not Path("summary.json").exists()
    (message,) = done.stderr.decode().splitlines()
    return message


@pytest.mark.parametrize("arguments", WRONG_CALLS)
def test_a_wrong_call_names_the_fault_and_touches_no_output(arguments):
    Path("patterns").write_bytes(b"a\n")
    Path("packed").write_bytes(gzip.compress(b"a\n"))
    Path("bare-utf-16").write_bytes("error\n".encode("utf-16-le"))
    message = refusal(arguments)
    assert [words for words in WRONG_CALLS[arguments] if words not in message] == [], message


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert f"{endpoint}: Address already in use" in refusal(f"--in pull:{endpoint},bind")


def test_an_ipc_path_in_use_is_not_taken_over():
    with socket.socket(socket.AF_UNIX) as taken:
        taken.bind("in")
        taken.listen()
        assert "another program is listening" in refusal("--in pull:ipc://in,bind")


def test_no_output_is_emptied_if_another_cannot_be_made():
    Path("kept").write_text("precious")
    Path("dangling").symlink_to("absent/file")
    sinks = ["--out", "lines:kept", "--out", "lines:dangling"]
    done = run("run", "--backend", "cpu", "--stage", "flows", *sinks)
    assert (done.returncode, Path("kept").read_text()) == (2, "precious")
    assert done.stderr.count(b"\n") == 1  # nothing ran, so no flush was lost


def test_with_no_gpu_auto_falls_back_and_cuda_does_not(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert re.search("cuda|gpu", refusal("--backend cuda"), re.IGNORECASE)
    done = run("run", text=b"a\n")
    assert (done.returncode, done.stdout) == (0, b"a\n")
    assert re.match(rb"millrace: ready on cpu \(.+\)\n", done.stderr)


def test_the_summary_gives_every_count(start, backend):
    Path("patterns").write_bytes(b"b\n")
    millrace = start("--stage match:patterns")
    assert millrace.finish(b"a\nb\nc\n") == {
        "version": 1,
        "backend": backend,
        "accepted": 3,
        "passed": 1,
        "filtered": 2,
        "dropped": 0,
        "failed": 0,
        "refused": 0,
        "sources": [{"spec": "lines:-", "accepted": 3, "refused": 0, "dropped": 0, "lost": 0}],
        "sinks": [{"spec": "lines:-", "sent": 1, "dropped": 0, "lost": 0}],
        "stages": [{"spec": "match:patterns", "left_over": 0}],
        "losses": [],
        "error": None,
    }
    assert "accepted 3: passed 1, filtered 2" in millrace.notes


@pytest.mark.parametrize("arguments", ["--help", "run --help"])
def test_help_has_examples_and_every_flag_and_kind(arguments):
    done = run(*arguments.split())
    assert (done.returncode, done.stderr) == (0, b"")
    names = re.findall(r"--[a-z-]+", refusal("--wrong").partition("the flags are")[2])
    for flag in ("--in", "--out"):
        names += [f"{kind}:" for kind in refusal(f"{flag} x").partition(" are ")[2].split(", ")]
    assert len(names) > 15
    assert [name for name in [*names, "Examples"] if name.encode() not in done.stdout] == []


def test_version():
    done = run("--version")
    assert done.returncode == 0 and re.fullmatch(rb"millrace \d+\.\d+\.\d+\n", done.stdout)


@pytest.mark.parametrize(("arguments", "words"), [([], b"Usage"), (["walk"], b"'walk'")])
def test_a_missing_or_unknown_command_lists_the_choices(arguments, words):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, b"")
    assert words in done.stderr and b"run" in done.stderr


@pytest.mark.parametrize("words", ["list", "--version", "--help", "run --help", "top --help"])
def test_text_that_cannot_be_written_is_a_failure(words):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([MILLRACE, *words.split()], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"No space left on device" in done.stderr
