"""Real models: one compilation serves every size, and a pickle every machine."""

import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

import strop
from benchmarks import cases
from strop.session import compiling

pytestmark = pytest.mark.slow


def compiled_once(path, monkeypatch):
    session = strop.Session(path, threads=2)
    monkeypatch.delattr(compiling, "for_target")
    return session


def assert_as_onnx_runtime(session, path, inputs):
    got = session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)})
    assert cases.judged_by_onnx_runtime(path, inputs).fault(list(got.values())) is None


def test_minilm_at_200_batch_sizes_and_lengths(models, monkeypatch):
    path, rng = cases.recorded(models, "onnx/minilm.onnx").path, np.random.default_rng(0)
    session = compiled_once(path, monkeypatch)

    def tokens(batch, length):
        ids = rng.integers(1000, 30000, (batch, length))
        return [ids, (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64), ids % 2]

    for shape in ((1, 1), (3, 49), (2, 131)):
        assert_as_onnx_runtime(session, path, tokens(*shape))
    shapes = rng.permutation([(batch, length) for batch in range(1, 5) for length in range(1, 51)])
    tracemalloc.start()
    try:
        for batch, length in shapes:
            assert np.isfinite(session(*tokens(batch, length))).all()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 200_000  # the arena of the largest call above serves them all


@pytest.mark.parametrize("format_", ["caffe", "openvino", "tflite"])
def test_a_pickle_needs_none_of_its_format_s_files(models, tmp_path, format_):
    pattern = {"caffe": "*.prototxt", "openvino": "*.xml", "tflite": "*.tflite"}[format_]
    path = min(
        (models / format_).glob(pattern), key=lambda x: sum(f.stat().st_size for f in x.parent.glob(f"{x.stem}.*"))
    )
    (folder := tmp_path / "model").mkdir()
    for file in path.parent.glob(f"{path.stem}.*"):
        shutil.copy(file, folder / ("deploy.prototxt" if file.suffix == ".prototxt" else file.name))
    session = strop.Session(next(folder.glob(pattern)), cache=False)
    pickles = pickle.dumps(session), pickle.dumps(strop.load(next(folder.glob(pattern))))
    shutil.rmtree(folder)
    feeds = {x.name: np.ones([n if isinstance(n, int) else 1 for n in x.shape], x.dtype) for x in session.inputs}
    wanted = session.run(feeds)
    for other in (pickle.loads(pickles[0]), strop.Session(pickle.loads(pickles[1]))):
        np.testing.assert_equal(other.run(feeds), wanted)


def test_yunet_at_several_image_sizes(models, monkeypatch):
    path = models / "onnx/yunet_n_dynamic.onnx"
    session = compiled_once(path, monkeypatch)
    for size in ((32, 32), (320, 320), (96, 640), (480, 32), (224, 352)):
        image = np.random.default_rng(size).uniform(0, 255, (1, 3, *size)).astype(np.float32)
        assert_as_onnx_runtime(session, path, [image])
