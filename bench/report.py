"""The JSON of millrace-bench, which some scripts also write, and tables.py and plot.py read."""

import argparse
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

FORMAT_VERSION = 1
DOCS = Path(__file__).resolve().parent.parent / "docs"
RESULTS = Path(__file__).resolve().parent / "results"

IMIX = 0  # as the bytes of a point of load
FLOOD = 0  # as its rate

# The ways of carrying messages, by their names in the JSON.
WAYS = {
    "millrace": "Millrace",
    "launch": "launches, mapped",
    "graph": "graphs, mapped",
    "flag_graph": "graphs, with a flag",
    "copy_launch": "launches, copies",
    "copy_graph": "graphs, copies",
}

# The models of models.py, by their names in the JSON.
MODELS = {
    "linear": "linear, 32-1",
    "dense_32": "16-32\u00d72-1",
    "dense_128": "32-128\u00d73-1",
    "dense_256": "64-256\u00d73-1",
    "dense_512": "64-512\u00d73-1",
    "dense_1024": "128-1024\u00d73-1",
    "lstm": "LSTM, 192-160\u00d73",
    "trees_50": "50 trees of depth 4",
    "trees_500": "500 trees of depth 8",
}

Point = dict[str, float]
Traffic = tuple[float, float]  # the bytes of a message, and messages a second


class UnfitError(Exception):
    """A file cannot be used, and the message says why."""


@dataclass
class Report:
    machines: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # the headlines too
    runs: dict[str, list[float]] = field(default_factory=dict)  # a figure is the median of these
    curves: dict[str, list[Point]] = field(default_factory=dict)

    def series(self, curve: str, x: str, y: str) -> dict[float, float]:
        return {point[x]: point[y] for point in self.curves.get(curve, []) if y in point}

    def load(self, way: str) -> dict[Traffic, Point]:
        points = self.curves.get(f"load_{way}", [])
        return {(point["bytes"], point["msg_per_s"]): point for point in points}

    def add(self, text: str) -> None:
        """Takes in one run, whose figures and curves replace those of the same names."""
        run = json.loads(text)
        if run["version"] != FORMAT_VERSION:
            raise UnfitError(f"its format is version {run['version']}, not {FORMAT_VERSION}")
        if run["options"] not in ({}, {"backend": "cuda"}):
            raise UnfitError(f"the docs are for default options, and it has {run['options']}")
        machine = "{gpu}, with {cores} cores of {cpu}".format(**run["hardware"])
        if machine not in self.machines:
            self.machines.append(machine)
        for name, value in numbers(run["figures"] | run["headline"]).items():
            self.figures[name] = value
            self.runs[name] = [float(each) for each in run.get("runs", {}).get(name, [value])]
        for name, points in run.get("curves", {}).items():
            self.curves[name] = [numbers(point) for point in points]
        for way in WAYS:
            self.load(way)  # which fails here, where the file is known, if a point lacks a field


def describe_run(version: str, gpu: str, options: Mapping[str, object]) -> dict[str, object]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "version": FORMAT_VERSION,
        "millrace": version,
        "hardware": {"gpu": gpu, "cpu": cpu[1] if cpu else "unknown", "cores": os.cpu_count()},
        "options": options,
    }


def show(figures: dict[str, float], headline: dict[str, float]) -> None:
    for name, value in (figures | headline).items():
        print(f"{'*' if name in headline else ' '} {name:34} {value:10.3f}", flush=True)


def save(
    path: Path | None, run: dict[str, object], figures: dict[str, float], headline: dict[str, float]
) -> None:
    if path:
        path.write_text(
            json.dumps(run | {"figures": figures, "headline": headline}, indent=2) + "\n"
        )


def numbers(values: dict[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in values.items()}


def read(paths: list[Path]) -> Report:
    report = Report()
    for path in paths:
        try:
            report.add(path.read_text(encoding="utf-8"))
        except OSError as error:
            sys.exit(f"{path}: {error.strerror}")
        except UnfitError as error:
            sys.exit(f"{path}: {error}")
        except (AttributeError, KeyError, TypeError, ValueError):
            sys.exit(f"{path}: this is not what millrace-bench --json writes")
    return report


def from_command_line(description: str | None) -> tuple[Report, Path]:
    """Returns the runs merged, and the folder of the docs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "json",
        nargs="*",
        type=Path,
        help="a later file overrides an earlier; by default, those of bench/results by name",
    )
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    arguments = parser.parse_args()
    paths = arguments.json or sorted(RESULTS.glob("*.json"))
    if not paths:
        parser.error(f"name a file, since {RESULTS} has none")
    return read(paths), arguments.docs


def size_label(size: float) -> str:
    if size == IMIX:
        return "IMIX"
    if size % 2**10:
        return f"{size:,.0f} B"
    scale, unit = (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")
    return f"{size / scale:g} {unit}"


def rate_label(rate: float) -> str:
    return f"{rate / 1e6:g} M" if rate >= 1e6 else f"{rate / 1e3:g} k"
