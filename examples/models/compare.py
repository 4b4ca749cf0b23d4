"""Compares a .npy file of scores with expected.npy, which the training library has made."""

import sys

import numpy as np

TOLERANCE = 1e-4

if len(sys.argv) != 2:
    sys.exit("usage: compare.py SCORES.npy")
scores, expected = np.load(sys.argv[1]), np.load("expected.npy")
if scores.shape != expected.shape:
    sys.exit(f"the scores have the shape {scores.shape}, and not {expected.shape}")
wrong = np.flatnonzero(~np.isclose(scores, expected, rtol=0, atol=TOLERANCE).all(axis=1))
if len(wrong):
    first = wrong[0]
    sys.exit(f"{len(wrong)} rows differ; row {first} is {scores[first]}, and not {expected[first]}")
print(f"all {len(scores)} rows agree")
