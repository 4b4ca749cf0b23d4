"""The stage model: beside ONNX Runtime and PyTorch, and the rate of Pipeline.apply()."""

import argparse
import contextlib
import ctypes
import dataclasses
import importlib
import importlib.util
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import model_files
import model_peers
from model_files import Model
from model_peers import Workload, after_warm_up
from report import MODELS, describe_run, save, show

RUNS = 5  # a rate is the median of this many
BATCHED_ROWS = 256
ALSO_IN_BF16 = ("dense_512", "dense_1024", "lstm")

Figures = dict[str, float]


def make_model(name: str, is_quick: bool) -> Model:
    makers: dict[str, Callable[[], Model]] = {
        "linear": lambda: model_files.dense(32, 1),
        "dense_32": lambda: model_files.dense(16, 32, 32, 1),
        "dense_128": lambda: model_files.dense(32, 128, 128, 128, 1),
        "dense_256": lambda: model_files.dense(64, 256, 256, 256, 1),
        "dense_512": lambda: model_files.dense(64, 512, 512, 512, 1),
        "dense_1024": lambda: model_files.dense(128, 1024, 1024, 1024, 1),
        "lstm": lambda: model_files.lstm(192, 160, 3),
        "trees_50": lambda: model_files.trees(50, 4, 32),
        "trees_500": lambda: model_files.trees(10 if is_quick else 500, 8, 32),
    }
    return makers[name]()


class Scorer:
    """The pipeline of scoring.c, which checks every answer and ends the process at a wrong one."""

    class Load(ctypes.Structure):
        _fields_ = (
            *((name, ctypes.c_void_p) for name in ("rows", "answers")),
            *((name, ctypes.c_size_t) for name in ("count", "inputs", "outputs")),
            ("tolerance", ctypes.c_double),
        )

    def __init__(self, module: Path, backend: str) -> None:
        self.calls, self.backend = ctypes.CDLL(str(module.resolve())), backend
        self.calls.scoring_round_trips.argtypes = ctypes.c_double, ctypes.c_void_p
        self.calls.scoring_round_trips.restype = ctypes.c_size_t
        self.calls.scoring_flood.argtypes = ctypes.c_size_t, ctypes.c_size_t
        self.calls.scoring_flood.restype = ctypes.c_double

    @contextlib.contextmanager
    def running(self, load: Workload, has_all_blocks: bool) -> Iterator[None]:
        sizes = len(load.rows), load.model.inputs, load.model.outputs
        theirs = self.Load(load.rows.ctypes.data, load.answers.ctypes.data, *sizes, load.tolerance)
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            file.write(load.model.onnx)
            file.flush()
            stage = package().spec("model", file.name, precision=load.precision).encode()
            self.calls.scoring_open(
                self.backend.encode(), stage, has_all_blocks, ctypes.byref(theirs)
            )
        yield
        self.calls.scoring_close()

    def round_trips_us(self, load: Workload, seconds: float) -> list[float]:
        times = np.empty(len(load.rows))
        count = self.calls.scoring_round_trips(seconds, times.ctypes.data)
        return sorted(after_warm_up(times[:count].tolist()))

    def rate(self, rows_in_each: int, seconds: float) -> float:
        """Rows a second. Growing runs find how many messages take `seconds`, and warm it up."""
        messages = 1
        while (spent := self.calls.scoring_flood(messages, rows_in_each)) < seconds / 4:
            messages *= 2
        messages = math.ceil(messages * seconds / spent)
        times = [self.calls.scoring_flood(messages, rows_in_each) for _ in range(RUNS)]
        return float(messages * rows_in_each / statistics.median(times))


def package() -> Any:
    """It is imported late, from the build that the command line names."""
    return importlib.import_module("millrace")


