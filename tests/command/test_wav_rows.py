"""A WAV file whose samples have to be widened, ahead of a stage that reads whole rows."""

import wave
from pathlib import Path

import numpy as np

from model_kit import model, node

ROW = 400_000  # samples; many times the default size of a message


def test_a_row_may_be_longer_than_the_default_message(start):
    samples = np.random.default_rng(1).integers(0, 256, (2, ROW), "u1")
    with wave.open("in.wav", "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    picks = np.array([0, ROW // 2, ROW - 1])
    gather = node("Gather", "x picks", "y", axis=1)
    Path("pick.onnx").write_bytes(model([gather], [1, ROW], {"picks": picks}))
    start("--in wav:in.wav --stage model:pick.onnx --out raw:out").wait()
    expected = (samples[:, picks].astype("f4") - 128) * 256
    assert np.fromfile("out", "f4").tolist() == expected.ravel().tolist()
