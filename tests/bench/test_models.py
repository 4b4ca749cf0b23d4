"""bench/models.py, in its quick mode. No test here depends on a speed."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

BENCH = Path(__file__).resolve().parents[2] / "bench"
MODULE = Path(os.environ.get("MILLRACE_BENCH", "millrace-bench")).with_name("scoring.so")
needs_build = pytest.mark.skipif(
    not (MODULE.is_file() and (MODULE.parent.parent / "python/millrace").is_dir()),
    reason="MILLRACE_BENCH names no build that has the Python package",
)


def python(*arguments):
    command = [sys.executable, "-B", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=BENCH)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@needs_build
def test_every_model_is_measured_and_tabled_and_an_absent_peer_gives_no_headline(tmp_path):
    path, page = tmp_path / "run.json", tmp_path / "performance.md"
    result = python("models.py", MODULE.resolve(), "--backend", "cpu", "--quick", "--json", path)
    assert result.returncode == 0, result.stderr
    assert "left out: PyTorch's CUDA graphs" in result.stdout
    report = json.loads(path.read_text())
    assert all(value > 0 for value in report["figures"].values())
    assert {"dense_512_bf16_mrows_per_s", "lstm_bf16_rtt_us"} <= report["figures"].keys()
    assert list(report["headline"]) == [
        "model_rate_over_all_cores",
        "trees_rate_over_all_cores",
        "python_apply_mrows_per_s",
    ]

    names = "model_latency", "model_rates", "python_calls"
    page.write_text("".join(f"<!-- table {name} -->\n<!-- end -->\n" for name in names))
    assert "for default options" in python("tables.py", "--docs", tmp_path, path).stderr
    path.write_text(json.dumps(report | {"options": {}}))
    assert python("tables.py", "--docs", tmp_path, path).stderr == ""
    text = page.read_text()
    assert text.count("| - |\n") == text.count("| - ") == 9 + 8  # the graphs' column alone


@needs_build
@pytest.mark.parametrize("measure", ["round_trips_us(load, 1e3)", "rate(1, 1e3)", "rate(4, 1e3)"])
def test_one_wrong_answer_ends_the_run(measure):
    script = f"""if True:
        import pathlib, sys, model_files, model_peers, models
        module = pathlib.Path(sys.argv[1])
        sys.path.insert(0, str(module.parent.parent / "python"))
        load = model_peers.make_workload(model_files.dense(4, 3), 8)
        load.answers[6, 2] += 0.01
        scorer = models.Scorer(module, "cpu")
        with scorer.running(load, False):
            scorer.{measure}
    """
    result = python("-c", script, MODULE.resolve())
    assert result.returncode == 1 and "row 6 gave" in result.stderr


def test_a_headline_is_the_worse_model_against_the_better_peer(load):
    names = ["rtt_us", "ort_rtt_us", "graph_rtt_us"]
    names += ["mrows_per_s", "ort_pool_mrows_per_s", "ort_each_mrows_per_s"]
    table = {
        "dense_512": [8, 20, 40, 30, 1, 2],
        "dense_1024": [15, 60, 30, 10, 1, 0.5],
        "lstm": [10, 40, 50],
        "trees_500": [1, 1, 1, 12, 2, 3],
    }
    figures = {
        f"{model}_{name}": value
        for model, values in table.items()
        for name, value in zip(names, values, strict=False)
    }
    assert load("models").headlines(figures) == {
        "model_rtt_over_best_peer": 0.5,
        "model_rate_over_all_cores": 10,
        "lstm_rtt_over_best_peer": 0.25,
        "trees_rate_over_all_cores": 4,
    }


@pytest.mark.parametrize("network", ["dense", "lstm", "lstm_cells"])
def test_the_networks_in_pytorch_are_those_in_onnx(load, network):
    torch = pytest.importorskip("torch")
    files = load("model_files")
    model = files.dense(5, 7, 6, 2) if network == "dense" else files.lstm(5, 7, 3)
    workload = load("model_peers").make_workload(model, 20)
    function, _ = getattr(load("model_graphs"), network)(model, "cpu")
    got = torch.cat([function(torch.from_numpy(row[None])) for row in workload.rows])
    assert got.numpy() == pytest.approx(workload.answers, abs=workload.tolerance)
