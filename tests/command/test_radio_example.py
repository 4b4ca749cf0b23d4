"""The FM receiver of examples/radio, on the band that it synthesises."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

from harness import EXAMPLES, MILLRACE, PATIENCE_S

FOLDER = EXAMPLES.parent / "radio"


def test_the_receiver_plays_the_station_that_it_is_tuned_to(backend, monkeypatch):
    monkeypatch.setenv("MILLRACE", MILLRACE)
    monkeypatch.setattr(sys, "argv", ["synthesise.py", "0.11"])
    runpy.run_path(FOLDER / "synthesise.py")
    runpy.run_path(FOLDER / "design.py")
    for station, pitch, loudness in [("300e3", 1000, 0.5), ("-600e3", 440, 0.8)]:
        command = [FOLDER / "run", "raw:band.cu8,size=30002", station, "--backend", backend]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE_S)
        assert done.returncode == 0, done.stderr
        sound = np.frombuffer(done.stdout, "<f4")
        assert len(sound) == 5280
        amplitudes = np.abs(np.fft.rfft(sound[480:])) / 2400  # in bins of 10 Hz
        de_emphasis = np.hypot(1, 2 * np.pi * pitch * 75e-6)
        assert amplitudes[pitch // 10] == pytest.approx(loudness / de_emphasis, rel=0.05)
        rest = np.delete(amplitudes, pitch // 10)  # noise, the pilot, and any click at a cut
        assert np.linalg.norm(rest) < 0.005 * loudness
