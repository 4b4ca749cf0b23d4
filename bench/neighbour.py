"""What a busy pipeline and PyTorch cost one another in one process, with default options."""

import argparse
import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from report import describe_run, save, show

RATE = 100_000
SMALL, LARGE = 64, 65536


class Stream:
    """The pipeline of steady.c, which checks every message and ends the process at a wrong one."""

    def __init__(self, module: Path, backend: str) -> None:
        self.calls = ctypes.CDLL(str(module.resolve()))
        self.calls.mr_version.restype = ctypes.c_char_p
        self.calls.steady_end.restype = ctypes.c_uint64
        self.calls.steady_round_trip_us.restype = ctypes.c_double
        self.calls.steady_longest_turn_us.restype = ctypes.c_double
        self.calls.steady_open(backend.encode())
        self.messages = 0

    @contextlib.contextmanager
    def running(self, rate: float, size: int) -> Iterator[None]:
        self.calls.steady_begin(ctypes.c_double(rate), ctypes.c_size_t(size))
        try:
            yield
        finally:
            self.messages = self.calls.steady_end()

    def round_trip_us(self, percent: float) -> float:
        return float(self.calls.steady_round_trip_us(ctypes.c_double(percent)))


def matmul_tflops(matrix: torch.Tensor, seconds: float) -> float:
    """Waits for its own stream alone: a wait for the device would leave it idle for a lease."""
    rounds, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        for _ in range(50):
            torch.mm(matrix, matrix)
        if matrix.is_cuda:
            torch.cuda.current_stream().synchronize()
        rounds += 50
    return rounds * 2 * len(matrix) ** 3 / (time.perf_counter() - began) / 1e12


def free_a_block() -> None:
    frees = torch.cuda.memory_stats()["num_device_free"]
    torch.empty(1 << 27, device="cuda")
    torch.cuda.empty_cache()
    if torch.cuda.memory_stats()["num_device_free"] == frees:
        raise RuntimeError("empty_cache() freed nothing, so its time would mean nothing")


def worst_wait_ms(call: Callable[[], None]) -> float:
    """The pauses differ, so that the calls fall in every part of a lease."""
    waits = []
    for attempt in range(40):
        time.sleep(0.01 + attempt * 0.00037)
        began = time.perf_counter()
        call()
        waits.append(time.perf_counter() - began)
    return max(waits) * 1e3


def measure_waits(stream: Stream) -> dict[str, float]:
    figures = {}
    for load, rate, size in (("steady", RATE, SMALL), ("flood", 0, LARGE)):
        with stream.running(rate, size):
            figures[f"empty_cache_{load}_wait_ms"] = worst_wait_ms(free_a_block)
            figures[f"synchronize_{load}_wait_ms"] = worst_wait_ms(torch.cuda.synchronize)
    return figures


def measure_matmul(stream: Stream, matrix: torch.Tensor, seconds: float) -> dict[str, float]:
    with stream.running(RATE, SMALL):
        figures = {"matmul_beside_tflops": matmul_tflops(matrix, seconds)}
    for percent in (50, 99, 99.9):
        figures[f"rtt_p{percent}_us"] = stream.round_trip_us(percent)
    figures["longest_turn_us"] = stream.calls.steady_longest_turn_us()
    return figures | {"rtt_max_us": stream.round_trip_us(100), "messages": stream.messages}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="steady.so, from the build's bin folder")
    parser.add_argument("--json", type=Path, help="write the figures as millrace-bench does")
    parser.add_argument("--seconds", type=float, default=10, help="of each matmul run")
    parser.add_argument(
        "--backend", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the script out"
    )
    arguments = parser.parse_args()
    if not arguments.module.is_file():
        parser.error(f"there is no {arguments.module}; run ./dev build")
    if arguments.backend == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    on_gpu = arguments.backend == "cuda"
    side = 8192 if on_gpu else 128
    matrix = torch.randn(side, side, device=arguments.backend, dtype=torch.bfloat16)
    matmul_tflops(matrix, arguments.seconds / 5)  # until the clocks have settled
    figures = {"matmul_alone_tflops": matmul_tflops(matrix, arguments.seconds)}

    stream = Stream(arguments.module, arguments.backend)
    figures |= measure_matmul(stream, matrix, arguments.seconds)
    headline = {
        "neighbour_rtt_p999_us": figures["rtt_p99.9_us"],
        "neighbour_matmul_ratio": figures["matmul_beside_tflops"] / figures["matmul_alone_tflops"],
    }
    if on_gpu:
        waits = measure_waits(stream)
        figures |= waits
        headline["neighbour_worst_wait_ms"] = max(waits.values())
    stream.calls.steady_close()

    show(figures, headline)
    gpu, options = (torch.cuda.get_device_name(), {}) if on_gpu else ("none", {"backend": "cpu"})
    run = describe_run(stream.calls.mr_version().decode(), gpu, options)
    save(arguments.json, run, figures, headline)


if __name__ == "__main__":
    main()
