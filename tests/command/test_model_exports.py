"""The stage model:, on what the libraries really export. ONNX Runtime is the peer."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from model_kit import assert_close, model, node, normal, port, refusal, score, trees

os.environ["OMP_NUM_THREADS"] = "1"  # idle threads of the trainers would spin
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

TORCH_MODELS = Path(__file__).parent.resolve() / "torch_models"
EXPORTERS = ["script", "dynamo"]


def session(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(content, options)


def check_outputs(backend, content, rows):
    """By default it gives the last output here, which for a classifier follows the label."""
    peer = session(content)
    *labels, expected = peer.run(None, {peer.get_inputs()[0].name: rows})
    if isinstance(expected, list):  # from a ZipMap
        expected = [list(each.values()) for each in expected]
    assert_close(score(backend, content, rows), expected)
    if not labels:
        return
    option = f",output={peer.get_outputs()[0].name}"
    if labels[0].dtype == object:
        assert "labels are text" in refusal(backend, content, rows, option)
    else:
        scores = score(backend, content, rows, option)
        assert scores.dtype == "int64" and scores.ravel().tolist() == labels[0].ravel().tolist()


# ---- scikit-learn, LightGBM and XGBoost ----

X = normal(1, 200, 5) * np.float32([1, 2, 30, 0.1, 1]) + np.float32([0, 1, 500, 0, 0])
SIGNAL = X[:, 0] + X[:, 1] * X[:, 4] / 2
TARGETS = {
    "number": SIGNAL,
    "count": np.round(np.abs(SIGNAL)),
    "numbers": np.stack([SIGNAL, X[:, 0]], 1),
    "two": (SIGNAL > 0) * 1,
    "three": np.digitize(SIGNAL, [-0.5, 0.5]),
    "codes": np.digitize(SIGNAL, [-0.5, 0.5]) * 10 - 7,
    "names": np.where(SIGNAL > 0, "fraud", "fine"),
}
UNSEEN = X[::-1] + normal(2, *X.shape) / 9
HOLES = np.where(normal(3, *X.shape) > 1, np.float32("nan"), X)


def estimators():
    from sklearn import compose, decomposition, ensemble, impute, neural_network, svm, tree
    from sklearn import linear_model as linear
    from sklearn import preprocessing as prepare
    from sklearn.pipeline import make_pipeline

    def scaled(last):
        return make_pipeline(prepare.StandardScaler(), last)

    columns = [("a", prepare.RobustScaler(), [2, 0]), ("b", "passthrough", [4])]
    columns += [("c", prepare.Binarizer(), [1, 3])]
    return {
        "linear": scaled(linear.LinearRegression()),
        "poisson": scaled(linear.PoissonRegressor()),
        "logistic": scaled(linear.LogisticRegression()),
        "sgd": scaled(linear.SGDClassifier(loss="log_loss", alpha=0.1)),
        "svc": svm.LinearSVC(),
        "mlp": scaled(neural_network.MLPClassifier((40, 9), max_iter=9)),
        "mlp_regressor": scaled(neural_network.MLPRegressor(activation="tanh", max_iter=9)),
        "columns": make_pipeline(compose.ColumnTransformer(columns), linear.Ridge()),
        "polynomial": make_pipeline(
            impute.SimpleImputer(),
            prepare.MinMaxScaler(clip=True),
            prepare.Normalizer(),
            decomposition.PCA(3),
            prepare.PolynomialFeatures(2),
            linear.Ridge(),
        ),
        "tree": scaled(tree.DecisionTreeClassifier()),
        "forest": ensemble.RandomForestClassifier(7, min_samples_leaf=3),
        "forest_regressor": ensemble.ExtraTreesRegressor(5),
        "boosting": ensemble.GradientBoostingClassifier(n_estimators=9),
        "boosting_regressor": ensemble.GradientBoostingRegressor(n_estimators=9),
        "histograms": ensemble.HistGradientBoostingClassifier(max_iter=9),
    }


SCIKIT_LEARN = """linear:number linear:numbers linear:number:float64 poisson:count logistic:two
    logistic:codes logistic:names logistic:three:float64:no_zipmap sgd:three svc:two mlp:two
    mlp:codes mlp_regressor:numbers columns:number polynomial:number:holes tree:three forest:two
    forest:codes forest_regressor:numbers boosting:two boosting:three boosting_regressor:number
    histograms:two:holes histograms:three:holes"""


@pytest.mark.parametrize("case", SCIKIT_LEARN.split())
def test_scikit_learn(backend, case):
    skl2onnx = pytest.importorskip("skl2onnx")
    name, target, *traits = case.split(":")
    rows = (HOLES if "holes" in traits else X).astype("float64" if "float64" in traits else "f")
    np.random.seed(1)
    trained = estimators()[name].fit(rows, TARGETS[target])
    options = {"zipmap": False} if "no_zipmap" in traits else None
    content = skl2onnx.to_onnx(trained, rows[:1], options=options).SerializeToString()
    check_outputs(backend, content, np.vstack([rows, UNSEEN]))


def convert(library, trained):
    onnxmltools = pytest.importorskip("onnxmltools")
    types = [("x", onnxmltools.convert.common.data_types.FloatTensorType([None, 5]))]
    exported = getattr(onnxmltools, f"convert_{library}")(trained, initial_types=types)
    return exported.SerializeToString()


@pytest.mark.parametrize("target", ["number", "count", "two", "three"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosted_trees(backend, library, target):
    module, is_lightgbm = pytest.importorskip(library), library == "lightgbm"
    kind = "Classifier" if target in ("two", "three") else "Regressor"
    options = {"n_estimators": 12, "n_jobs": 1} | ({"verbose": -1} if is_lightgbm else {})
    if target == "count" and is_lightgbm:
        options |= {"objective": "poisson"}
    trained = getattr(module, ("LGBM" if is_lightgbm else "XGB") + kind)(**options)
    content = convert(library, trained.fit(HOLES, TARGETS[target]))
    check_outputs(backend, content, np.vstack([HOLES, UNSEEN]))


def test_categories_of_lightgbm(backend):
    lightgbm = pytest.importorskip("lightgbm")
    rows = np.floor(np.abs(HOLES) * 4) % 9
    trained = lightgbm.LGBMRegressor(n_estimators=5, min_data_per_group=3, n_jobs=1, verbose=-1)
    trained.fit(rows, np.nan_to_num(rows[:, 0] % 3), categorical_feature=[0])
    content = convert("lightgbm", trained)
    assert b"BRANCH_EQ" in content
    check_outputs(backend, content, rows)


# ---- What ONNX leaves open ----

CLASSIFIER = [port("label", None, "int64"), port("y", None)]


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_one_score_for_two_classes(backend, transform):
    rows, lists = normal(1, 40, 3), trees(1, 2, 2, 3)[0]
    lists = {name.replace("target", "class"): each for name, each in lists.items()}
    common = {"post_transform": transform, "classlabels_int64s": [5, 7]}
    for change, base in itertools.product([float, abs], [{}, {"base_values": [-0.25]}]):
        lists["class_weights"] = [change(weight) / 2 for weight in lists["class_weights"]]
        ensemble = node("ml.TreeEnsembleClassifier", "x", "label y", **lists, **base, **common)
        check_outputs(backend, model([ensemble], ["n", 3], outputs=CLASSIFIER), rows)
    line = {"coefficients": [1.0, -2.0, 0.5], "intercepts": [0.1], "post_transform": transform}
    linear = node("ml.LinearClassifier", "x", "label y", classlabels_ints=[5, 7], **line)
    check_outputs(backend, model([linear], ["n", 3], outputs=CLASSIFIER), rows)
    check_outputs(backend, model([node("ml.LinearRegressor", "x", "y", **line)], ["n", 3]), rows)


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_each_comparison_at_its_threshold(backend, mode):
    lists = trees(1, 8, 1, 1)[0] | {"n_targets": 1, "aggregate_function": "AVERAGE"}
    lists["nodes_modes"] = [each.replace("LEQ", mode) for each in lists["nodes_modes"]]
    at = np.float32(lists["nodes_values"])
    rows = np.r_[at, np.nextafter(at, 9), np.nextafter(at, -9), np.nan, np.inf][:, None]
    ensemble = node("ml.TreeEnsembleRegressor", "x", "y", **lists)
    check_outputs(backend, model([ensemble], ["n", 1]), rows)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_a_normalizer_on_zeros_and_negatives(backend, norm):
    rows = np.float32([[0, 0, 0], [-1, -2, -3], [0, -1, 0], [1, -5, 2]])
    check_outputs(backend, model([node("ml.Normalizer", "x", "y", norm=norm)], ["n", 3]), rows)


# ---- PyTorch ----


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "name",
    [
        *("classifier", "fixed_batch", "no_batch", "activations"),
        *("residual", "reshaping", "external", "lstm_window"),
    ],
)
def test_pytorch(backend, name, exporter):
    path = TORCH_MODELS / f"{name}.{exporter}.onnx"
    peer = session(path)
    shape = [3 if isinstance(size, str) else size for size in peer.get_inputs()[0].shape]
    batches = normal(1, 25, *shape) * 2
    expected = [peer.run(None, {"x": batch})[0] for batch in batches]
    rows = batches if name == "no_batch" else batches.reshape(75, -1)
    assert_close(score(backend, path, rows), expected)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("form", ["_state", "_cell", "", "_batch_first"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_pytorch_carries_state(backend, kind, form, exporter):
    """Those that hide their state have the weights of the one that shows it."""
    shown = "_cell" if form == "_cell" else "_state"
    peer = session(TORCH_MODELS / f"{kind}{shown}.{exporter}.onnx")
    shapes = {
        each.name: [1 if isinstance(size, str) else size for size in each.shape]
        for each in peer.get_inputs()
    }
    rows, expected = normal(1, 30, 5), []
    states = [np.zeros(shape, "float32") for shape in shapes.values()][1:]
    for row in rows:
        y, *states = peer.run(
            None, dict(zip(shapes, [row.reshape(shapes["x"]), *states], strict=True))
        )
        expected.append(y)
    assert_close(score(backend, TORCH_MODELS / f"{kind}{form}.{exporter}.onnx", rows), expected)
