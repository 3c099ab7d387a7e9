"""An export is a folder: `model.onnx` or `model.pt2`, and `cases.pickle` with inputs and expected outputs.

If there is nothing to check, because the exporter or ONNX Runtime failed, it has `unusable.txt` with the reason.
"""

import pickle
from dataclasses import dataclass

import numpy as np

TOLERANCE = 1e-4  # of an output's largest value
SOUND = 1e-3  # an export is faithful if ONNX Runtime comes this near to the library that it came from


@dataclass(frozen=True)
class Case:
    feeds: dict
    outputs: list
    tolerance: float
    faithful: bool  # if not, the outputs are ONNX Runtime's, since the file does not mean what its source does


def distance(got, expected):
    """The largest error as a share of the largest value. It is infinite if shapes, labels or keys differ."""
    if isinstance(expected, dict):
        if list(got) != list(expected):
            return np.inf
        return distance(np.array(list(got.values())), np.array(list(expected.values())))
    if isinstance(expected, list):
        return max(map(distance, got, expected), default=0.0) if len(got) == len(expected) else np.inf
    if got.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return 0.0 if got.tolist() == expected.tolist() else np.inf
    # A masked score is near the largest float, and would hide every error in the others.
    ordinary = np.abs(expected) < 1e30
    if not np.allclose(got[~ordinary], expected[~ordinary], equal_nan=True) or not np.isfinite(got[ordinary]).all():
        return np.inf
    got, expected = got[ordinary].astype(np.float64), expected[ordinary].astype(np.float64)
    return np.abs(got - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)


def one_line(error):
    return " ".join(str(error).split())[:300]


def root_cause(error):
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {one_line(error)}"


def record(folder, samples, laid_out_like=lambda outputs, expected: expected):
    """Keeps those of the samples, pairs of feeds and outputs, that ONNX Runtime runs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    cases, failure = [], None
    try:
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    except Exception as error:
        return give_up(folder, f"ONNX Runtime does not open it: {root_cause(error)}")
    for feeds, expected in samples:
        feeds = {spec.name: feeds[spec.name] for spec in session.get_inputs()}  # exporters drop unused inputs
        try:
            outputs = session.run(None, feeds)
        except Exception as error:
            failure = failure or error
            continue
        expected = laid_out_like(outputs, expected)
        error = distance(outputs, expected)
        if error <= SOUND:
            cases.append(Case(feeds, expected, max(TOLERANCE, 4 * error), faithful=True))
        else:
            cases.append(Case(feeds, outputs, TOLERANCE, faithful=False))
    if not cases:
        return give_up(folder, f"ONNX Runtime does not run it: {root_cause(failure)}")
    return keep(folder, cases)


def keep(folder, cases):
    (folder / "cases.pickle").write_bytes(pickle.dumps([vars(case) for case in cases]))


def give_up(folder, reason):
    (folder / "unusable.txt").write_text(reason, "utf-8")


def is_made(folder):
    return (folder / "cases.pickle").exists() or (folder / "unusable.txt").exists()


def why_unusable(folder):
    return None if (folder / "cases.pickle").exists() else (folder / "unusable.txt").read_text("utf-8")


def cases_of(folder):
    return [Case(**fields) for fields in pickle.loads((folder / "cases.pickle").read_bytes())]
