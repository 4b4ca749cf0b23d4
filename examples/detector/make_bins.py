"""Has pyFAI put each pixel in a bin. Writes bins.npy, and the middle of each bin as q.npy.

pip install pyFAI
python3 make_bins.py geometry.poni
"""

# mypy: disable-error-code="import-untyped,import-not-found"
import sys

import numpy as np
import pyFAI

BINS = 500
UNIT = "q_nm^-1"


def main(geometry: str) -> None:
    integrator = pyFAI.load(geometry)
    shape, mask = integrator.detector.shape, integrator.detector.mask
    matrix = integrator.setup_sparse_integrator(
        shape, BINS, mask, unit=UNIT, split="no", algo="CSR"
    )
    bins = np.full(shape, -1, np.int32)
    bins.flat[matrix.indices] = np.repeat(np.arange(BINS), np.diff(matrix.indptr))
    np.save("bins.npy", bins)
    np.save("q.npy", matrix.bin_centers)


if __name__ == "__main__":
    main(sys.argv[1])
