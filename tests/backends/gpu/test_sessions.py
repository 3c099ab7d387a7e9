"""What a user of `device=` sees: adapters, the cache, state, errors, limits and threads."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ops.spatial import Window
from strop.session.devices import Placement
from strop.session.internal import gpu_runner_of, variables_of
from tests.backends.cpu import test_control, test_state

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((64, 96), np.float32)


def layer():
    b = GraphBuilder()
    b.output("y", b.relu(b.input("x", ["n", 64]) @ WEIGHTS))
    return b.graph()


def check_layer(session, rows):
    x = RNG.standard_normal((rows, 64), np.float32)
    np.testing.assert_allclose(session(x), np.maximum(x @ WEIGHTS, 0), atol=1e-4)


@pytest.fixture
def opened(device):
    return Placement(device).open_gpu()


@pytest.fixture
def limit(opened, monkeypatch):
    """Makes the device a smaller one."""

    def lower(**limits):
        monkeypatch.setattr(opened, "adapter", replace(opened.adapter, limits=replace(opened.adapter.limits, **limits)))

    return lower


def test_one_compilation_serves_every_shape_and_is_cached(device, tmp_path):
    first, second = (strop.Session(layer(), device=device, cache=tmp_path) for _ in range(2))
    assert (first.from_cache, second.from_cache, second.devices) == (False, True, ("gpu",))
    for rows in (1, 300, 0, 5, 300):
        check_layer(second, rows)
    for other in ({}, {"device": device, "precision": "float16"}):
        assert not strop.Session(layer(), cache=tmp_path, **other).from_cache


def test_a_run_allocates_nothing_and_submits_once(device, opened, monkeypatch):
    check_layer(session := strop.Session(layer(), device=device), 7)
    submitted, submit = [], opened.submit
    monkeypatch.setattr(opened, "submit", lambda commands: submitted.append(1) or submit(commands))
    for name in ("buffer", "bind_group", "pipeline"):
        monkeypatch.setattr(opened, name, None)
    check_layer(session, 7)
    check_layer(session, 6)
    assert len(submitted) == 2


def test_choosing_an_adapter(device, opened):
    from strop.runtime.gpu.adapters import adapter_named, adapters

    assert adapter_named(f"gpu:{adapters().index(opened.adapter)}") is adapter_named(device)
    assert adapter_named(f"gpu:{opened.adapter.name.upper()}").name == opened.adapter.name
    with pytest.raises(strop.InputError, match="no adapter 'gpu:no such card': gpu:0 is"):
        strop.Session(layer(), device="gpu:no such card")


def test_a_software_adapter_must_be_named(opened, monkeypatch):
    monkeypatch.setattr("strop.runtime.gpu.adapters.adapters", lambda: (replace(opened.adapter, kind="software"),))
    with pytest.raises(strop.UnsupportedError, match="no hardware GPU"):
        strop.Session(layer(), device="gpu")
    monkeypatch.setattr("strop.runtime.gpu.adapters.adapters", tuple)
    with pytest.raises(strop.UnsupportedError, match="no GPU with a driver"):
        strop.Session(layer(), device="gpu")


def test_a_model_on_the_gpu_imports_no_llvm(device, tmp_path):
    strop.save(layer(), path := tmp_path / "layer.onnx")
    script = f"""if True:
        import sys, numpy, strop
        strop.Session({str(path)!r}, device={device!r}, cache=False)(numpy.ones((2, 64), "float32"))
        assert not [name for name in sys.modules if name.startswith(("llvmlite", "strop.backends.cpu"))]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float16_halves_the_weights_and_stays_close(device):
    b, filters = GraphBuilder(), RNG.standard_normal((3, 3, 8, 8), np.float32) / 8
    x = b.input("x", [1, 9, 9, 8])
    for _ in range(2):
        x = b.relu(b.convolve(x, b.constant(filters), [Window(3, 1, 1, 1, 1)] * 2))
    b.output("y", x)
    full, half = (strop.Session(b.graph(), device=device, precision=name) for name in ("float32", "float16"))
    image = RNG.standard_normal((1, 9, 9, 8), np.float32)
    assert 1e-5 < abs(full(image) - half(image)).max() < 1e-2
    assert [gpu_runner_of(x).program.weight_sizes[0] for x in (full, half)] == [filters.nbytes, filters.nbytes // 2]


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        (test_state.test_a_row_is_written_where_it_lies, []),
        (test_state.test_a_failed_run_takes_its_rows_back, [[1, 2, 1], 99]),
        (test_state.test_a_failed_run_takes_its_rows_back, [[1, 99, 2], 0]),
        (test_state.test_a_variable_grows, [None]),
        (test_state.test_a_variable_grows, [5]),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_variables(example, arguments, on_gpu):
    example(*arguments)
    assert on_gpu[0].devices == ("gpu",)


def test_state_stays_on_the_device_and_is_each_sessions_own(device, opened, monkeypatch):
    session = strop.Session(test_state.table_of(8), device=device)
    row, place = np.ones((1, 64), np.float32), np.int32([[2]])
    session(row, place, 0)
    others = session.clone(), copy.copy(session), pickle.loads(pickle.dumps(session))
    assert [x(row, place + 1, 2)[0] for x in (*others, session)] == [1, 3, 3, 3]
    written, write = [], opened.write
    monkeypatch.setattr(opened, "write", lambda buffer, array: written.append(array.nbytes) or write(buffer, array))
    session(row, place, 0)
    assert sum(written) == row.nbytes + place.nbytes + 8
    session.reset()
    assert session(row, place, 3)[0] == 1


@pytest.mark.parametrize("name", test_control.FAILURES)
def test_bad_data_names_the_node_and_leaves_the_state(name, on_gpu):
    test_control.test_bad_data_names_the_node_and_leaves_the_state(GraphBuilder(), name, "native")


def test_a_bad_index_is_named_with_its_bound_and_its_input(on_gpu):
    test_control.test_a_bad_index_is_named_with_its_bound_and_its_input(GraphBuilder(), "gather_in_a_sum", "native")


def test_a_timeout_returns_and_leaves_the_state(device, opened, monkeypatch):
    monkeypatch.setattr(opened, "most_work", 1 << 24)
    b = GraphBuilder()
    b.variable("table", b.constant(np.zeros((4, 64), np.float32)))
    x = b.input("x", ["n", 64])
    b.assign("table", table := b.scatter_nd(b.read("table"), b.constant(np.int32([[1]])), x[:1]))
    b.output("y", b.sum(b.relu((x + table[1]) @ b.transpose(x, [1, 0])), 1))
    session = strop.Session(b.graph(), device=device)
    session(np.full((8, 64), 1, np.float32))
    with pytest.raises(strop.StropError, match="timeout"):
        session.run({"x": np.full((5000, 64), 2, np.float32)}, timeout=0.02)
    assert variables_of(session)["table"][:, 0].tolist() == [0, 1, 0, 0]
    assert session(np.full((2, 64), 3, np.float32)).tolist() == [2 * 64 * 18] * 2


def test_long_work_is_cut_into_short_submissions(device, opened, monkeypatch):
    monkeypatch.setattr(opened, "most_work", 1 << 20)
    session, submitted, submit = strop.Session(layer(), device=device), [], opened.submit
    monkeypatch.setattr(opened, "submit", lambda commands: submitted.append(1) or submit(commands))
    check_layer(session, 1000)
    assert len(submitted) >= 2 * 1000 * WEIGHTS.size >> 20


def test_more_workgroups_than_one_dispatch_may_have(device):
    b = GraphBuilder()
    b.output("y", b.input("x", ["n"], "int8") + 1)
    x = RNG.integers(-100, 100, 65536 * 64 + 999, np.int8)
    np.testing.assert_array_equal(strop.Session(b.graph(), device=device)(x), x + 1)


def test_inputs_beyond_a_binding_run_on_the_cpu_with_the_same_state(device, limit):
    limit(binding_bytes=1 << 19)
    session = strop.Session(test_state.table_of(8), device=device, cache=False)
    session(np.ones((1, 64), np.float32), np.int32([[2]]), 0)
    with pytest.warns(UserWarning, match="run on the CPU, because a tensor has [0-9,]+ bytes"):
        assert session(np.ones((3000, 64), np.float32), np.zeros((3000, 1), np.int32), 2)[0] == 3
    assert session(np.ones((1, 64), np.float32), np.int32([[2]]), 0)[0] == 3002


def test_a_weight_beyond_a_binding_stays_on_the_cpu(device, limit):
    limit(binding_bytes=1 << 15)
    b, large = GraphBuilder(), RNG.standard_normal((96, 200), np.float32)
    b.output("y", b.relu(b.input("x", [3, 64]) @ WEIGHTS) @ large)
    session, x = strop.Session(b.graph(), device=device, cache=False), RNG.standard_normal((3, 64), np.float32)
    assert session.devices == ("gpu", "cpu")
    np.testing.assert_allclose(session(x), np.maximum(x @ WEIGHTS, 0) @ large, atol=1e-3)


def test_a_kernel_with_more_operands_than_bindings_is_split(device, limit):
    limit(bindings=8)
    b, arrays = GraphBuilder(), RNG.standard_normal((20, 50), np.float32)
    b.output("y", sum(b.input(f"x{i}", [50]) * i for i in range(20)))
    session = strop.Session(b.graph(), device=device, cache=False)
    assert session.devices == ("gpu",)
    np.testing.assert_allclose(session(*arrays), np.arange(20) @ arrays, atol=1e-4)


def test_a_loop_that_would_be_too_long_is_not_run_on_the_gpu(device):
    b = GraphBuilder()
    b.output(
        "y",
        b.scatter_nd(b.full([4], 0), b.input("places", ["n", 1], "int32"), b.input("x", ["n"], "int64"), combine="add"),
    )
    with pytest.warns(UserWarning, match="would run for too long"):
        assert (
            strop.Session(b.graph(), device=device)(np.ones((10**5, 1), np.int32), np.ones(10**5, np.int64))[1] == 10**5
        )


def test_full_memory_is_an_error_after_which_the_session_goes_on(device, opened, monkeypatch):
    """The library is asked for a buffer that it must refuse, and its report is passed on as the driver's would be."""
    from strop.runtime.gpu import device as module

    check_layer(session := strop.Session(layer(), device=device), 2)
    with pytest.raises(strop.StropError, match="driver reports an error"):
        opened.buffer(1 << 50)
    with monkeypatch.context() as patch:
        allocate = opened.buffer
        message = module.ffi.new("WGPUStringView*")[0]
        null = module.ffi.NULL

        def failing(*arguments):
            module._on_error(null, module.lib.WGPUErrorType_OutOfMemory, message, opened._self, null)
            return allocate(*arguments)

        patch.setattr(opened, "buffer", failing)
        with pytest.raises(strop.StropError, match="memory is full"):
            check_layer(session, 500)
    check_layer(session, 500)


def test_a_lost_device_is_an_error_and_can_be_opened_again(device):
    from strop.runtime.gpu.native import lib

    check_layer(session := strop.Session(layer(), device=device), 2)
    lib.wgpuDeviceDestroy(gpu_runner_of(session).device.handle)
    for _ in range(2):
        with pytest.raises(strop.StropError, match="the GPU was lost"):
            check_layer(session, 2)
    check_layer(strop.Session(layer(), device=device), 2)


def test_many_threads_at_once(device):
    sessions = [strop.Session(layer(), device=device) for _ in range(2)]
    x = RNG.standard_normal((40, 64), np.float32)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: sessions[n % 2](x[:n]), range(40)))
    for n, result in enumerate(results):
        np.testing.assert_allclose(result, np.maximum(x[:n] @ WEIGHTS, 0), atol=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(device):
    check_layer(session := strop.Session(layer(), device=device), 2)

    def child():
        with pytest.raises(strop.StropError, match="spawn"):
            check_layer(session, 2)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(60)
    assert process.exitcode == 0


def test_choices_are_timed_once_and_kept(device, tunes, tmp_path, monkeypatch):
    from strop.backends.gpu import tuning

    timed, timing = [], tuning.Tuner._seconds
    monkeypatch.setattr(tuning.Tuner, "_seconds", lambda *given: timed.append(1) or timing(*given))
    counts = []
    for shapes in (None, {"x": [128, 64]}):
        monkeypatch.setattr(tuning, "_known", {})
        check_layer(strop.Session(layer(), device=device, cache=tmp_path, shapes=shapes), 128)
        counts.append(len(timed))
    assert 1 < counts[0] == counts[1]
