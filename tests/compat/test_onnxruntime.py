"""`strop.compat.onnxruntime` against ONNX Runtime."""

import pickle
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import strop
from tests.compat.engines import Pair, onnx_model

ours = strop.compat.onnxruntime
errors = ours.capi.onnxruntime_pybind11_state
pair = Pair(ours, onnxruntime)

PICK = onnx_model("g (float[n, 3] x, int64[k] i) => (float[k, 3] y, float[n, 3] z) { y = Gather(x, i) z = Neg(x) }")
X, ROWS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 1, 0])
FEED = {"x": X, "i": ROWS}
DEFAULTED = "g (float[n, 3] x, float[3] w) => (float[n, 3] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }"


def described(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape, str(x)) for x in side] for side in sides]


# Each model, with feeds to run it on.
MODELS = {
    "names": ("g (float[n, 3] x) => (float[a, b] y, float[?, ?] z) { y = Neg(x) z = Identity(x) }", [{"x": X}]),
    "no names": (
        "g (float[?, -1] x, float[None, 3] w) => (float[] y) { y = Concat<axis = 0>(w, w) }",
        [{"x": X, "w": X}],
    ),
    "no rank": ("g (float[] x) => (float[] y) { y = Neg(x) }", [{"x": X}, {"x": X[0]}]),
    "one name, two sizes": (
        "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }",
        [{"a": X[0], "b": X[1]}, {"a": X[0], "b": X[:, 0]}],
    ),
    "a scalar of any rank": ("g (int64 x) => (int64 y) { y = Neg(x) }", [{"x": np.array(3)}, {"x": [3, 4]}]),
    "an initializer": (DEFAULTED, [{"x": X}, {"x": X, "w": X[1]}, {"x": X}]),
    "None for an input that the model lacks, or has a default for": (DEFAULTED, [{"x": X, "w": None, "ids": None}]),
    "None for an input that no node reads": (
        "g (float[n, 3] x, int64[n, k] ids, float scale) => (float[n, 3] y) { y = Neg(x) }",
        [{"x": X, "ids": None, "scale": None}],
    ),
    "types": (
        "g (bool[1] a, float16[1] b, double[1] c, uint8[1] d) => (bool[1] y) { y = Not(a) }",
        [{"a": [True], "b": np.ones(1, "f2"), "c": [1], "d": [1]}],
    ),
    "strings": ("g (string[n] x) => (string[n] y) { y = Identity(x) }", [{"x": ["a", "é"]}, {"x": np.array(["é"])}]),
    "containers": (
        "g (seq(float[3]) x, optional(float[3]) p) => (seq(float[3]) y, bool z)"
        " { y = SequenceErase(x) z = OptionalHasElement(p) }",
        [{"x": list(X)}, {"x": list(X), "p": X[0]}, {"x": list(X), "p": None}],
    ),
    "maps": (
        "g (float[n, 3] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8, 9]>(x) }",
        [{"x": X}],
    ),
}


@pytest.mark.parametrize(("text", "feeds"), MODELS.values(), ids=MODELS)
def test_a_model_is_described_and_run_alike(text, feeds):
    @pair.agree
    def _(ort):
        session = ort.InferenceSession(onnx_model(text))
        yield described(session)
        yield from (session.run(None, feed) for feed in feeds)


def test_an_old_file_has_no_overridable_initializers():
    pair.agree(lambda ort: described(ort.InferenceSession(onnx_model(DEFAULTED, "ir_version: 3"))))


def test_metadata(tmp_path):
    entries = [{"key": "character", "value": "a\né\n"}, {"key": "producer_name", "value": "not the field"}]
    fields = {"producer_name": "p", "domain": "d", "doc_string": "about", "model_version": 0}
    full = onnx.ModelProto.FromString(PICK)
    full.MergeFrom(onnx.ModelProto(**fields, graph={"doc_string": "inner"}, metadata_props=entries))
    onnx.save(full, path := tmp_path / "mödel.onnx")

    @pair.agree
    def _(ort):
        for source in (PICK, path, str(path)):
            session = ort.InferenceSession(source)
            found = session.get_modelmeta()
            yield found.producer_name, found.graph_name, found.domain, found.version
            yield found.description, found.graph_description, sorted(found.custom_metadata_map.items())
            yield session._model_path, session._model_bytes


def test_ways_to_run():
    @pair.agree
    def _(ort):
        session = ort.InferenceSession(PICK)
        for names in (None, [], ["z"], ("z", "y", "z")):
            yield session.run(names, FEED)
        yield session.run(output_names=["y"], input_feed={"i": [0.5], "x": X.tolist()}, run_options=ort.RunOptions())
        yield session.run(None, {"x": np.asfortranarray(X), "i": ROWS[:0]})
        values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
        yield session.run(None, values)
        yield [value.numpy() for value in session.run_with_ort_values(["z"], values)]
        session.get_inputs()[0].shape[0] = 9
        yield described(session)


