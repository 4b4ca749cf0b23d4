"""bench/files.py, on small files. It checks each job's output against a peer's itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_runs import BENCH, pytestmark  # noqa: F401

SCRIPT = Path(__file__).resolve().parents[2] / "bench/files.py"


@pytest.mark.skipif(not shutil.which("tcpdump"), reason="there is no tcpdump")
def test_the_headlines_follow_from_the_times_and_no_file_is_left(tmp_path):
    path = tmp_path / "run.json"
    options = ["--backend", "cpu", "--megabytes", "9", "--folder", tmp_path, "--json", path]
    options += ["--also", "threads=2"]
    command = [sys.executable, "-B", SCRIPT, BENCH.with_name("millrace"), *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    report = json.loads(path.read_text())
    assert report["options"] == {"backend": "cpu", "megabytes": 9}
    for kind, peer in (("pcap", "tcpdump"), ("lines", "read"), ("raw", "read")):
        ratio = report["figures"][f"{kind}_file_s"] / report["figures"][f"{kind}_file_peer_s"]
        assert report["headline"][f"{kind}_file_over_{peer}"] == pytest.approx(ratio)
        assert report["figures"][f"{kind}_file_s with threads=2"] > 0
    assert list(tmp_path.iterdir()) == [path]
