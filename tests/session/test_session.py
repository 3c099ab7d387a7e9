"""Options, arrays, and a session's life."""

import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import strop
from strop import InputError, StropError
from strop.builder import GraphBuilder
from strop.ir.types import TensorType
from strop.runtime.dlpack import type_code
from strop.runtime.feeds import as_input
from strop.session import compiling
from tests.formats.models import model_bytes
from tests.session.models import WEIGHTS, assert_dense, counter, dense_model, rows


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


class Tensor:
    """Another library's, which offers DLPack and nothing else."""

    def __init__(self, array, device=1):
        self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, lambda: (device, 0)


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "cropped": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every_other": lambda x: x.repeat(2, 1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "unaligned": unaligned,
    "read_only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big_endian": lambda x: x.astype(">f4"),
    "subclass": lambda x: x.view(np.recarray),
    "buffer": memoryview,
    "dlpack": lambda x: Tensor(x),
    "strided_dlpack": lambda x: Tensor(x.T.copy().T),
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_in_any_layout_is_as_its_plain_copy(path, backend, layout):
    session, odd = strop.Session(path, backend=backend), LAYOUTS[layout](rows(7))
    np.testing.assert_array_equal(session(odd), session(np.array(getattr(odd, "array", odd), np.float32, order="C")))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"x": rows(2), "z": 1}, "there is no input 'z'"),
        ([rows(2)], "given as a dict"),
        ({"x": rows(2).astype(np.float64)}, "must be float32, got float64"),
        ({"x": rows(2).T}, r"must have shape \[n, 64\], got \[64, 2\]; axis 1 must be 64"),
        ({"x": rows(2)[0]}, "rank must be 2, not 1; the batch axis may be missing"),
        ({"x": [[1], [2, 3]]}, "not an array"),
        ({"x": Tensor(rows(2), device=2)}, r"'x' is on another device \(CUDA\)"),
        ({"x": Tensor(rows(2).astype(">f4"))}, "'x' is not an array that NumPy can read: DLPack"),
        ({"x": Tensor(np.ones([2, 64], np.int8))}, "must be float32, got int8"),
        ({"x": np.broadcast_to(np.float32(1), [1 << 44, 64])}, "not enough memory"),
        ({"x": None}, "must be float32"),
    ],
)
def test_bad_inputs_are_explained_and_do_no_harm(path, backend, feeds, message):
    session = strop.Session(path, backend=backend)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            session.run(feeds)
        assert_dense(session)


def test_a_dlpack_tensor_is_not_copied():
    x = rows(3)
    assert np.shares_memory(as_input("x", TensorType(x.dtype, x.shape), Tensor(x)), x)


def test_a_dlpack_tensor_of_a_type_that_numpy_lacks(backend):
    def export(**_):
        type_code(capsule := x.view(np.uint16).__dlpack__()).value = 4  # kDLBfloat
        return capsule

    b, x = GraphBuilder(), np.array([1.5, -3], ml_dtypes.bfloat16)
    b.output("y", b.cast(b.input("x", [2], x.dtype), "float32"))
    assert strop.Session(b.graph(), backend=backend)(SimpleNamespace(__dlpack__=export)).tolist() == [1.5, -3]


@pytest.mark.parametrize(
    ("wanted", "got", "message"),
    [
        (["n", 3, "h", "w"], [1, 8, 8, 3], r"got \[1, 8, 8, 3\]; the model wants channels first \(NCHW\)"),
        ([1, 8, 8, 3], [1, 3, 8, 8], r"wants channels last \(NHWC\)"),
        (
            [1, 3, 8, 8],
            [8, 8, 3],
            "rank must be 4, not 3; the batch axis may be missing; the model wants channels first",
        ),
        (["n", "n"], [2, 3], "has n = 3, but 'x' has n = 2: axis 1 of 'x' and axis 0 of 'x' must be equal"),
    ],
)
def test_a_wrong_shape_is_explained(backend, wanted, got, message):
    b = GraphBuilder()
    b.output("y", b.input("x", wanted))
    with pytest.raises(InputError, match=message):
        strop.Session(b.graph(), backend=backend)(np.zeros(got, np.float32))


def test_an_index_out_of_range_and_a_failed_allocation_do_no_harm(backend):
    text = """(float[3] x, int64 i, int64[2] size) => (float y) {
        item = Gather(x, i) all = Expand(item, size) rows = Softmax(all) y = ReduceSum<keepdims = 0>(rows)
    }"""
    session = strop.Session(model_bytes(text), backend=backend)
    for i, size, message in ((3, 1, "Gather.*range"), (-4, 1, "range"), (0, 2**22, "memory"), (0, 2**31 - 1, "memory")):
        with pytest.raises(InputError, match=message):
            session([1, 2, 3], i, [size, size])
        assert session([1, 2, 3], -1, [4, 2]) == 4


