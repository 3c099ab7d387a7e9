"""Weights that come from a session's options, and arenas, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import strop
from tests.compat.engines import Pair
from tests.formats.models import model

pair = Pair(strop.compat.onnxruntime, onnxruntime)

FOLDER = "session.model_external_initializers_file_folder_path"
W = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
FEED = {"x": np.ones((1, 64), np.float32)}


def saved(folder, weights, external=True):
    folder.mkdir()
    proto = model("(float[1, 64] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=weights)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=external, location="w.bin", size_threshold=0)
    return folder / "m.onnx"


def test_the_folder_of_external_data(tmp_path):
    first, second = saved(tmp_path / "first", W), saved(tmp_path / "second", -W)

    @pair.agree
    def _(ort):
        for source in (first.read_bytes(), first):
            for folder in (first.parent, second.parent):
                (options := ort.SessionOptions()).add_session_config_entry(FOLDER, str(folder))
                yield ort.InferenceSession(source, options).run(None, FEED)


def test_external_data_in_memory(tmp_path):
    data = saved(tmp_path / "model", W).read_bytes()

    @pair.agree
    def _(ort):
        for weights in (W, -W):
            options = ort.SessionOptions()
            options.add_external_initializers_from_files_in_memory(
                ["w.bin"], [weights.view(np.uint8).ravel()], [W.nbytes]
            )
            yield ort.InferenceSession(data, options).run(None, FEED)


@pytest.mark.parametrize("external", [False, True])
def test_initializers_from_the_options(tmp_path, external):
    path = saved(tmp_path / "model", W, external)

    def run(ort, weights):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weights)
        if external:
            options.add_external_initializers(["w"], [value])
        else:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_initializer("w", value)
        return ort.InferenceSession(path, options).run(None, FEED)

    pair.agree(lambda ort: [run(ort, W + 1), run(ort, -W)])
    np.testing.assert_array_equal(run(pair.ours, -W)[0], FEED["x"] @ -W)
    with pytest.raises(strop.StropError, match="'w' has another type or shape"):
        run(pair.ours, W[:2])


def test_a_shared_arena(tmp_path):
    path = saved(tmp_path / "model", W)

    @pair.agree
    def _(ort):
        memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        for arena in (ort.OrtArenaCfg({"max_mem": 5}), ort.OrtArenaCfg(0, 1, -1, -1)):
            yield arena.max_mem, arena.arena_extend_strategy, arena.initial_growth_chunk_size_bytes
        ort.create_and_register_allocator(memory, arena)
        (options := ort.SessionOptions()).add_session_config_entry("session.use_env_allocators", "1")
        session = ort.InferenceSession(path, options)
        yield session.run(None, FEED)
        for x in (memory, *session.get_input_memory_infos(), *session.get_output_memory_infos()):
            yield x.name, x.device_id, int(x.mem_type)

    pair.both_fail(lambda ort: ort.OrtArenaCfg({"least_mem": 5}))
