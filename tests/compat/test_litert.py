"""`strop.compat.litert` against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

import strop
from tests.compat.engines import Pair
from tests.formats.tflite.cases.control import once
from tests.formats.tflite.models import Graph, Tensor, const, fed, op, packed, state, table, tables, written

ours = strop.compat.litert
pair = Pair(ours, interpreter)
pytestmark = pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def signed(**signatures):
    """Each signature is a graph, with the names of its inputs and those of its outputs."""
    graphs = [graph for graph, _, _ in signatures.values()]
    model, order = tables(*graphs), list(dict.fromkeys(x for graph in graphs for x in graph.with_subgraphs()))
    model.signatureDefs = []
    for key, (graph, *names) in signatures.items():
        inputs, outputs = (
            [
                table(schema.TensorMapT, name=name, tensorIndex=graph.tensors.index(x))
                for name, x in zip(*side, strict=True)
            ]
            for side in zip(names, (graph.inputs, graph.outputs), strict=True)
        )
        fields = {"signatureKey": key, "subgraphIndex": order.index(graph), "inputs": inputs, "outputs": outputs}
        model.signatureDefs.append(table(schema.SignatureDefT, **fields))
    return packed(model)


def rows():
    return Tensor("float32", (2, 3), fields={"shapeSignature": [-1, 3]})


# Its tensors are the output, the sum, the input and the constant.
OUTPUT, SUM, INPUT, CONSTANT = range(4)
SHIFT = written(op("NEG", op("ADD", fed(X, shapeSignature=[-1, 3]), X[1], out=rows()), out=rows()))


def ready(litert, model=SHIFT, **options):
    made = litert.Interpreter(model_content=model, **options)
    made.allocate_tensors()
    return made


def invoked(made, *inputs):
    for details, array in zip(made.get_input_details(), inputs, strict=True):
        made.set_tensor(details["index"], array)
    made.invoke()
    return [made.get_tensor(details["index"]) for details in made.get_output_details()]


def test_details_and_results(tmp_path):
    weights = const(np.arange(6).reshape(2, 3), "int8", q=([0.5, 0.25], 0, 0))
    out = Tensor("int8", (2, 2), q=(0.125, -3))
    x = fed(X, "int8", q=(0.5, 1))
    (path := tmp_path / "modèle.tflite").write_bytes(written(op("FULLY_CONNECTED", x, weights, None, out=out)))

    @pair.agree
    def _(litert):
        made = litert.Interpreter(path, num_threads=2, experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF)
        yield made.get_input_details(), made.get_output_details(), made.get_signature_list(), made._get_ops_details()
        made.allocate_tensors()
        yield made.get_tensor_details(), made.num_subgraphs(), made.get_tensor(2), invoked(made, x.array)


def test_resizing_within_the_signature_and_beyond_it():
    @pair.agree
    def _(litert):
        made = ready(litert)
        for shape, strict in (((5, 3), True), ((2, 1), False), ((2, 3), False)):
            made.resize_tensor_input(INPUT, shape, strict=strict)
            yield made.get_input_details()
            made.allocate_tensors()
            yield made.get_output_details(), invoked(made, np.ones(shape, np.float32))
        made.resize_tensor_input(np.int32(INPUT), [2, 3])  # as it is, so it stays allocated
        yield invoked(made, X)


def test_memory_is_shared_only_through_tensor():
    @pair.agree
    def _(litert):
        made, given = ready(litert), X.copy()
        made.set_tensor(INPUT, given)
        given += 100
        made.invoke()
        first, view = made.get_tensor(OUTPUT), made.tensor(INPUT)
        made.set_tensor(INPUT, X)
        view()[0] = 7
        made.get_tensor(INPUT)[1] = 9
        made.invoke()
        yield first, made.tensor(OUTPUT)().copy(), made.get_tensor(CONSTANT)


@pytest.mark.parametrize("preserve", [False, True])
def test_an_inner_tensor_is_that_of_the_last_run(preserve):
    made = ready(ours, experimental_preserve_all_tensors=preserve)
    real = ready(interpreter, experimental_preserve_all_tensors=True)
    for x in (X, -X):
        np.testing.assert_array_equal(invoked(made, x), invoked(real, x))
        made.set_tensor(INPUT, x + 1)
        made.tensor(INPUT)()[0] = 7
        np.testing.assert_array_equal(made.get_tensor(SUM), real.get_tensor(SUM))


def test_sizes_that_depend_on_data_and_strings():
    words = written(op("GATHER", fed(["a", "b"]), op("RESHAPE", op("WHERE", fed([True, True]), out="int64"), [-1])))

    @pair.agree
    def _(litert):
        made = ready(litert, words)
        yield made.get_input_details()
        for text in (np.array(["é", "b"]), np.array([b"\xff", b""], object)):
            yield invoked(made, text, np.array([True, False])), made.get_output_details()


def test_state_is_kept_until_it_is_reset():
    ones = np.ones((2, 2), np.float32)
    cell = op("RNN", fed(ones), ones, ones, ones[0], state((2, 2)), fusedActivationFunction=0)
    model = written(op("NEG", cell))

    @pair.agree
    def _(litert):
        made, other = ready(litert, model), ready(litert, model)
        yield invoked(made, ones), invoked(made, ones), invoked(other, ones)
        made.allocate_tensors()
        yield invoked(made, ones)
        made.reset_all_variables()
        yield invoked(made, ones), invoked(made, ones)

    invoked(made := ready(ours, model), ones)
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        made.get_tensor(1)


def adding_and_scaling():
    """Two signatures around one variable."""

    def handle():
        return op("VAR_HANDLE", out="RESOURCE", container="", sharedName="total")

    def total():
        return op("READ_VARIABLE", handle(), out=Tensor("float32", (3,)))

    start, x = once(op("ASSIGN_VARIABLE", handle(), X[1], out=[])), fed(X, shapeSignature=[-1, 3])
    grown = op("ADD", total(), op("SUM", x, [0], keepDims=False))
    add = Graph([op("NEG", x), grown], effects=[start, op("ASSIGN_VARIABLE", handle(), grown, out=[])])
    scale = Graph([op("MUL", total(), fed(X[0]))])
    return signed(add=(add, ["rows"], ["z", "a"]), scale=(scale, ["self_"], ["y"]))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_sessions_of_two_signatures_share_their_variables(backend):
    adding = strop.Session(adding_and_scaling(), signature="add", backend=backend)
    scaling, apart = adding.with_signature("scale"), adding.clone()
    for count in (1, 2):
        adding(X), apart(X)
        np.testing.assert_allclose(scaling(X[0]), (X[1] + count * X.sum(0)) * X[0], rtol=1e-6)
    scaling.reset()
    np.testing.assert_allclose(adding.run({"rows": X})["a"], X[1] + X.sum(0), rtol=1e-6)


def test_signatures_share_their_variables():
    model = adding_and_scaling()

    @pair.agree
    def _(litert):
        made = litert.Interpreter(model_content=model)
        adding, scaling = made.get_signature_runner("add"), made.get_signature_runner("scale")
        yield made.get_signature_list(), adding.get_input_details(), scaling.get_output_details()
        yield adding(rows=X), scaling(self_=X[1]), adding(rows=X[:1]), scaling(self_=X[1])
        yield adding.get_output_details()
        del adding, scaling  # LiteRT refuses `invoke` while a runner is alive
        yield made.get_input_details(), invoked(made, X[1:])
        made.reset_all_variables()
        yield made.get_signature_runner("add")(rows=X[:, :1].copy()), made.get_signature_runner("scale")(self_=X[1])

    pair.both_fail(lambda litert: ready(litert, model).get_signature_runner())
    pair.both_fail(lambda litert: ready(litert, model).get_signature_runner("add")(columns=X))
    pair.both_fail(lambda litert: ready(litert, model).get_signature_runner("add")(rows=X.astype(float)))


def test_the_only_signature_needs_no_key():
    model = signed(serving_default=(Graph([op("SUB", fed(X), fed(X))]), ["b", "a"], ["y"]))
    pair.agree(lambda litert: [litert.Interpreter(model_content=model).get_signature_runner()(a=X, b=X * X)])


def test_the_file_may_be_deleted_once_it_is_open(tmp_path):
    @pair.agree
    def _(litert):
        (path := tmp_path / "model.tflite").write_bytes(SHIFT)
        made = litert.Interpreter(path)
        path.unlink()
        made.allocate_tensors()
        yield invoked(made, X)


def resized(litert, shape):
    (made := ready(litert)).resize_tensor_input(INPUT, shape)
    return made


def test_what_few_programs_do(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(SHIFT)
    pair.agree(lambda litert: [litert.Interpreter(bytes(path))._get_tensor_details(1, 0)])
    pair.both_fail(lambda litert: litert.Interpreter(SHIFT))


MISTAKES = {
    "no model": lambda litert: litert.Interpreter(),
    "two models": lambda litert: litert.Interpreter("a", SHIFT),
    "no file": lambda litert: litert.Interpreter("there is none.tflite"),
    "no flatbuffer": lambda litert: litert.Interpreter(model_content=b"x" * 99),
    "threads": lambda litert: ready(litert, num_threads=0),
    "resolver": lambda litert: ready(litert, experimental_op_resolver_type=7),
    "operator": lambda litert: ready(litert, written(op("Unheard", fed(X)))),
    "early set": lambda litert: litert.Interpreter(model_content=SHIFT).set_tensor(INPUT, X),
    "early get": lambda litert: litert.Interpreter(model_content=SHIFT).get_tensor(OUTPUT),
    "early invoke": lambda litert: litert.Interpreter(model_content=SHIFT).invoke(),
    "type": lambda litert: ready(litert).set_tensor(INPUT, X.tolist()),
    "rank": lambda litert: ready(litert).set_tensor(INPUT, X[0]),
    "size": lambda litert: ready(litert).set_tensor(INPUT, X[:1]),
    "set index": lambda litert: ready(litert).set_tensor(9, X),
    "get index": lambda litert: ready(litert).get_tensor(-1),
    "subgraph": lambda litert: ready(litert).get_tensor_details(1),
    "strict": lambda litert: ready(litert).resize_tensor_input(INPUT, [2, 4], strict=True),
    "no shape": lambda litert: resized(litert, [[1]]),
    "unfit shape": lambda litert: resized(litert, [2, 4]).allocate_tensors(),
    "resized invoke": lambda litert: resized(litert, [4, 3]).invoke(),
    "resized set": lambda litert: resized(litert, [1, 3]).set_tensor(INPUT, X[:1]),
    "index": lambda litert: invoked(ready(litert, written(op("GATHER", X, fed([0])))), np.array([7], np.int32)),
    "signature": lambda litert: ready(litert).get_signature_runner("absent"),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake(mistake):
    pair.both_fail(mistake)


@pytest.mark.parametrize("handled", [ValueError, OSError, strop.UnsupportedError])
def test_a_delegate_fails_as_without_its_device(handled):
    with pytest.raises(handled, match="Failed to load delegate from libedgetpu"):
        ours.load_delegate("libedgetpu.so.1")


@pytest.mark.slow
def test_real_models_have_the_same_details(models):
    paths = sorted((models / "tflite").glob("mlperf*.tflite")) + sorted((models / "tflite").glob("*sparse.tflite"))
    pair.agree(lambda litert: [litert.Interpreter(path).get_tensor_details() for path in paths])
