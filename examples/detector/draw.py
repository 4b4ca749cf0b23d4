"""Draws the first of frames.npy beside all of profiles.npy, for the manual.

pip install matplotlib
millrace run --in record:hits.rec --out npy:frames.npy
python3 draw.py detector.png
"""

# mypy: disable-error-code="import-untyped,import-not-found"
import sys

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image


def main(path: str) -> None:
    frame, profiles, q = np.load("frames.npy", "r")[0], np.load("profiles.npy"), np.load("q.npy")
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.4), layout="constrained")
    left.imshow(np.where(frame == np.iinfo(frame.dtype).max, np.nan, frame), "Greys", vmax=40)
    left.set(title="a hit", xticks=[], yticks=[])
    right.imshow(profiles, "Greys", aspect="auto", extent=(q[0], q[-1], len(profiles), 0))
    right.set(title="the profile of each hit", xlabel="q (1/nm)", ylabel="hit")
    figure.savefig(path, dpi=100)
    Image.open(path).convert("L").quantize(32).save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
