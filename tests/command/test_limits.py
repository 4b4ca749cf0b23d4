"""The limits of docs/limits.md: a clear refusal past each, and flat memory below."""

import os
import re
import resource
import subprocess
from pathlib import Path

import pytest

import packet_kit as kit
import recordings
from harness import MILLRACE, PATIENCE_S, join, numbered

MIB = 1 << 20
CAP_BYTES = 256 * MIB
IS_SANITIZED = re.search(rb"__[at]san_init", Path(MILLRACE).read_bytes()) is not None
SMALL = "--ring 4KiB"


@pytest.fixture
def capped(backend):
    """Options for a process that has little address space, where that can work."""

    def cap(size=CAP_BYTES):
        if IS_SANITIZED or backend == "cuda":
            return {}
        return {
            "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (size, size)),
            "env": {"MALLOC_ARENA_MAX": "1"},  # each arena reserves 64 MiB
        }

    return cap


def refusal(arguments, options):
    """Limits are checked on the host, so these run on the cpu whatever the back end."""
    command = [MILLRACE, "run", "--backend", "cpu", *arguments.split()]
    options = {**options, "env": {**os.environ, **options.get("env", {})}}
    done = subprocess.run(command, input=b"", capture_output=True, timeout=PATIENCE_S, **options)
    assert done.returncode == 2 and not done.stdout, done.stderr
    return done.stderr.decode()


def zeros(name, size):
    with open(name, "wb") as file:
        file.truncate(size)


def test_the_memory_cap_is_in_force(capped):
    if not capped():
        pytest.skip("sanitizers and CUDA need the address space, so the limits have no memory cap")
    assert "no memory" in refusal("--ring 256MiB", capped())