def measure_ours(scorer: Scorer, load: Workload, seconds: float) -> Figures:
    with scorer.running(load, has_all_blocks=False):
        times = scorer.round_trips_us(load, 2 * seconds)
    figures = {"rtt_us": statistics.median(times), "rtt_p99_us": times[len(times) * 99 // 100]}
    with scorer.running(load, has_all_blocks=True):
        figures["all_blocks_rtt_us"] = statistics.median(scorer.round_trips_us(load, 2 * seconds))
        if not load.model.stepped_onnx:
            figures["mrows_per_s"] = scorer.rate(1, seconds) / 1e6
            batch = min(BATCHED_ROWS, len(load.rows))
            figures["batched_mrows_per_s"] = scorer.rate(batch, seconds) / 1e6
    return figures


def measure_onnx_runtime(load: Workload, seconds: float) -> Figures:
    median_us, threads = model_peers.best_round_trip(load, seconds)
    figures = {"ort_rtt_us": median_us, "ort_threads": threads}
    if not load.model.stepped_onnx:
        figures["ort_pool_mrows_per_s"] = model_peers.rate_of_pool(load, 2 * seconds) / 1e6
        figures["ort_each_mrows_per_s"] = model_peers.rate_of_callers(load, 2 * seconds) / 1e6
    return figures


def measure_graph(load: Workload, seconds: float) -> Figures:
    import model_graphs  # which needs PyTorch

    figures = {"graph_rtt_us": model_graphs.round_trip_us(load, 2 * seconds)}
    if not load.model.stepped_onnx:
        figures["graph_mrows_per_s"] = model_graphs.rate(load, seconds) / 1e6
    return figures


def measure_apply(backend: str, count: int, seconds: float) -> Figures:
    rows, times = np.arange(count * 16, dtype=np.uint32).reshape(count, 16), []
    with package().Pipeline(backend=backend) as pipeline:
        pipeline.add_stage("pass")
        for _ in range(1 + RUNS):
            began = time.perf_counter()
            result = pipeline.apply(rows)
            times.append(time.perf_counter() - began)
            if not np.array_equal(result, rows):
                sys.exit("apply() through pass has changed the rows")
            del result
        row = rows[:1]
        one_row = model_peers.time_batches(lambda: pipeline.apply(row), seconds)
    nothing = model_peers.make_workload(model_files.empty(), min(count, 16384))
    return {
        "python_apply_mrows_per_s": count / statistics.median(times[1:]) / 1e6,
        "python_apply_rtt_us": one_row * 1e6,
        "ort_empty_rtt_us": model_peers.round_trip_us(nothing, 1, seconds),
    }


def headlines(figures: Figures) -> Figures:
    """One that lacks a figure is left out, so none is ever taken against the slower peer alone."""

    def rtt(name: str) -> float:
        peers = (figures[f"{name}_{peer}_rtt_us"] for peer in ("ort", "graph"))
        return figures[f"{name}_rtt_us"] / min(peers)

    def rate(name: str) -> float:
        peers = (figures[f"{name}_ort_{way}_mrows_per_s"] for way in ("pool", "each"))
        return figures[f"{name}_mrows_per_s"] / max(peers)

    formulas: dict[str, Callable[[], float]] = {
        "model_rtt_over_best_peer": lambda: max(rtt("dense_512"), rtt("dense_1024")),
        "model_rate_over_all_cores": lambda: min(rate("dense_512"), rate("dense_1024")),
        "lstm_rtt_over_best_peer": lambda: rtt("lstm"),
        "trees_rate_over_all_cores": lambda: rate("trees_500"),
        "python_apply_mrows_per_s": lambda: figures["python_apply_mrows_per_s"],
    }
    found = {}
    for name, formula in formulas.items():
        with contextlib.suppress(KeyError):
            found[name] = formula()
    return found


class Record:
    """The file is written after each step, so that a failure loses only that step's figures."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        with package().Pipeline(backend=arguments.backend) as pipeline:
            gpu = pipeline.backend_detail.split(",")[0]
        options = {"backend": arguments.backend} | ({"quick": "on"} if arguments.quick else {})
        self.path: Path | None = arguments.json
        self.figures: Figures = {}
        self.run = describe_run(package().__version__, gpu, options)

    def add(self, prefix: str, figures: Figures) -> None:
        added = {prefix + name: value for name, value in figures.items()}
        self.figures |= added
        show(added, {})
        save(self.path, self.run, self.figures, headlines(self.figures))


def parse_arguments() -> argparse.Namespace:
    names = ["apply", *MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="scoring.so, from the build's bin folder")
    parser.add_argument("--json", type=Path, help="write the figures as millrace-bench does")
    parser.add_argument("--only", default=",".join(names), help=f"some of {','.join(names)}")
    parser.add_argument("--backend", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--quick", action="store_true", help="only try the script out")
    arguments = parser.parse_args()
    arguments.only = arguments.only.split(",")
    if unknown := [name for name in arguments.only if name not in names]:
        parser.error(f"--only: '{unknown[0]}' is not one of {','.join(names)}")
    if not arguments.module.is_file():
        parser.error(f"there is no {arguments.module}; run ./dev build")
    if arguments.backend == "cuda" and not importlib.util.find_spec("torch"):
        parser.error("PyTorch is not installed, and it is one of the peers")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    seconds, rows, applied_rows = (0.002, 16, 5000) if arguments.quick else (0.15, 16384, 4_000_000)
    scorer = Scorer(arguments.module, arguments.backend)
    sys.path.insert(0, str(arguments.module.resolve().parent.parent / "python"))
    try:
        record = Record(arguments)
    except package().Error as error:
        sys.exit(str(error))

    if "apply" in arguments.only:
        record.add("", measure_apply(arguments.backend, applied_rows, seconds))
    loads = {}
    for name in (name for name in MODELS if name in arguments.only):
        load = loads[name] = model_peers.make_workload(make_model(name, arguments.quick), rows)
        record.add(f"{name}_", measure_onnx_runtime(load, seconds))
        record.add(f"{name}_", measure_ours(scorer, load, seconds))
    if arguments.backend == "cpu":
        print("  left out: PyTorch's CUDA graphs, and the headlines that need them")
    for name, load in loads.items():
        if arguments.backend == "cuda" and load.model.layers:
            record.add(f"{name}_", measure_graph(load, seconds))
    for name, load in loads.items():
        if name in ALSO_IN_BF16:
            rounded = dataclasses.replace(load, precision="bf16")
            record.add(f"{name}_bf16_", measure_ours(scorer, rounded, seconds))
    for name, value in headlines(record.figures).items():
        print(f"* {name:34} {value:10.3f}")


if __name__ == "__main__":
    main()
