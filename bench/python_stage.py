"""What a stage in Python costs beside the same stage in C, and how long each takes to compile."""

import argparse
import ctypes
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numba import prange

import millrace
from millrace._stage_placement import Placement
from report import describe_run, save, show

HERE = Path(__file__).resolve().parent
SIZES = 64, 1024, 4096  # bytes; the headline is for the first, as other round trips are
ROUNDS = 5

IN_C = """
#define MR_STAGE_GROUP MR_WARP
#include <millrace/stage.h>

MR_FN int mr_stage_run(struct mr_call *call)
{
    struct mr_bytes in = mr_input(call);
    struct mr_buffer out = mr_rewrite(call, in.size);
    for (uint32_t i = mr_lane(call); i < out.size / sizeof(float); i += mr_width(call))
        ((float *)out.data)[i] = 2 * ((const float *)in.data)[i] + 1;
    return MR_PASS;
}
"""


@millrace.stage("float32")
def in_python(x: Any, out: Any) -> None:
    for i in prange(len(x)):
        out[i] = np.float32(2) * x[i] + np.float32(1)


def seconds_to_add(pipeline: millrace.Pipeline, stage: str | millrace.Stage) -> float:
    began = time.perf_counter()
    pipeline.add_stage(stage)
    return time.perf_counter() - began


def build_timer(folder: str) -> ctypes.CDLL:
    """Against the copy of the library that the package has loaded."""
    mapped = Path("/proc/self/maps").read_text().splitlines()
    library = next(line.split(maxsplit=5)[5] for line in mapped if "/libmillrace.so" in line)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    words = ["-O2", "-shared", "-fPIC", f"-I{HERE.parent}/include", f"-o{folder}/timer.so"]
    subprocess.run([*compiler, *words, HERE / "python_stage.c", library], check=True)
    return ctypes.CDLL(f"{folder}/timer.so")


def measure_round_trips(
    timer: ctypes.CDLL, backend: str, size: int, trips: int
) -> dict[str, float]:
    medians_us: dict[str, list[float]] = {"c": [], "python": []}

    def measure(name: str, spec: bytes) -> None:
        message, times_us = (ctypes.c_float * (size // 4))(), (ctypes.c_double * trips)()
        count, total = ctypes.c_size_t(len(message)), ctypes.c_size_t(trips)
        timer.time_round_trips(backend.encode(), spec, message, count, times_us, total)
        medians_us[name].append(statistics.median(times_us[trips // 10 :]))

    for _ in range(ROUNDS):  # in turns, so that a drift of the machine affects both
        measure("c", os.fsencode(millrace.custom(IN_C)))
        Placement(in_python, backend).add(lambda spec: measure("python", spec))
    c_us, python_us = (statistics.median(each) for each in medians_us.values())
    return {
        f"c_rtt_{size}_us": c_us,
        f"python_rtt_{size}_us": python_us,
        f"python_over_c_{size}": python_us / c_us,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--trips", type=int, default=5000, help="in each round")
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    arguments = parser.parse_args()
    if arguments.trips < 1:
        parser.error("--trips must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MILLRACE_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
        with millrace.Pipeline(backend=arguments.backend) as pipeline:
            headline = {"first_compile_s": seconds_to_add(pipeline, millrace.custom(IN_C))}
            figures = {"python_first_compile_s": seconds_to_add(pipeline, in_python)}
        timer = build_timer(folder)
        for size in SIZES:
            figures |= measure_round_trips(timer, pipeline.backend, size, arguments.trips)
    headline["python_stage_rtt_over_c"] = figures[f"python_over_c_{SIZES[0]}"]

    print(f"{pipeline.backend}: {pipeline.backend_detail}")
    show(figures, headline)
    gpu = pipeline.backend_detail.split(",")[0] if pipeline.backend == "cuda" else "none"
    run = describe_run(millrace.__version__, gpu, {"backend": pipeline.backend})
    save(arguments.json, run, figures, headline)


if __name__ == "__main__":
    main()
