"""Scores rows.npy with model.onnx in this process, and writes applied.npy."""

import numpy as np

import millrace

with millrace.Pipeline() as pipeline:
    pipeline.add_stage("model:model.onnx")
    scores = pipeline.apply(np.load("rows.npy"))
np.save("applied.npy", scores)