def test_a_failed_allocation_while_compiling(path, monkeypatch):
    monkeypatch.setattr(compiling, "for_target", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(StropError, match="not enough memory to open"):
        strop.Session(path, cache=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"backend": "gpu"}, "backend"),
        ({"seed": -1}, "seed"),
        ({"seed": "one"}, "seed"),
        ({"outputs": ["produkt"]}, "no tensor 'produkt'. Similar: 'product'"),
        ({"shapes": {"z": [1]}}, "no input 'z'"),
        ({"shapes": {"x": 3}}, "'x'"),
        ({"shapes": {"x": "3,64"}}, "'x'"),
        ({"shapes": {"x": [3]}}, "'x'"),
    ],
)
@pytest.mark.parametrize("source", [str, strop.load])
def test_bad_options(path, source, options, message):
    with pytest.raises(InputError, match=message):
        strop.Session(source(path), **options)


@pytest.mark.parametrize("source", [str, strop.load, lambda path: bytearray(path.read_bytes())])
def test_shapes_fixes_a_size(path, backend, source):
    session = strop.Session(source(path), shapes={"x": np.array([5, 64])}, threads=np.int64(2), backend=backend)
    assert session.inputs[0].shape == session.outputs[0].shape == (5, 64)
    assert_dense(session)
    with pytest.raises(InputError, match=r"\[5, 64\], got \[4, 64\]"):
        session(rows(4))


def test_outputs_names_any_tensors_in_any_order(path, backend):
    results = strop.Session(path, outputs=["y", "x", "product", "y"], backend=backend).run({"x": rows(3)})
    assert list(results) == ["y", "x", "product"]
    np.testing.assert_array_equal(results["x"], rows(3))
    np.testing.assert_allclose(results["product"], rows(3) @ WEIGHTS, atol=1e-4)


def test_results_belong_to_the_caller(backend):
    b = GraphBuilder()
    x = b.input("x", [3], "int64")
    for name, y in {"same": x, "again": x, "constant": b.constant([4, 5, 6]), "late": b.true_positions(x)}.items():
        b.output(name, y)
    session, given = strop.Session(b.graph(), backend=backend), np.array([1, 0, 3])
    first = session(given)
    for y in session(given[::-1]) + session(given):
        y[...] = -1
    for results in (first, session(given)):
        assert [y.tolist() for y in results] == [[1, 0, 3], [1, 0, 3], [4, 5, 6], [0, 2]]


def test_clones_have_state_of_their_own_and_outlive_the_original(backend):
    with strop.Session(counter(), backend=backend, threads=2) as session:
        assert [session(1)[0] for _ in range(3)] == [1, 2, 3]
        clone = session.clone()
        assert (clone(1)[0], session(1)[0]) == (1, 4)
        session.reset()
        assert (clone(1)[0], session(1)[0]) == (2, 1)
    assert clone(1)[0] == 3
    session.close()
    for use in (lambda: session(1), session.reset, session.clone):
        with pytest.raises(StropError, match="closed"):
            use()


def test_a_seed_repeats_after_a_reset_and_on_the_other_back_end():
    b = GraphBuilder()
    b.output("y", b.random_uniform([50]))
    native, reference = (strop.Session(b.graph(), seed=7, backend=name) for name in ("native", "reference"))
    first, second = native(), native()
    native.reset()
    np.testing.assert_array_equal([first, second, first], [reference(), reference(), native()])
    assert (first != second).all()


def test_a_model_whose_axes_are_an_input(backend):
    text = "(float[2, 3] x, int64[1] axes) => (float[m] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
    session, x = strop.Session(model_bytes(text), backend=backend), rows(2)[:, :3]
    for axis in (0, 1, 0, -1):
        np.testing.assert_allclose(session(x, [axis]), x.sum(axis), atol=1e-6)
    for bad in ([2], [0.5], [[0], [1, 2]], "a"):
        with pytest.raises(InputError, match="ax"):
            session(x, bad)


def test_the_cases_of_a_model_share_its_state(backend):
    text = """(int64[1] axes) => (float[m] y) {
        noise = RandomUniform<shape = [4, 1]>() y = ReduceMax<keepdims = 0>(noise, axes)
    }"""
    mixed, plain = (strop.Session(model_bytes(text), backend=backend, seed=3) for _ in range(2))
    for axis in (1, -1, 0, 1):
        assert mixed([axis]).max() == plain([1]).max()
        mixed = pickle.loads(pickle.dumps(mixed)) if axis == 0 else mixed


def test_a_session_does_not_need_its_file_afterwards(path):
    sessions = [strop.Session(path) for _ in range(2)]
    path.write_bytes(dense_model(-WEIGHTS).SerializeToString())
    for session in sessions:
        assert_dense(session)
