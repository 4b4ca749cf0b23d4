"""The lettering of a waterfall's PNG."""

import numpy as np
import pytest

from harness import run


def test_long_labels_fit_in_the_picture(backend):
    images = pytest.importorskip("PIL.Image")
    np.save("in.npy", np.zeros((4, 4), "f4"))
    sink = "waterfall:out.png,width=32,height=128,min=-1.00003e20,max=-1e20"
    done = run("run", "--backend", backend, "--in", "npy:in.npy", "--out", sink)
    if b"cannot write PNG files" in done.stderr:
        pytest.skip("this build has no libpng")
    assert done.returncode == 0
    with images.open("out.png") as image:
        is_inked = (np.array(image.convert("L")) < 255).any(axis=0)
    assert is_inked[-16:].any() and not is_inked[-8:].any()
