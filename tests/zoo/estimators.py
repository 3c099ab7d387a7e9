"""The zoo's scikit-learn estimators and pipelines. Only `export` needs skl2onnx."""

import warnings
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators

from tests.zoo import exports

WORDS = "the a cat dog sat ran on under mat Table quickly naïve Zürich 42 it's well-known".split()  # noqa: SIM905
COLOURS = np.array(["red", "green", "blue", "grün", ""], object)
OPSETS = {"": 21, "ai.onnx.ml": 3}
ROWS = (7, 1, 150)
_classes = cache(lambda: dict(all_estimators()))


def new(name, *arguments, **settings):
    return _classes()[name](*arguments, **settings)


def features(kind, rng, rows):
    """Inputs of this kind, and five numbers for each row, from which its target is computed."""
    x = rng.normal(size=(rows, 5)).astype(np.float32)
    if kind == "counts":
        return np.clip(x * 1.5 + 2.5, 0, 4).astype(np.int64), x
    if kind == "positive":
        return np.exp(x / 2), x
    if kind == "gaps":
        return np.where(rng.random(x.shape) < 0.15, np.nan, x), x
    if kind == "colours":
        return COLOURS[np.clip(x[:, :2] * 1.5 + 2.5, 0, 4).astype(int)], x
    if kind == "texts":
        starts = np.clip(x[:, 0] * 4 + 6, 0, 12).astype(int)
        return np.array([" ".join(rng.choice(WORDS[i : i + 6], rng.integers(1, 12))) + "." for i in starts], object), x
    if kind == "table":
        gaps, colours, texts = (features(part, rng, rows)[0] for part in ("gaps", "colours", "texts"))
        columns = {"size": x[:, 0], "age": gaps[:, 1], "count": (x[:, 2] * 3).astype(np.int64)}
        return pd.DataFrame(columns | {"colour": colours[:, 0], "text": texts}), x
    return x.astype(np.float64 if kind == "doubles" else np.float32), x


def targets(kind, x):
    y = x @ [2, -1, 1, 0.5, 0] + np.sin(3 * x[:, 1])
    thirds = np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))
    return {
        "number": y + 8,  # errors are relative, so a single prediction must not be near 0
        "amount": np.exp(y / 4),
        "numbers": np.stack([y, x[:, 3] - y / 2], 1),
        "two": (y > 0).astype(np.int64),
        "three": thirds * 2 + 1,
        "names": np.array(["low", "mid", "high"])[thirds],
        "labels": np.stack([y > 0, x[:, 3] > 0], 1).astype(np.int64),
    }[kind]


@dataclass(frozen=True)
class Estimator:
    name: str
    prototype: object
    features: str
    targets: str
    options: dict = field(default_factory=dict)


def each(names, targets, *arguments, on="floats", label="", options=None, **settings):
    """An entry for each class and each kind of features and targets."""
    return [
        Estimator(f"{name}{label}-{x}-{y}", new(name, *arguments, **settings), x, y, options or {})
        for name in names.split()
        for x in on.split()
        for y in targets.split()
    ]


def pipeline(name, *steps, on, to):
    return Estimator(f"{name}-{on}-{to}", make_pipeline(*steps), on, to)


BOTH = "floats doubles"
LOGISTIC, RIDGE = new("LogisticRegression"), new("Ridge")
CLASSIFIERS = [("linear", LOGISTIC), ("tree", new("DecisionTreeClassifier", max_depth=3)), ("bayes", new("GaussianNB"))]
REGRESSORS = [("linear", RIDGE), ("tree", new("DecisionTreeRegressor", max_depth=3))]
COLUMNS = new(
    "ColumnTransformer",
    [
        ("numbers", make_pipeline(new("SimpleImputer"), new("StandardScaler")), ["size", "age"]),
        ("counts", new("OneHotEncoder", handle_unknown="ignore"), ["count"]),
        ("colours", new("OneHotEncoder", handle_unknown="ignore"), ["colour"]),
        ("words", new("TfidfVectorizer"), "text"),
    ],
    sparse_threshold=0,
)

