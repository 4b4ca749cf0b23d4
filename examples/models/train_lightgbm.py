"""Trains boosted trees with LightGBM, and writes model.onnx."""

# mypy: disable-error-code="import-untyped"
from pathlib import Path

import numpy as np
import tumours
from lightgbm import LGBMClassifier
from onnxmltools import convert_lightgbm
from onnxmltools.convert.common.data_types import FloatTensorType

rows, classes = tumours.load()
model = LGBMClassifier(n_estimators=50, n_jobs=1, verbose=-1).fit(rows, classes)

row_type = FloatTensorType([None, rows.shape[1]])
exported = convert_lightgbm(model, initial_types=[("rows", row_type)])
Path("model.onnx").write_bytes(exported.SerializeToString())

tumours.save(rows, np.asarray(model.predict_proba(rows)))
