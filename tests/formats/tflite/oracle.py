"""Runs a model in strop and in LiteRT's reference kernels, and compares the two."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import strop
from tests.formats.tflite.models import fed, graph_of, written

OPTIMIZED = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
XNNPACK = OpResolverType.AUTO

_random = np.random.RandomState(0)


def seed(number):
    """Keeps a module's or a test's data the same whatever ran before it."""
    _random.seed(number)


def floats(*shape, low=-2.0, high=2.0):
    return _random.uniform(low, high, shape).astype("float32")


def integers(*shape, low=-9, high=9, dtype="int32"):
    return _random.randint(low, high + 1, shape).astype(dtype)


def x(*shape, **limits):
    """A float input."""
    return fed(floats(*shape, **limits))


@dataclass
class Case:
    """`steps` is how far quantized results may differ, and `runs` how often the model runs, keeping its state."""

    model: object
    label: str = ""
    runs: int = 1
    steps: int = 1
    tolerance: float = 2e-5
    kernels: OpResolverType = OpResolverType.BUILTIN_REF

    def __post_init__(self):
        self.model = graph_of(self.model)

    @property
    def operators(self):
        return [operator.name for graph in self.model.with_subgraphs() for operator in graph.operators]

    def __str__(self):
        return "-".join([*dict.fromkeys(self.operators), *filter(None, [self.label])])


def as_cases(items):
    return [item if isinstance(item, Case) else Case(item) for item in items]


def _output(interpreter, details):
    empty = 0 in details["shape"]  # which LiteRT will not hand out
    return np.empty(details["shape"], details["dtype"]) if empty else interpreter.get_tensor(details["index"])


def run_litert(data, arrays, runs=1, kernels=OpResolverType.BUILTIN_REF):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    results = []
    for _ in range(runs):
        for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
            interpreter.set_tensor(details["index"], array.astype("S") if array.dtype == object else array)
        interpreter.invoke()
        results.append([_output(interpreter, details) for details in interpreter.get_output_details()])
    return results


def run_session(session, arrays):
    return list(session.run({spec.name: array for spec, array in zip(session.inputs, arrays, strict=True)}).values())


def run(model, backend, **options):
    graph = graph_of(model)
    return run_session(strop.Session(written(graph), backend=backend, **options), [x.array for x in graph.inputs])


def check(case, backend):
    data, arrays = written(case.model), [tensor.array for tensor in case.model.inputs]
    session = strop.Session(data, backend=backend)
    for expected in run_litert(data, arrays, case.runs, case.kernels):
        for tensor, got, want in zip(case.model.outputs, run_session(session, arrays), expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype == object:
                assert [text.encode() for text in got.ravel()] == list(want.ravel())
            elif want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, case.tolerance, case.tolerance)
            elif tensor.q:
                assert len(np.unique(want)) > 1, "the case saturates, so it shows nothing"
                np.testing.assert_allclose(got.astype(int), want.astype(int), 0, case.steps)
            else:
                np.testing.assert_array_equal(got, want)