_ALL = [
    *each("LogisticRegression", "two three names", on=BOTH),
    *each("DecisionTreeClassifier SVC", "two three names"),
    *each("LinearSVC NuSVC SGDClassifier Perceptron RidgeClassifier LinearDiscriminantAnalysis", "two three"),
    *each("QuadraticDiscriminantAnalysis GaussianNB ExtraTreeClassifier HistGradientBoostingClassifier", "two names"),
    *each("RandomForestClassifier ExtraTreesClassifier GradientBoostingClassifier", "two three", n_estimators=8),
    *each("AdaBoostClassifier BaggingClassifier", "two names", n_estimators=4),
    *each("RandomForestClassifier", "labels", n_estimators=4),
    *each("RandomForestClassifier HistGradientBoostingClassifier", "three", on="gaps"),
    *each("GradientBoostingClassifier LogisticRegression", "two three", label="+raw", options={"raw_scores": True}),
    *each("SGDClassifier", "two three", label="+huber", loss="modified_huber"),
    *each("SVC", "two three", label="+poly", kernel="poly", probability=True),
    *each("MLPClassifier", "two names labels", hidden_layer_sizes=(8, 8), max_iter=30),
    *each("KNeighborsClassifier", "two names labels", on=BOTH),
    *each("KNeighborsClassifier", "three", label="+manhattan", weights="distance", metric="manhattan"),
    *each("KNeighborsClassifier", "three", label="+cdist", options={"optim": "cdist"}),
    *each("RadiusNeighborsClassifier", "three", radius=3.5),
    *each("BernoulliNB MultinomialNB ComplementNB CategoricalNB", "two three", on="counts"),
    *each("CalibratedClassifierCV OneVsRestClassifier OneVsOneClassifier", "two three", LOGISTIC),
    *each("CalibratedClassifierCV", "three", LOGISTIC, label="+isotonic", method="isotonic", cv=2),
    *each("MultiOutputClassifier", "labels", LOGISTIC),
    *each("TunedThresholdClassifierCV", "two", LOGISTIC),
    *each("GridSearchCV", "three", LOGISTIC, {"C": [0.1, 1]}),
    *each("VotingClassifier", "two names", CLASSIFIERS, flatten_transform=False),
    *each("VotingClassifier", "three", CLASSIFIERS, label="+soft", voting="soft", flatten_transform=False),
    *each("StackingClassifier", "two names", CLASSIFIERS),
    *each("LinearRegression KNeighborsRegressor PLSRegression", "number numbers", on=BOTH),
    *each("Ridge Lasso ElasticNet Lars ARDRegression BayesianRidge HuberRegressor SGDRegressor", "number"),
    *each("OrthogonalMatchingPursuit QuantileRegressor RANSACRegressor LinearSVR SVR NuSVR", "number"),
    *each("PoissonRegressor GammaRegressor TweedieRegressor", "amount"),
    *each("DecisionTreeRegressor ExtraTreeRegressor HistGradientBoostingRegressor", "number"),
    *each("RandomForestRegressor ExtraTreesRegressor", "number numbers", n_estimators=8),
    *each("GradientBoostingRegressor AdaBoostRegressor BaggingRegressor", "number", n_estimators=5),
    *each("MLPRegressor", "number numbers", hidden_layer_sizes=(8,), activation="tanh", max_iter=30),
    *each("RadiusNeighborsRegressor", "number", radius=3.5),
    *each("GaussianProcessRegressor", "number", on=BOTH, alpha=0.1),
    *each("MultiOutputRegressor", "numbers", RIDGE),
    *each("VotingRegressor StackingRegressor", "number", REGRESSORS),
    *each("KMeans MiniBatchKMeans", "number", 3, on=BOTH),
    *each("GaussianMixture BayesianGaussianMixture", "number", on=BOTH, n_components=3),
    *each("GaussianMixture", "number", 3, label="+diagonal", covariance_type="diag"),
    *each("IsolationForest", "number", n_estimators=3),
    *each("LocalOutlierFactor", "number", novelty=True),
    *each("OneClassSVM SGDOneClassSVM", "number"),
    *each("StandardScaler MinMaxScaler MaxAbsScaler RobustScaler Normalizer Binarizer", "number", on=BOTH),
    *each("PolynomialFeatures PowerTransformer VarianceThreshold", "number"),
    *each("PowerTransformer", "number", "box-cox", on="positive"),
    *each("QuantileTransformer", "number", n_quantiles=20),
    *each("KBinsDiscretizer", "number", encode="onehot-dense"),
    *each("KBinsDiscretizer", "number", label="+ordinal", encode="ordinal"),
    *each("PCA IncrementalPCA TruncatedSVD GaussianRandomProjection NeighborhoodComponentsAnalysis", "three", 3),
    *each("KernelPCA", "number", 3, kernel="rbf"),
    *each("KNeighborsTransformer", "number"),
    *each("RandomTreesEmbedding", "number", 3, max_depth=3, sparse_output=False),
    *each("SelectKBest", "three", k=2),
    *each("RFE SelectFromModel", "three", LOGISTIC),
    *each("SimpleImputer KNNImputer", "number", on="gaps"),
    *each("OneHotEncoder OrdinalEncoder", "number", on="counts colours"),
    *each("OneHotEncoder", "number", on="colours", label="+drop", drop="first"),
    *each("TargetEncoder", "two number", on="counts colours"),
    *each("TfidfTransformer", "number", on="positive"),
    *each("CountVectorizer TfidfVectorizer", "number", on="texts"),
    *each("TfidfVectorizer", "number", on="texts", label="+pairs", ngram_range=(1, 2), stop_words=["the"]),
    *each("CountVectorizer", "number", on="texts", label="+letters", analyzer="char", ngram_range=(1, 2)),
    *each("FeatureUnion", "number", [("pca", new("PCA", 2)), ("scaled", new("MinMaxScaler"))]),
    pipeline("ScaledSVC", new("StandardScaler"), new("PCA", 3), new("SVC", probability=True), on="floats", to="names"),
    pipeline("Polynomial", new("SimpleImputer"), new("PolynomialFeatures", 3), RIDGE, on="gaps", to="number"),
    pipeline("Bayes", new("CountVectorizer"), new("TfidfTransformer"), new("MultinomialNB"), on="texts", to="names"),
    pipeline("Topics", new("TfidfVectorizer"), new("TruncatedSVD", 4), LOGISTIC, on="texts", to="two"),
    pipeline("Columns", COLUMNS, LOGISTIC, on="table", to="names"),
    pipeline("Columns", COLUMNS, new("GradientBoostingRegressor", n_estimators=8), on="table", to="number"),
]
ESTIMATORS = {estimator.name: estimator for estimator in _ALL}


