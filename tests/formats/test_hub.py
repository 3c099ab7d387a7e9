"""hf:// addresses, through the real client, against a small stand-in for the hub on loopback."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import strop
from tests.formats.models import model
from tests.hub import COMMIT, serving

OPEN_EACH = """
import sys, strop
for address in sys.argv[1:]:
    try:
        print(strop.Session(address, backend="reference")([1, 1, 1, 1]).tolist())
    except strop.ModelError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """Gives a function that opens addresses in a new process, since the client reads its settings once."""
    proto = model("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=np.arange(4, dtype=np.float32))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    files = {}
    for repository in ("me/net", "datasets/me/data", "spaces/me/demo"):
        for revision in ("main", "v1", "refs%2Fpr%2F3"):
            files[f"/{repository}/resolve/{revision}/onnx/m.onnx"] = tmp_path / "m.onnx"
        files[f"/{repository}/resolve/{COMMIT}/onnx/m.data"] = tmp_path / "m.data"
    refusals = {"net": "EntryNotFound", "gated": "GatedRepo", "none": "RepoNotFound"}

    def body_at(path):
        return files[path].read_bytes() if path in files else b""

    def refusal_at(path):
        return refusals.get(path.split("/")[2], "EntryNotFound")

    with serving(tmp_path / "home", body_at, refusal_at) as settings:

        def open_each(*addresses, **more):
            command = [sys.executable, "-c", OPEN_EACH, *addresses]
            return subprocess.check_output(command, env=settings | more, text=True).splitlines()

        yield open_each


def test_a_model_comes_with_its_side_file_and_then_works_offline(hub):
    right = "[1.0, 2.0, 3.0, 4.0]"
    assert hub("hf://me/net/onnx/m.onnx", "hf://me/net@v1/onnx/m.onnx") == [right, right]
    cached, absent = hub("hf://me/net/onnx/m.onnx", "hf://me/net/other.onnx", HF_HUB_OFFLINE="1")
    assert cached == right
    assert "'other.onnx' is not in the hub's local cache" in absent


def test_every_form_of_address_brings_the_side_file_from_its_own_repository(hub):
    places = ["models/me/net", "datasets/me/data", "spaces/me/demo@v1", "me/net@refs/pr/3", "me/net@refs%2Fpr%2F3"]
    assert hub(*(f"hf://{place}/onnx/m.onnx" for place in places)) == ["[1.0, 2.0, 3.0, 4.0]"] * len(places)


def test_a_bucket_is_refused_by_name(hub):
    assert "a bucket" in hub("hf://buckets/me/net/m.onnx")[0]


def test_the_hubs_refusals_are_explained(hub):
    assert hub("hf://me/net/m.onnx", "hf://me/none/m.onnx", "hf://me/gated/m.onnx") == [
        "hf://me/net/m.onnx: me/net has no file 'm.onnx'",
        "hf://me/none/m.onnx: the hub has no repository me/none; if it is private, set HF_TOKEN",
        "hf://me/gated/m.onnx: me/gated is gated: accept its terms on the hub, and set HF_TOKEN",
    ]


@pytest.mark.parametrize("address", ["hf://", "hf://me/net", "hf://me/net/", "hf://me//m.onnx"])
def test_an_incomplete_address(address):
    with pytest.raises(strop.ModelError, match="has the form hf://owner/repo/file"):
        strop.load(address)
