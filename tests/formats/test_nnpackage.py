import contextlib
import io
import json
import random
import shutil
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import strop
from strop.files import nnpackage
from tests.campaigns import seeds
from tests.formats.tflite.models import fed, op, written
from tests.mutations.mutants import damaged

X = np.array([-1, 2], np.float32)


def package(folder, **changes):
    (folder / "metadata").mkdir(parents=True)
    (folder / "net.tflite").write_bytes(written(op("RELU", fed(X))))
    manifest = {"major-version": "1", "models": ["net.tflite"], "model-types": ["tflite"], **changes}
    (folder / "metadata" / "MANIFEST").write_text(json.dumps(manifest), encoding="utf-8-sig")
    return folder


def forms(folder):
    flat = shutil.make_archive(folder.parent / "flat", "zip", folder)
    return folder, flat, shutil.make_archive(folder.parent / "nested", "zip", folder.parent, folder.name)


def test_a_folder_and_its_zips_give_the_models_result(tmp_path, backend):
    for model in forms(package(tmp_path / "my package")):
        assert strop.Session(model, backend=backend)(X).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"models": [name]}, "outside its folder") for name in ("../net.tflite", "/net.tflite", "..\\a", "C:a")),
        *(({"models": [name]}, "no file can have|not in the archive") for name in ("a\0", "\ud800")),
        ({"models": "net.tflite"}, "must be JSON that lists"),
        ({"models": ["gone.tflite"]}, r"gone\.tflite"),
        ({"models": []}, "must be JSON that lists"),
        ({"model-types": ["tvn"]}, "'tvn'"),
        ({"model-connect": [{"from": "0:0:0", "to": ["1:0:0"]}]}, "model-connect"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, changes, message):
    for model in forms(package(tmp_path / "package", **changes)):
        with pytest.raises(strop.StropError, match=message):
            strop.load(model)


MANIFEST = '{"models": ["net.circle"], "model-types": ["circle"]}'


def zipped(content, method=zipfile.ZIP_DEFLATED, manifest=MANIFEST, folder="metadata/"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method, compresslevel=1) as archive:
        archive.writestr(folder + "MANIFEST", manifest)
        archive.writestr("net.circle", content)
    return buffer.getvalue()


def claiming(archive, size):
    """With another size in the directory's last entry."""
    at = archive.rindex(b"PK\1\2") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


def test_an_archive_from_windows():
    archive = zipped(written(op("RELU", fed(X))), folder="metadata\\")
    assert strop.Session(archive, backend="reference")(X).tolist() == [0, 2]


def test_bombs_and_lying_headers_are_refused_in_little_memory(monkeypatch):
    bomb = zipped(bytes(1 << 25))
    refusals = {
        bomb: r"expansion of its member 'net\.circle' is 2\d\d, over the limit .* STROP_MAX_EXPANSION",
        claiming(bomb, 100): "cannot be unpacked",
        claiming(zipped(b"short"), 1000): "has 5 bytes, but its header says 1,000",
        zipped(b"", zipfile.ZIP_BZIP2): "not compressed in the usual way",
        zipped(b"", manifest="[" * 100_000): "must be JSON",
    }
    tracemalloc.start()
    try:
        for archive, message in refusals.items():
            with pytest.raises(strop.StropError, match=message):
                strop.load(archive)
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()
    monkeypatch.setenv("STROP_MAX_EXPANSION", "1000")
    assert nnpackage.in_zip(memoryview(bomb)) == bytes(1 << 25)


@seeds(1, 20)
def test_a_damaged_archive_gives_the_model_or_an_error(seed):
    rng, content, outcomes = random.Random(seed), bytes(range(40)), set()
    archive = zipped(content)
    for _ in range(1000):
        with contextlib.suppress(strop.StropError):
            outcomes.add(nnpackage.in_zip(memoryview(damaged(archive, rng))))
    assert outcomes == {None, content}
