"""ONNX Runtime on the CPU, for models.py. It is both the reference and a peer."""

import itertools
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

from model_files import Floats, Model, noise

CORES = len(os.sched_getaffinity(0))
BATCHES = (256, 1024, 8192)
# Of the largest answer. In f32, sums in another order differ by far less.
TOLERANCES = {"f32": 1e-4, "bf16": 2e-2}


@dataclass
class Workload:
    model: Model
    rows: Floats
    answers: Floats
    precision: str = "f32"  # of the stage

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision] * float(np.abs(self.answers).max())

    def check(self, who: str, got: Floats, slack: float = 1) -> None:
        """`got` has the answers to the first rows."""
        error = np.abs(got - self.answers[: len(got)]).max()
        if not error <= slack * self.tolerance:
            sys.exit(f"an answer of {who} is off by {error:g}")


def open_session(onnx: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(onnx, options, ["CPUExecutionProvider"])


def make_workload(model: Model, count: int) -> Workload:
    """A model with state takes the rows as one sequence."""
    rows = noise(np.random.default_rng(0), 1, count, model.inputs)
    given = rows[:, None] if model.stepped_onnx else rows
    (answers,) = open_session(model.onnx, CORES).run(["y"], {"x": given})
    return Workload(model, rows, answers.reshape(count, model.outputs))


def after_warm_up(times: Sequence[float]) -> Sequence[float]:
    return times[len(times) // 10 :]


def time_rows(
    load: Workload, call: Callable[[], object], x: Floats, y: Floats, seconds: float
) -> tuple[float, Floats]:
    """Gives the median µs of `call`, which makes `y` from `x`, and the answers."""
    times, got = [], np.empty_like(load.answers)
    deadline = time.perf_counter() + seconds
    for i, row in enumerate(load.rows):
        x[...] = row
        began = time.perf_counter()
        call()
        ended = time.perf_counter()
        times.append(ended - began)
        got[i] = y.ravel()
        if ended > deadline:
            break
    return statistics.median(after_warm_up(times)) * 1e6, got[: len(times)]


def time_batches(call: Callable[[], object], seconds: float) -> float:
    """Gives the median seconds of a call."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline or len(times) < 3:
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def bind(session: Any, inputs: dict[str, Floats], outputs: dict[str, Floats]) -> Any:
    """The session then works in those arrays, which the caller keeps."""
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    for name, array in outputs.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    return binding


def round_trip_us(load: Workload, threads: int, seconds: float) -> float:
    """Two bindings take turns, so that a state is never copied."""
    model = load.model
    session = open_session(model.stepped_onnx or model.onnx, threads)
    shape = (1, 1) if model.stepped_onnx else (1,)
    x, y = (np.zeros((*shape, size), np.float32) for size in (model.inputs, model.outputs))
    even, odd = (
        {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()[1:]}
        for _ in range(2)
    )
    bindings = [
        bind(session, {"x": x} | now, {"y": y} | {f"next_{n}": a for n, a in then.items()})
        for now, then in ((even, odd), (odd, even))
    ]
    call = map(session.run_with_iobinding, itertools.cycle(bindings)).__next__
    median_us, got = time_rows(load, call, x, y, seconds)
    load.check("ONNX Runtime", got)
    return median_us


def best_round_trip(load: Workload, seconds: float) -> tuple[float, int]:
    """Gives the µs and the threads."""
    counts = {min(threads, CORES) for threads in (1, 2, 4, 8, CORES)}
    return min((round_trip_us(load, threads, seconds), threads) for threads in counts)


def batch_call(load: Workload, session: Any, count: int) -> Callable[[], Floats]:
    x, y = load.rows[:count].copy(), np.empty_like(load.answers[:count])
    binding = bind(session, {"x": x}, {"y": y})

    def call(_: Floats = x) -> Floats:
        session.run_with_iobinding(binding)
        return y

    load.check("ONNX Runtime", call())
    return call


def batch_sizes(load: Workload) -> set[int]:
    return {min(count, len(load.rows)) for count in BATCHES}


def rate_of_pool(load: Workload, seconds: float) -> float:
    """Rows a second, with ONNX Runtime's own threads sharing each batch."""
    session = open_session(load.model.onnx, CORES)
    return max(n / time_batches(batch_call(load, session, n), seconds) for n in batch_sizes(load))


def rate_of_callers(load: Workload, seconds: float) -> float:
    """Rows a second, with a thread for each core that has batches of its own."""
    session, start = open_session(load.model.onnx, 1), threading.Barrier(CORES)

    def work(count: int) -> tuple[float, float, int]:
        try:
            call, rows = batch_call(load, session, count), 0
        finally:
            start.wait()
        began = ended = time.perf_counter()
        while ended < began + seconds:
            call()
            rows, ended = rows + count, time.perf_counter()
        return began, ended, rows

    rates = []
    with ThreadPoolExecutor(CORES) as threads:
        for count in batch_sizes(load):
            starts, ends, rows = zip(*threads.map(work, [count] * CORES), strict=True)
            rates.append(sum(rows) / (max(ends) - min(starts)))
    return float(max(rates))