def test_run_async_calls_back_with_results_or_the_error():
    @pair.agree
    def _(ort):
        options, calls = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        session = ort.InferenceSession(PICK, options)
        for feed in (FEED, {"x": X, "i": ROWS + 5}):
            session.run_async(["y"], feed, lambda *arguments: calls.put(arguments), "mine")
            results, user_data, failure = calls.get(timeout=120)
            yield results, user_data, bool(failure)


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {"x": X}),
        (None, {**FEED, "q": X}),
        (None, {**FEED, "x": X.astype(float)}),
        (None, {**FEED, "x": X[0]}),
        (None, {**FEED, "x": X[:, :2]}),
        (None, {**FEED, "i": ROWS + 5}),
        (None, {**FEED, "i": None}),
        (["q"], FEED),
        ("y", FEED),
    ],
)
def test_a_bad_run(names, feed):
    pair.both_fail(lambda ort: ort.InferenceSession(PICK).run(names, feed))


def test_none_is_no_number():
    model = onnx_model("g (float x) => (float y) { y = Neg(x) }")
    pair.both_fail(lambda ort: ort.InferenceSession(model).run(None, {"x": None}))


def test_numbers_are_no_strings():
    pair.both_fail(lambda ort: ort.InferenceSession(onnx_model(MODELS["strings"][0])).run(None, {"x": ROWS}))


@pytest.mark.parametrize(
    "source",
    [
        "there is none.onnx",
        __file__,
        b"junk junk",
        b"",
        PICK[:-20],
        3,
        onnx_model("g (float[2] x) => (float[2] y) { y = Unheard(x) }"),
        onnx_model("g (float[2] x) => (float[2] y) { y = Add(x, q) }"),
        onnx_model("g (float[2] x, float[3] w) => (float[2] y) { y = Add(x, w) }"),
    ],
    ids=range(9),
)
def test_a_bad_model(source):
    pair.both_fail(lambda ort: ort.InferenceSession(source))


def test_arguments_in_the_wrong_place():
    pair.both_fail(lambda ort: ort.InferenceSession(PICK, ["CPUExecutionProvider"]))
    pair.both_fail(lambda ort: ort.InferenceSession(PICK).run(None, FEED, {}))
    with pytest.raises(TypeError, match="input_feed must be a dict"):
        ours.InferenceSession(PICK).run(None, [X, ROWS])
    with pytest.raises(errors.NoSuchFile):
        ours.InferenceSession("x" * 5000)


def test_private_attributes_that_describe_a_session_are_there():
    theirs = vars(onnxruntime.InferenceSession(PICK))
    insides = {"_sess", "_read_config_from_model", "_captured_graph_bindings", "_from_model_package"}
    insides |= {"_input_meminfos", "_output_meminfos", "_input_epdevices"}
    session = ours.InferenceSession(PICK)
    assert {name for name in theirs if not hasattr(session, name)} <= insides
    assert session._provider_options == theirs["_provider_options"]


def test_what_few_programs_do():
    @pair.agree
    def _(ort):
        session = ort.InferenceSession(PICK)
        yield len(set(session.get_inputs())), session._model_meta.graph_name, session.get_profiling_start_time_ns()


def test_every_exception_is_there_and_crosses_processes():
    theirs = vars(onnxruntime.capi.onnxruntime_pybind11_state)
    for name in (name for name, kind in theirs.items() if isinstance(kind, type) and issubclass(kind, Exception)):
        assert issubclass(getattr(errors, name), strop.StropError)
    with pytest.raises(errors.InvalidArgument, match=r"^\[ONNXRuntimeError\] : 2 : INVALID_ARGUMENT : ") as caught:
        ours.InferenceSession(PICK).run(["q"], FEED)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_options_have_the_same_defaults():
    def plain(value):
        return (value.name, int(value)) if hasattr(value, "name") else value

    @pair.agree
    def _(ort):
        for kind in ("SessionOptions", "RunOptions"):
            real = getattr(onnxruntime, kind)
            names = [name for name, member in vars(real).items() if isinstance(member, property)]
            yield {name: plain(getattr(getattr(ort, kind)(), name)) for name in names}
        for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtExecutionProviderDevicePolicy"):
            yield {name: int(member) for name, member in getattr(ort, kind).__members__.items()}
        options, run = ort.SessionOptions(), ort.RunOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        yield run.get_run_config_entry("memory.enable_memory_arena_shrinkage")
        kept = ort.InferenceSession(PICK, options).get_session_options()
        yield kept.get_session_config_entry("session.intra_op.allow_spinning")
        yield ort.get_device(), ort.disable_telemetry_events(), ort.get_all_providers()[-1], ort.__version__[:2]

    pair.both_fail(lambda ort: ort.SessionOptions().get_session_config_entry("absent"))
    pair.both_fail(lambda ort: setattr(ort.SessionOptions(), "intra_op_threads", 1))
    pair.both_fail(lambda ort: ort.set_default_logger_severity(9))