def feeds_of(x):
    if isinstance(x, pd.DataFrame):
        return {name: x[name].to_numpy().reshape(-1, 1) for name in x}
    return {"x": x.reshape(len(x), -1)}


def predictions(model, estimator, x):
    """What each output of the converted model should hold."""
    scores = ["predict_proba", "decision_function"] if is_classifier(model) else []
    if estimator.options.get("raw_scores") or not scores:
        scores = ["decision_function", "predict_proba", "transform"]
    methods = [name for name in ["predict"] if hasattr(model, name)]
    methods += [name for name in scores if hasattr(model, name)][:1]
    results = [getattr(model, name)(x) for name in methods]
    return [result.toarray() if hasattr(result, "toarray") else result for result in results]


def export(estimator, folder):
    import skl2onnx
    from skl2onnx.common.data_types import guess_data_type

    warnings.simplefilter("ignore")
    np.random.seed(0)  # which an estimator draws from, unless it is given a seed
    rng = np.random.default_rng(0)
    x, numbers = features(estimator.features, rng, 120)
    model = clone(estimator.prototype).fit(x, targets(estimator.targets, numbers))
    inputs = [features(estimator.features, rng, rows)[0] for rows in ROWS]
    types = []
    for name, feed in feeds_of(x).items():
        tensor = guess_data_type(feed.astype(str) if feed.dtype == object else feed)[0][1]
        types.append((name, type(tensor)([None, feed.shape[1]])))
    options = dict(estimator.options)
    if is_classifier(model) and (estimator.features == "doubles" or estimator.targets == "labels"):
        options["zipmap"] = False  # a map holds one float32 for each class
    try:
        converted = skl2onnx.convert_sklearn(model, initial_types=types, options=options or None, target_opset=OPSETS)
    except Exception as error:
        exports.give_up(folder, f"the exporter fails: {exports.root_cause(error)}")
        return
    for node in converted.graph.node:
        if node.op_type == "StringNormalizer":  # ONNX Runtime's default locale is seldom installed
            node.attribute.append(onnx.helper.make_attribute("locale", "C.UTF-8"))
    (folder / "model.onnx").write_bytes(converted.SerializeToString())
    exports.record(folder, [(feeds_of(x), predictions(model, estimator, x)) for x in inputs], laid_out_like)


def laid_out_like(outputs, expected):
    """scikit-learn's results in the converter's layout, which has columns for vectors and maps for probabilities."""
    if not isinstance(outputs, list) or not len(outputs):
        return laid_out_array(outputs, np.asarray(expected))
    if isinstance(outputs[0], dict):
        rows = laid_out_array(np.array([list(row.values()) for row in outputs]), np.asarray(expected))
        return [dict(zip(outputs[0], row, strict=False)) for row in rows.reshape(len(outputs), -1).tolist()]
    return [laid_out_like(output, x) for output, x in zip(outputs, expected, strict=False)]


def laid_out_array(output, expected):
    if output.size == 2 * expected.size and expected.ndim == 1:  # one score for two classes
        expected = np.stack([-expected, expected], 1)
    return expected.reshape(output.shape).astype(output.dtype) if output.size == expected.size else expected
