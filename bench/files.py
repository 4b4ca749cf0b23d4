"""Whole runs of the command on large files in memory, beside tcpdump and a bare read."""

import argparse
import json
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from report import describe_run, save, show

RUNS = 3
PATTERNS = 10_000
EXPRESSION = "udp port 53"
BINS = 4096

Command = list[str | Path]


@dataclass
class Job:
    """Its file is the header and then the block, over and over."""

    headline: str
    kind: str  # of the source and of the sink
    stage: str
    header: bytes
    block: bytes
    messages: int  # that the stage passes of a block, or 0 if that depends on how it is cut
    is_right: Callable[[Path, bytes], bool]  # given a file of one block, and the output for it
    peer: Callable[[Path], Command]


def output_of(command: Command, given: bytes = b"") -> bytes:
    result = subprocess.run(command, input=given, capture_output=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed: {result.stderr.decode(errors='replace')}")
    return result.stdout


def seconds_for(command: Command) -> float:
    began = time.perf_counter()
    output_of(command)
    return time.perf_counter() - began


def read_with_dd(path: Path) -> Command:
    return ["dd", f"if={path}", "of=/dev/null", "bs=1M"]


def packets(random: Random) -> Job:
    """Datagrams in frames of 64, 576 and 1,500 bytes, as 7 to 4 to 1. One in a hundred is DNS."""
    records, kept = [], 0
    for index in range(20_000):
        size = random.choices((64, 576, 1500), (7, 4, 1))[0]
        port = 53 if random.random() < 0.01 else 443
        kept += port == 53
        ip = struct.pack(">BxH4xBBxx8s", 0x45, size - 14, 64, 17, random.randbytes(8))
        udp = struct.pack(">HHHxx", random.randrange(32768, 60000), port, size - 34)
        frame = random.randbytes(12) + b"\x08\x00" + ip + udp + random.randbytes(size - 42)
        records.append(struct.pack("<4I", 1_700_000_000, index, size, size) + frame)
    header = struct.pack("<IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 262144, 1)

    def tcpdump(path: Path) -> Command:
        return ["tcpdump", "-r", path, "-w", "/dev/null", EXPRESSION]

    def is_right(path: Path, output: bytes) -> bool:
        show: Command = ["tcpdump", "-nn", "-tt", "-xx", "-r"]
        return output_of([*show, "-"], output) == output_of([*show, path, EXPRESSION])

    stage, block = f"bpf:{EXPRESSION}", b"".join(records)
    return Job("pcap_file_over_tcpdump", "pcap", stage, header, block, kept, is_right, tcpdump)


def lines(random: Random, patterns: Path) -> Job:
    """An access log, in which one line in a hundred names one of the patterns."""
    wanted = [f"{random.getrandbits(48):012x}.example" for _ in range(PATTERNS)]
    patterns.write_text("\n".join(wanted) + "\n")
    log: list[str] = []
    kept = 0
    for _ in range(50_000):
        is_kept = random.random() < 0.01
        kept += is_kept
        host = random.choice(wanted) if is_kept else f"{random.getrandbits(48):012x}.example"
        client = ".".join(map(str, random.randbytes(4)))
        path = random.randbytes(random.randrange(4, 40)).hex()
        log.append(f'{client} - - "GET http://{host}/{path} HTTP/1.1" 200 {len(log)}\n')

    def is_right(path: Path, output: bytes) -> bool:
        return output == output_of(["grep", "-Ff", patterns, path])

    stage, block = f"match:{patterns}", "".join(log).encode()
    return Job("lines_file_over_read", "lines", stage, b"", block, kept, is_right, read_with_dd)


def samples(random: Random) -> Job:
    """Complex noise, in 32-bit floats."""
    noise = np.random.default_rng(random.getrandbits(32)).normal(size=(256, 2 * BINS))
    frames = noise.astype(np.float32).view(np.complex64)

    def is_right(_: Path, output: bytes) -> bool:
        ours = np.frombuffer(output, np.float32)
        theirs = np.abs(np.fft.fft(frames * np.hanning(BINS + 1)[:-1])).ravel() ** 2
        return bool(np.allclose(ours / ours.mean(), theirs / theirs.mean(), atol=1e-3))

    stage, block = f"spectrum:{BINS}", frames.tobytes()
    return Job("raw_file_over_read", "raw", stage, b"", block, 0, is_right, read_with_dd)


def measure(
    job: Job, millrace: Command, folder: Path, least_bytes: int, also: list[str]
) -> dict[str, float]:
    path, summary = folder / "input", folder / "summary.json"
    source, nowhere = f"{job.kind}:{path}", f"{job.kind}:/dev/null"
    ours = [*millrace, "--stage", job.stage, "--summary", summary]

    def our_seconds(spec: str, blocks: int) -> float:
        seconds = seconds_for([*ours, "--in", spec, "--out", nowhere])
        passed = json.loads(summary.read_text())["passed"]
        if job.messages and passed != job.messages * blocks:
            sys.exit(f"{job.stage} passed {passed} messages, not {job.messages * blocks}")
        return seconds

    path.write_bytes(job.header + job.block)
    if not job.is_right(path, output_of([*ours, "--in", source, "--out", f"{job.kind}:-"])):
        sys.exit(f"{job.stage} and its peer differ")
    start_s = statistics.median(our_seconds(source, 1) for _ in range(RUNS))

    blocks = -(-least_bytes // len(job.block))
    with path.open("ab") as file:
        file.writelines([job.block] * (blocks - 1))
    our_times, peer_times = [], []
    for _ in range(RUNS):  # in turns, so that a drift of the machine affects both
        our_times.append(our_seconds(source, blocks))
        peer_times.append(seconds_for(job.peer(path)))
    our_s, peer_s = statistics.median(our_times), statistics.median(peer_times)
    figures = {
        f"{job.kind}_start_s": start_s,
        f"{job.kind}_file_s": our_s,
        f"{job.kind}_file_peer_s": peer_s,
        job.headline: our_s / peer_s,
    }
    for options in also:
        times = [our_seconds(f"{source},{options}", blocks) for _ in range(RUNS)]
        figures[f"{job.kind}_file_s with {options}"] = statistics.median(times)
    return figures


def find_gpu(millrace: Command) -> str:
    ready = subprocess.run(millrace, input="", capture_output=True, text=True).stderr
    name = re.search(r"ready on cuda \(([^,)]*)", ready)
    return name[1] if name else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millrace", type=Path, help="the command")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--megabytes", type=int, default=4000, help="in each file")
    parser.add_argument("--folder", default="/dev/shm", help="where to put one file at a time")
    parser.add_argument(
        "--also", nargs="+", default=[], help="other options of the source to time, as threads=2"
    )
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    arguments = parser.parse_args()
    millrace: Command = [arguments.millrace.absolute(), "run", "--backend", arguments.backend]

    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder, random = Path(name), Random(1)
        jobs = packets(random), lines(random, folder / "patterns"), samples(random)
        for job in jobs:
            figures |= measure(job, millrace, folder, arguments.megabytes * 10**6, arguments.also)
    headline = {job.headline: figures.pop(job.headline) for job in jobs}
    options = {
        name: getattr(arguments, name)
        for name in ("backend", "megabytes")
        if getattr(arguments, name) != parser.get_default(name)
    }
    show(figures, headline)
    version = output_of([millrace[0], "--version"]).decode().split()[1]
    save(arguments.json, describe_run(version, find_gpu(millrace), options), figures, headline)


if __name__ == "__main__":
    main()