PAST_A_LIMIT = {
    "message size": ("--max-message 1025MiB", "over the limit of 1GiB"),
    "sources": ("--in lines:/dev/null " * 65, "at most 64 sources"),
    "sources with a flush": ("--in lines:/dev/null " * 64 + "--stage flows", "allows 63 sources"),
    "stages": ("--stage pass " * 17, "at most 16 stages"),
    "branches": (" ".join(f"--branch bpf:len={size}" for size in range(17)), "at most 16 branches"),
    "ring": ("--ring 2GiB", "over the limit of 1GiB"),
    "blocks": ("--blocks 1025", "1024"),
    "width": ("--cpu-width 64", "32"),
    "decimate": ("--stage fir:taps,decimate=1048577", "to 1048576"),
    "fft": ("--stage fir:taps,fft=32768", "from 64 to 16384"),
    "skip": ("--stage fir:taps,skip=1073741825", "to 1073741824"),
    "spectrum": ("--stage spectrum:32768", "from 64 to 16384"),
    "average": ("--stage spectrum:64,average=65537", "to 65536"),
    "flows": ("--stage flows,max=4194305", "to 4194304"),
    "snaplen": ("--out pcap:out,snaplen=129MiB", "limit of 134217728"),
    "udp threads": ("--in udp:127.0.0.1:0,threads=33", "to 32"),
    "tcp clients": ("--out tcp:127.0.0.1:0,bind,clients=1025", "to 1024"),
    "subscribers": ("--out pub:ipc://out,bind,subscribers=1025", "to 1024"),
    "io threads": ("--in pull:ipc://in,bind,io_threads=65", "to 64"),
    "socket buffer": ("--in pull:ipc://in,bind,rcvbuf=513MiB", "to 512MiB"),
    "envelope": ("--serve router:ipc://in,bind,envelope=65", "to 64"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_configuration_past_a_limit_is_told_the_limit(capped, name):
    Path("taps").write_text("1\n")
    arguments, words = PAST_A_LIMIT[name]
    assert words in refusal(arguments, capped())


def test_a_sink_too_many_is_refused_before_any_file_is_made(capped):
    """Each sink reserves 16 MiB of addresses, which it touches only as it needs them."""
    sinks = "".join(f"--out lines:out{i} " for i in range(65))
    assert "at most 64 sinks" in refusal(sinks, capped(CAP_BYTES + 64 * 16 * MIB))
    assert not list(Path().glob("out*"))


def test_the_most_sources_stages_and_sinks_work_together(start):
    Path("in").write_bytes(b"line\n")
    sinks = "".join(f"--out lines:out{i} " for i in range(64))
    millrace = start("--in lines:in " * 64 + "--stage pass " * 16 + sinks + SMALL)
    assert millrace.wait()["passed"] == 64
    assert {Path(f"out{i}").read_bytes() for i in range(64)} == {b"line\n" * 64}


def test_the_most_taps_are_taken_and_no_more(start, capped):
    Path("taps").write_text("1\n" * 65536)
    assert start(f"--stage fir:taps {SMALL}").finish()["accepted"] == 0
    Path("taps").write_text("1\n" * 65537)
    assert "over 65536 taps, the limit" in refusal("--stage fir:taps", capped())


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer takes long over 256 MiB")
def test_too_many_patterns_are_refused_before_the_automaton_is_built(capped):
    with open("patterns", "wb") as file:
        file.writelines([b"a" * MIB] * 257)
    assert "over the limit of 256 MiB" in refusal("--stage match:patterns", capped(384 * MIB))
    os.remove("patterns")


@pytest.mark.parametrize("stage", ["match", "fir"])
def test_a_file_over_the_limit_is_refused_unread(capped, stage):
    zeros("huge", 2048 * MIB + 1)
    assert "over the limit of 2 GiB" in refusal(f"--stage {stage}:huge", capped())


def test_a_line_larger_than_all_memory_is_refused_and_the_stream_goes_on(start, capped):
    size = CAP_BYTES + 1 if capped() else 4 * MIB
    zeros("in", size)
    with open("in", "ab") as file:
        file.write(b"\nnext\n")
    millrace = start(f"--in lines:in --max-message 1MiB {SMALL}", **capped())
    assert millrace.wait(status=1)["refused"] == 1
    assert f"its {size} bytes are over the limit of 1048576" in millrace.notes
    assert millrace.output == b"next\n"


def test_a_recording_may_have_the_most_parts_and_no_more(start, capped):
    most = recordings.Message([b"", b"x"] * 32768, 1, 0)
    Path("in").write_bytes(recordings.encode([most, most._replace(parts=[b""] * 65537)]))
    millrace = start(f"--in record:in --out record:out {SMALL}", **capped())
    assert millrace.wait(status=1)["passed"] == 1
    assert "too many parts" in millrace.notes
    is_same = recordings.decode(Path("out").read_bytes()) == [most]
    assert is_same


def test_a_long_expression_is_told_that_it_may_be_slow(start):
    millrace = start(f"--stage 'bpf:udp{' ' * 2048}and port 53' {SMALL}")
    millrace.finish()
    assert "may take minutes to compile" in millrace.notes


def peak_bytes(millrace):
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{millrace.process.pid}/status").read_text())
    if not peak:
        pytest.skip("this kernel does not give a process's peak memory")
    return int(peak[1]) << 10


def capture():
    frame = kit.frame(kit.ip("10.0.0.1", "10.0.0.2", kit.UDP, kit.udp(1, 2)))
    return kit.pcap(kit.stamp([frame] * 1000)) * 35


STREAMS = {  # the arguments, and about 2 MB that may be repeated
    "lines": ("--stage match:table", lambda: join(numbered(1000, 40)) * 50),
    "long lines": ("--memory 1MiB", lambda: join(numbered(20, 100_000))),
    "samples": ("--in raw:-,size=4KiB --stage fir:table --out raw:-", lambda: bytes(2 * MIB)),
    "packets": ("--in pcap:- --stage bpf:udp --out pcap:-", capture),
    "parts": (
        "--in record:- --out record:-",
        lambda: recordings.encode([recordings.Message([b"part"] * 8, 1, 0)] * 20) * 1000,
    ),
}


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer's own memory grows")
@pytest.mark.parametrize("name", STREAMS)
def test_ten_times_the_input_takes_no_more_memory(start, name):
    """A pipe holds little, so what has been fed has nearly all been read."""
    Path("table").write_text("1\n2\n")
    arguments, make = STREAMS[name]
    data = make()
    millrace = start(f"{arguments} --ring 256KiB", stdout=subprocess.DEVNULL)
    millrace.feed(data)
    early = peak_bytes(millrace)
    for _ in range(9):
        millrace.feed(data)
    assert peak_bytes(millrace) - early < 6 * MIB  # of 18 MB; buffers fill, and threads start
    assert millrace.finish()["passed"] > 0
