"""How millrace-bench makes its figures from its runs. No test here depends on a speed."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import pytest

BENCH = Path(os.environ.get("MILLRACE_BENCH", "millrace-bench"))
pytestmark = pytest.mark.skipif(not BENCH.is_file(), reason="MILLRACE_BENCH names no program")


def bench(*arguments, backend="cpu"):
    command = [BENCH, "--backend", backend, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture
def measure(tmp_path):
    def run(*arguments, backend="cpu"):
        result = bench(*arguments, "--json", tmp_path / "run.json", backend=backend)
        assert result.returncode == 0, result.stderr
        return json.loads((tmp_path / "run.json").read_text())

    return run


def test_a_figure_is_the_median_of_its_runs(measure):
    report = measure("--only", "processes", "--runs", "3", "--seconds", "0.02")
    assert "shm_rtt_4_p50_us" in report["figures"]
    for name, value in report["figures"].items():
        if name.endswith("_p50_us"):  # a short run may have too few samples for the others
            assert len(report["runs"][name]) == 3
            assert value == statistics.median(report["runs"][name])
    pairs = zip(report["runs"]["shm_rtt_8_p50_us"], report["runs"]["shm_rtt_1_p50_us"], strict=True)
    ratio = statistics.median(eight / one for eight, one in pairs)
    assert report["headline"]["shm_8_over_1"] == pytest.approx(ratio, rel=1e-3)


def test_load_measures_the_chosen_points_and_has_no_headline_without_graphs(measure):
    points = "200@10k,imix@0.05M,8192@flood"
    report = measure("--only", "load", "--runs", "2", "--seconds", "0.02", "--points", points)
    curve = report["curves"]["load_millrace"]
    traffic = [(point["bytes"], point["msg_per_s"]) for point in curve]
    assert traffic == [(200, 10_000), (0, 50_000), (8192, 0)]
    assert ["p50_us" in point for point in curve] == [True, True, False]
    assert report["headline"] == {}
    assert report["options"]["points"] == points


def test_a_flood_of_small_messages_is_also_made_in_place(measure):
    report = measure("--only", "load", "--runs", "1", "--seconds", "0.02", "--points", "64@flood")
    assert report["figures"].keys() == {"flood_in_place_mmsg_per_s"}


def test_what_was_never_sent_counts_against_a_way_that_falls_behind(measure):
    report = measure("--only", "load", "--runs", "1", "--seconds", "0.02", "--points", "8192@1000M")
    (point,) = report["curves"]["load_millrace"]
    assert point["fell_behind"] == 1
    assert point["p50_us"] >= 10_000  # the median message was due half a run before its end


def test_the_step_of_a_chain_is_the_mean_of_those_after_the_first(measure):
    report = measure("--only", "chain", "--runs", "1", "--seconds", "0.005")
    times = {point["stages"]: point["p50_us"] for point in report["curves"]["chain"]}
    assert list(times) == [1, 2, 3]
    step = pytest.approx((times[3] - times[1]) / 2, abs=1e-3 * max(times.values()))
    assert report["headline"]["chain_step_us"] == step


def test_the_headlines_of_load_follow_from_its_curves(measure):
    probe = bench("--only", "load", "--points", "64@10k", "--runs", "1", backend="cuda")
    if probe.returncode != 0 and not probe.stdout:  # it could not even name its device
        pytest.skip(f"the graphs need a GPU: {probe.stderr}")
    report = measure("--only", "load", "--runs", "1", backend="cuda")
    ours, graphs, flag_graphs = (
        {(point["bytes"], point["msg_per_s"]): point for point in report["curves"][curve]}
        for curve in ("load_millrace", "load_graph", "load_flag_graph")
    )

    def ratios(time, rates, baseline=graphs):
        points = [(size, rate) for size in rates for rate in rates[size]]
        return [ours[at][time] / baseline[at][time] for at in points]

    packets = {
        64: [1e4, 3e5, 1e6, 1e7, 3e7],
        256: [1e4],
        1024: [1e4, 1e6, 3e6],
        0: [1e4, 1e6, 1e7],
    }
    expected = {
        "load_over_graphs_worst": max(ratios("p50_us", packets)),
        "load_over_graphs_mean": statistics.geometric_mean(ratios("p50_us", packets)),
        "load_p99_over_graphs_mean": statistics.geometric_mean(ratios("p99_us", packets)),
        "jumbo_over_graphs": max(ratios("p50_us", {8192: [1e4, 5e5]})),
        "load_60m_over_graphs": max(ratios("p50_us", {64: [6e7]})),
        "load_over_flag_graphs_mean": statistics.geometric_mean(
            ratios("p50_us", packets, flag_graphs)
        ),
        "flood_over_graphs": report["figures"]["flood_in_place_mmsg_per_s"]
        / report["figures"]["flood_graphs_mmsg_per_s"],
    }
    assert report["headline"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--points", "64", "'64', which is not SIZE@RATE"),
        ("--points", "64@1M,", "'', which is not SIZE@RATE"),
        ("--points", "100@1M", "the size '100'"),
        ("--points", "64@1G", "the rate '1G'"),
        ("--points", "64@nan", "the rate 'nan'"),
        ("--seconds", "0", "--seconds is '0'"),
        ("--baselines", "some", "--baselines cannot be 'some'"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_measured(option, value, complaint):
    result = bench(option, value)
    assert result.returncode != 0
    assert complaint in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("runs", ["0", "100", "2.5", "five", ""])
def test_a_wrong_count_of_runs_is_named(runs):
    result = bench("--runs", runs)
    assert result.returncode == 2
    assert f"--runs is '{runs}', and not from 1 to 99" in result.stderr


def test_registered_packets_get_the_verdicts_of_libpcap(measure):
    report = measure("--only", "registered", "--seconds", "0.001")
    assert 700 < report["figures"]["registered_packet_bytes"] < 900
    assert report["headline"]["registered_gb_per_s"] > 0


def test_crowding_times_both_routes_beside_a_thread_that_computes(measure):
    figures = measure("--only", "crowding", "--runs", "1", "--seconds", "0.02")["figures"]
    for route in ("zmq", "proxy"):
        assert 0 < figures[f"{route}_busy_core_p50_us"] <= figures[f"{route}_busy_core_p99_us"]
        assert 0 <= figures[f"{route}_busy_core_share"] <= 1
