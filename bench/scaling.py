"""Whether ten times the input takes about ten times as long, along each axis that has a limit."""

import argparse
import random
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FACTOR = 10
SUPER_LINEAR = 2 * FACTOR  # a sort's logarithm and the caches account for less
LEAST_SECONDS = 0.02  # of work beyond the start, below which a ratio is noise
PATIENCE_S = 120


class Axis(NamedTuple):
    name: str
    small: int
    prepare: Callable[[Path, int], list[str]]  # writes the files, and returns the arguments


def lines(folder: Path, count: int) -> list[str]:
    (folder / "in").write_bytes(b"a line of some forty bytes, and its end\n" * count)
    return ["--in", "lines:in"]


def message_bytes(folder: Path, size: int) -> list[str]:
    (folder / "in").write_bytes((b"x" * size + b"\n") * 8)
    return ["--in", "lines:in"]


def parts(folder: Path, count: int) -> list[str]:
    """A recording, as docs/reference/files.md describes it."""

    def sealed(fields: bytes) -> bytes:
        return fields + struct.pack("<I", zlib.crc32(fields))

    messages, body = 200, struct.pack("<I", 8) * count + bytes(8 * count)
    message = sealed(struct.pack("<IIQQI", count, 8 * count, 1, 0, zlib.crc32(body))) + body
    end = sealed(struct.pack("<IIQQI", 0, 0, 0, messages, 0))
    (folder / "in").write_bytes(sealed(b"\x89MRREC\r\n\1\0\0\0") + message * messages + end)
    return ["--in", "record:in", "--out", "record:/dev/null"]


def patterns(folder: Path, count: int) -> list[str]:
    rng = random.Random(1)
    (folder / "patterns").write_text("".join(f"{rng.getrandbits(64):x}\n" for _ in range(count)))
    return [*lines(folder, 1000), "--stage", "match:patterns"]


def taps(folder: Path, count: int) -> list[str]:
    (folder / "taps").write_text("0.001\n" * count)
    (folder / "in").write_bytes(struct.pack("<2f", 1, -1) * 500_000)
    return ["--in", "raw:in", "--stage", "fir:taps", "--out", "raw:/dev/null"]


def bpf_terms(_folder: Path, count: int) -> list[str]:
    return ["--stage", "bpf:" + " or ".join(f"port {port + 1}" for port in range(count))]


AXES = [
    Axis("lines", 1_000_000, lines),
    Axis("message-bytes", 5_000_000, message_bytes),
    Axis("parts", 6_500, parts),
    Axis("patterns", 100_000, patterns),
    Axis("taps", 6_500, taps),
    Axis("bpf-terms", 10, bpf_terms),
]


def run_seconds(command: list[str], folder: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        timeout=PATIENCE_S,
    )
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return time.perf_counter() - began


def measure(axis: Axis, command: list[str], runs: int) -> list[float]:
    """The best time at a size of 1, which is the cost of starting, and at the two sizes."""
    times = []
    with tempfile.TemporaryDirectory() as name:
        for size in (1, axis.small, FACTOR * axis.small):
            whole = command + axis.prepare(Path(name), size)
            times.append(min(run_seconds(whole, Path(name)) for _ in range(runs)))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", type=Path, default=Path("build/release/bin/millrace"))
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--runs", type=int, default=3, help="of which the quickest counts")
    parser.add_argument("--axis", action="append", choices=[axis.name for axis in AXES])
    options = parser.parse_args()
    command = [str(options.millrace.resolve()), "run", "--backend", options.backend]
    print(f"{'axis':22} {'n':>9} {'at 1':>8} {'at n':>8} {'at 10n':>8}  ratio beyond the start")
    for axis in AXES:
        if options.axis and axis.name not in options.axis:
            continue
        start, small, large = measure(axis, command, options.runs)
        ratio = (large - start) / max(small - start, LEAST_SECONDS)
        if small - start < LEAST_SECONDS:
            verdict = "lost in the cost of starting"
        else:
            verdict = f"{ratio:.1f}" + (" SUPER-LINEAR" if ratio > SUPER_LINEAR else "")
        times = f"{start:7.3f}s {small:7.3f}s {large:7.3f}s"
        print(f"{axis.name:22} {axis.small:9} {times}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
