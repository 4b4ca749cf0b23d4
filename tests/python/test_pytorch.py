"""The PyTorch example, against the same model on frames that PyTorch has prepared itself."""

import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest
import zmq

from kit import HERE, PATIENCE_S

torch = pytest.importorskip("torch")

EXAMPLE = HERE.parent.parent / "examples/pytorch/classify.py"
SIDE = 224


def expected_scores(frames):
    planes = torch.from_numpy(frames).permute(0, 3, 1, 2).float() / 127.5 - 1
    with torch.inference_mode():
        return runpy.run_path(str(EXAMPLE))["make_model"]()(planes)


def test_frames_reach_the_model_and_a_wrong_one_is_named():
    """The frames go round the ring several times."""
    coarse = np.random.default_rng(1).integers(0, 256, (200, 4, 4, 3), dtype=np.uint8)
    frames = coarse.repeat(SIDE // 4, axis=1).repeat(SIDE // 4, axis=2)
    words = [sys.executable, EXAMPLE, "pull:ipc://frames,bind"]
    with (
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as camera,
    ):
        try:
            assert run.stderr.readline().startswith("ready")
            camera.sndtimeo, camera.linger = PATIENCE_S * 1000, 0
            camera.connect(b"ipc://frames")
            for frame in [b"short", *frames]:
                camera.send(frame)
            rows = [tuple(map(int, run.stdout.readline().split())) for _ in frames]
        finally:
            run.send_signal(signal.SIGINT)
        assert "the frame has the wrong size" in run.stderr.read()
        assert run.wait(PATIENCE_S) == 0

    numbers, classes = zip(*rows, strict=True)
    assert numbers == tuple(range(1, len(frames) + 1)) and len(set(classes)) == 10
    scores = expected_scores(frames)  # a GPU's rounding may break a near tie the other way
    assert (scores.max(dim=1).values - scores[range(len(frames)), classes]).max() < 1e-3
