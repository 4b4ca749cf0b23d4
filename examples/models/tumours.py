"""The data of the three training scripts: scikit-learn's 569 tumours, with 30 measurements each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer  # type: ignore[import-untyped]


def load() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Gives the rows, and their classes: 0 is malignant and 1 is benign."""
    rows, classes = load_breast_cancer(return_X_y=True)
    return rows.astype(np.float32), classes


def save(rows: NDArray[np.float32], probabilities: NDArray[Any]) -> None:
    """Leaves rows to try the model on, and the library's own answers to them."""
    np.save("rows.npy", rows)
    np.save("expected.npy", probabilities)
