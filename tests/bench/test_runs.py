"""How millrace-bench puts several runs together. No test here depends on what it measures."""

import json
import os
import statistics
import subprocess
from pathlib import Path

import pytest

BENCH = Path(os.environ.get("MILLRACE_BENCH", "millrace-bench"))
pytestmark = pytest.mark.skipif(not BENCH.is_file(), reason="millrace-bench needs a CUDA toolkit")


def bench(*arguments):
    command = [BENCH, "--backend", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_figure_is_the_median_of_its_runs(tmp_path):
    result = bench("--only", "resources", "--runs", "3", "--json", tmp_path / "run.json")
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "run.json").read_text())
    assert "used_saturated_cores" in report["figures"]
    for name, value in report["figures"].items():
        assert len(report["runs"][name]) == 3
        assert value == statistics.median(report["runs"][name])


@pytest.mark.parametrize("runs", ["0", "100", "2.5", "five", ""])
def test_a_wrong_count_of_runs_is_named(runs):
    result = bench("--runs", runs)
    assert result.returncode == 2
    assert f"--runs is '{runs}', and not from 1 to 99" in result.stderr