def test_free_dimensions_can_be_fixed():
    model = onnx.ModelProto.FromString(PICK)
    model.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def fixed(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("n", 2)
        options.add_free_dimension_override_by_denotation("DATA_BATCH", 3)
        return ort.InferenceSession(model.SerializeToString(), options)

    pair.agree(lambda ort: [described(session := fixed(ort)), session.run(None, FEED)])
    pair.both_fail(lambda ort: fixed(ort).run(None, {**FEED, "x": X[:1]}))


def test_other_providers_fall_to_the_cpu():
    @pair.agree
    def _(ort):
        with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not in available provider names"):
            session = ort.InferenceSession(PICK, None, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
        session.set_providers(["CPUExecutionProvider"], [{"arena_extend_strategy": "kSameAsRequested"}])
        yield session.get_providers(), session.get_provider_options(), session.run(None, FEED)


def test_the_optimized_model_can_be_loaded(tmp_path):
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ours.InferenceSession(PICK, options)
    pair.agree(lambda ort: ort.InferenceSession(options.optimized_model_filepath).run(None, FEED))


def test_what_cannot_be_honoured_is_refused(tmp_path):
    options = ours.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.ort")
    with pytest.raises(errors.NotImplemented, match="ORT format"):
        ours.InferenceSession(PICK, options)


def test_a_changed_file_is_not_taken_for_the_open_one(tmp_path, monkeypatch):
    monkeypatch.setattr("strop.files.contents.SMALL", 0)  # a small file is simply kept
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "model.onnx").write_bytes(onnx_model(DEFAULTED))
    session = ours.InferenceSession(path)
    path.write_bytes(onnx_model(DEFAULTED.replace("Add", "Mean")))
    assert session.run(None, {"x": X})[0][0].tolist() == [1, 3, 5]
    with pytest.raises(errors.Fail, match="has changed since it was opened"):
        session.run(None, {"x": X, "w": X[0]})


def test_a_seed_repeats_random_numbers(monkeypatch):
    monkeypatch.setattr("strop.compat.onnxruntime.process.seed", None)
    model = onnx_model("g () => (float[8] y) { y = RandomUniform<shape = [8]>() }")
    draws = [ours.set_seed(seed) or ours.InferenceSession(model).run(None, {})[0].tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_terminate_stops_a_run_and_those_after_it():
    endless = onnx_model("""g (int64 n, float x) => (float y) { y = Loop(n, "", x) <body =
        b (int64 i, bool go, float a) => (bool on, float c) { on = Identity(go) c = Cos(a) }> }""")

    @pair.agree
    def _(ort):
        session, options = ort.InferenceSession(endless), ort.RunOptions()
        threading.Timer(0.05, setattr, [options, "terminate", True]).start()
        for count in (2**60, 1):
            with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate flag"):
                session.run(None, {"n": np.array(count), "x": np.array(0, "f")}, options)
        options.terminate = False
        yield session.run(None, {"n": np.array(2), "x": np.array(0, "f")}, options)


def test_values():
    @pair.agree
    def _(ort):
        value = ort.OrtValue.ortvalue_from_numpy(array := X.copy())
        yield value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
        yield value.is_tensor(), value.has_value(), value.is_tensor_sequence(), value.is_sparse_tensor()
        value.update_inplace(-X)
        yield array, np.asarray(value), value.data_ptr() == array.ctypes.data, ort.OrtValue.from_dlpack(array).numpy()
        for element_type in (np.int8, np.float64, np.bool_, onnx.TensorProto.UINT64, onnx.TensorProto.BFLOAT16):
            empty = ort.OrtValue.ortvalue_from_shape_and_type([2, 1], element_type)
            yield empty.shape(), empty.data_type(), empty.element_type()

    pair.both_fail(lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"))
    pair.both_fail(lambda ort: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(X[0]))


def bound(ort, *outputs):
    session = ort.InferenceSession(PICK)
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    for output in outputs:
        binding.bind_output(*output)
    session.run_with_iobinding(binding)
    return session, binding


def test_binding():
    @pair.agree
    def _(ort):
        into, x = np.zeros_like(X), X + 1
        session, binding = bound(ort, ("z", "cpu", 0, np.float32, X.shape, into.ctypes.data), ("y",))
        yield into.copy(), binding.copy_outputs_to_cpu()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_ortvalue_input("i", ort.OrtValue.ortvalue_from_numpy(ROWS[::-1].copy()))
        x *= 2
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        yield into, [value.numpy().copy() for value in binding.get_outputs()]
        binding.clear_binding_outputs()
        binding.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_shape_and_type([3, 3], np.float32))
        session.run_with_iobinding(binding)
        yield value.numpy().copy(), len(binding.get_outputs())

    pair.both_fail(lambda ort: bound(ort, ("q",)))
    pair.both_fail(lambda ort: bound(ort, ("z", "cpu", 0, np.float32, [6], np.zeros(6).ctypes.data)))
    pair.both_fail(lambda ort: bound(ort, ("z",))[1].bind_cpu_input("q", X))
