"""The group frames, which checks every count and profile itself."""

import json

import pytest
from test_runs import bench, pytestmark  # noqa: F401


def test_the_headlines_of_frames_follow_from_its_figures(tmp_path):
    path = tmp_path / "run.json"
    result = bench("--only", "frames", "--runs", "1", "--seconds", "0.001", "--json", path)
    if "there is no group" in result.stderr:
        pytest.skip("the benchmark was built without liblz4 or libcbor")
    assert result.returncode == 0, result.stderr
    report = json.loads(path.read_text())
    figures, headline = report["figures"], report["headline"]
    best = max(trial["frames_per_s"] for trial in report["curves"]["detector_trials"])
    assert headline["detector_frames_per_s"] == best
    ratio = best / figures["detector_all_cores_frames_per_s"]
    assert headline["detector_over_all_cores"] == pytest.approx(ratio, rel=1e-3)
    assert 5.5 < figures["detector_compression"] < 6.5
    assert figures["detector_socket_frames_per_s"] > 0
