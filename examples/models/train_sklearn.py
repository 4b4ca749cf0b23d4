"""Trains a scaler and a small neural network with scikit-learn, and writes model.onnx."""

# mypy: disable-error-code="import-untyped"
from pathlib import Path

import tumours
from skl2onnx import to_onnx
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

rows, classes = tumours.load()
network = MLPClassifier((64, 64), learning_rate_init=0.01, random_state=0)
model = make_pipeline(StandardScaler(), network).fit(rows, classes)

exported = to_onnx(model, rows[:1].astype("float32"))
Path("model.onnx").write_bytes(exported.SerializeToString())

tumours.save(rows, model.predict_proba(rows))
