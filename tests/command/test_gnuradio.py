"""The signal stages and the tag header, against GNU Radio's own blocks."""

import subprocess
from pathlib import Path
from signal import SIGINT

import numpy as np
import pytest

from harness import PATIENCE_S
from test_signal import noise, save_taps

PYTHON = "/usr/bin/python3"  # the one that the distribution's package serves
PEER = Path(__file__).with_name("gnuradio_peer.py")


def has_gnuradio():
    probe = "import importlib.util as u; exit(not u.find_spec('gnuradio'))"
    return Path(PYTHON).exists() and subprocess.run([PYTHON, "-I", "-c", probe]).returncode == 0


def test_a_flowgraph_gets_back_what_its_own_blocks_give(start, monkeypatch):
    if not has_gnuradio():
        pytest.skip("GNU Radio is not installed")
    monkeypatch.setenv("HOME", str(Path.cwd()))  # where it keeps its settings
    rng = np.random.default_rng(1)
    save_taps(rng, 48)
    Path("samples").write_bytes(noise(rng, 16_384)[0])
    millrace = start(
        "--in pull:ipc://in,pass_tags --stage fir:taps,rate=96e3,shift=-12e3,decimate=2 "
        "--stage fir:taps,interpolate=3,decimate=4 --stage channelise:8,taps=taps "
        "--out push:ipc://out,bind,pass_tags"
    )
    subprocess.run([PYTHON, "-I", PEER], check=True, timeout=PATIENCE_S)
    millrace.process.send_signal(SIGINT)
    assert millrace.wait(outputs=768)["accepted"] > 10
    results = np.load("results.npz")
    own = results["own"]
    errors = np.abs(results["returned"][: len(own)] - own) / np.abs(own).max()
    assert errors[:64].max() < 1e-5
    assert errors.max() < 2e-3  # the phase of its oscillator drifts
