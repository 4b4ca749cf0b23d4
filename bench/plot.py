"""Draws docs/figures/, and rewrites the tables of docs/performance.md, from millrace-bench's JSON.

A plot that the JSON has no curve for is left as it is.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

import tables
from report import FLOOD, IMIX, WAYS, Report, from_command_line, rate_label, size_label

LIGHT_RATE = 1e5  # up to which a message seldom meets another

STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "millrace",  # the same figures give the same file
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.markersize": 4,
}

# Okabe and Ito's colours. Markers and dashes tell the lines apart without them.
LOOKS = {
    "millrace": ("#0072b2", "o-"),
    "launch": ("#d55e00", "s-"),
    "graph": ("#e69f00", "^--"),
    "flag_graph": ("#000000", "x:"),
    "copy_launch": ("#009e73", "D-"),
    "copy_graph": ("#cc79a7", "v--"),
    "prefilled": ("#56b4e9", "^--"),
}


def line(axes: Axes, series: dict[float, float], look: str, label: str = "") -> None:
    if not series:
        return
    colour, form = LOOKS[look]
    width, layer = (2.2, 3) if look == "millrace" else (1.3, 2)
    x, y = list(series), list(series.values())
    axes.plot(x, y, form, color=colour, linewidth=width, zorder=layer, label=label)


def log_x(axes: Axes, ticks: Sequence[float], label: Callable[[float], str], title: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [label(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(title)


def log_y(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.yaxis.set_minor_locator(NullLocator())


def against_rate(axes: Axes, report: Report, size: float, time: str) -> None:
    for way, label in WAYS.items():
        points = sorted(report.load(way).items())
        series = {rate: point[time] for (at, rate), point in points if at == size and time in point}
        line(axes, series, way, label)
    log_x(axes, [10**power for power in range(4, 9)], rate_label, "messages a second")


def against_size(axes: Axes, report: Report, time: str) -> None:
    for way, label in WAYS.items():
        series = {
            size: point[time]
            for (size, rate), point in sorted(report.load(way).items())
            if size != IMIX and FLOOD < rate <= LIGHT_RATE and time in point
        }
        line(axes, series, way, label)
    log_x(axes, [64, 512, 4096], size_label, "message size")


def draw_load(figure: Figure, report: Report) -> None:
    figure.set_size_inches(9, 5)
    rows = figure.subplots(2, 4, sharex="col", sharey="row", squeeze=False)
    for panels, percentile in zip(rows, ("p50", "p99"), strict=True):
        for axes, size in zip(panels[:3], (64, 1024, IMIX), strict=True):
            against_rate(axes, report, size, f"{percentile}_us")
            axes.set_title(size_label(size))
        against_size(panels[3], report, f"{percentile}_us")
        panels[3].set_title(f"up to {rate_label(LIGHT_RATE)} a second")
        panels[0].set_ylabel(f"{percentile} from due to answered, µs")
        log_y(panels[0])
    for above, below in zip(*rows, strict=True):
        above.set_xlabel("")
        below.set_title("")
    figure.legend(*rows[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=5)


def draw_sizes(figure: Figure, report: Report) -> None:
    figure.set_size_inches(9, 3.4)
    stream, lone = figure.subplots(1, 2, squeeze=False)[0]
    for look, name, label in (
        ("millrace", "copied_gb_per_s", "the writer copies every byte"),
        ("prefilled", "prefilled_gb_per_s", "prefilled"),
    ):
        line(stream, report.series("sizes_millrace", "bytes", name), look, label)
    for way, label in (
        ("millrace", "Millrace"),
        ("launch", "one launch, mapped"),
        ("copy_launch", "copy, launch, copy"),
    ):
        line(lone, report.series(f"sizes_{way}", "bytes", "rtt_us"), way, label)
    stream.set(title="Throughput", ylabel="GB/s each way", ylim=(0, 1.25 * stream.get_ylim()[1]))
    lone.set(title="Round trip of a lone message", ylabel="p50, µs")
    log_y(lone)
    for axes in (stream, lone):
        log_x(axes, [4**power for power in range(3, 14, 2)], size_label, "message size")
        axes.legend(loc="upper left")


def draw_scaling(figure: Figure, report: Report) -> None:
    figure.set_size_inches(9, 4.4)
    rows = figure.subplots(2, 3, sharex="col", squeeze=False)
    rates = {"small_mmsg_per_s": "64 B, M messages/s", "large_gb_per_s": "64 KiB, GB/s"}
    counted = {"writers": "writers", "sockets": "ZeroMQ sockets", "blocks": "blocks"}
    for panels, (rate, unit) in zip(rows, rates.items(), strict=True):
        panels[0].set_ylabel(unit)
        for axes, (what, title) in zip(panels, counted.items(), strict=True):
            series = report.series(f"scaling_{what}", "count", rate)
            line(axes, series, "millrace")
            log_x(axes, list(series), tables.number, title if panels[0] is rows[-1][0] else "")
            axes.set_ylim(0, 1.1 * max(series.values(), default=1))


PLOTS = {"load": draw_load, "sizes": draw_sizes, "scaling": draw_scaling}


def draw_all(report: Report, folder: Path) -> None:
    matplotlib.rcdefaults()
    matplotlib.rcParams.update(STYLE)
    for name, draw in PLOTS.items():
        if any(curve.startswith(f"{name}_") for curve in report.curves):
            figure = Figure(layout="constrained", facecolor="white")
            draw(figure, report)
            folder.mkdir(exist_ok=True)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    report, docs = from_command_line(__doc__)
    tables.rewrite(report, docs)
    draw_all(report, docs / "figures")


if __name__ == "__main__":
    main()
