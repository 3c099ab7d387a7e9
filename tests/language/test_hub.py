"""hf:// addresses of language models, through the real client, against a stand-in for the hub on loopback."""

import json
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from strop.language.checkpoint import is_language_model
from tests.hub import COMMIT, serving
from tests.language.exports import write_export
from tests.language.models import write_folder, write_gguf

OPEN_EACH = """
import sys, strop
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import graph_of
for address in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(address)
        count = len(graph_of(checkpoint).variables if checkpoint.export else checkpoint.weights())
        print(count, checkpoint.tokenizer.encode(" sky"), bool(checkpoint.chat_template))
    except strop.StropError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    """Gives a function that opens addresses in a new process, and the list of the files that were downloaded."""
    root, downloads = tmp_path / "hub", []
    write_folder(root / "whole")
    write_folder(root / "sharded", shards=2)
    write_folder(root / "sharded" / "inner")
    write_folder(root / "foreign", model_type="mixtral")
    (root / "whole" / "pytorch_model.bin").write_bytes(b"not needed")
    write_export(root / "optimum", "spelled", "onnx/model.onnx")
    write_export(root / "genai" / "int4", "grouped")
    (root / "gguf").mkdir()
    write_gguf(root / "gguf" / "a.gguf", parts=2)
    write_gguf(root / "gguf" / "b.gguf")

    def body_at(path):
        parts = urlsplit(path).path.split("/")[1:]
        if parts[0] != "api":
            file = root.joinpath(parts[1], *parts[4:])
            return file.read_bytes() if file.is_file() else b""
        files = [file for file in (root / parts[3]).rglob("*") if file.is_file()]
        names = {file.relative_to(root / parts[3]).as_posix(): file for file in files}
        tree = [{"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"} for name, file in names.items()]
        about = {"id": f"me/{parts[3]}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
        return json.dumps(tree if "tree" in parts else about).encode() if files else b""

    def refusal_at(path):
        return "RepoNotFound" if "/none" in path else "EntryNotFound"

    def fetched(path):
        if "/resolve/" in path:
            downloads.append(path.replace(f"/resolve/{COMMIT}", "").replace("/resolve/main", ""))

    with serving(tmp_path / "home", body_at, refusal_at, fetched) as settings:

        def open_each(*addresses, **more):
            command = [sys.executable, "-c", OPEN_EACH, *(f"hf://me/{address}" for address in addresses)]
            done = subprocess.run(command, env=settings | more, text=True, capture_output=True, check=False)
            assert done.returncode == 0 and "Fetching" not in done.stderr, done.stderr
            return done.stdout.splitlines()

        yield open_each, downloads


def test_only_what_is_needed_is_downloaded_and_then_works_offline(hub):
    open_each, downloads = hub
    addresses = ["whole", "whole@main/model.safetensors", "sharded", "sharded/inner/", "gguf/a-00002-of-00002.gguf"]
    assert open_each(*addresses) == ["21 [277] True"] * 5
    assert len(downloads) == len(set(downloads)) and "/me/sharded/model-00002-of-00002.safetensors" in downloads
    assert not {"/me/whole/pytorch_model.bin", "/me/gguf/b.gguf"} & set(downloads)
    assert open_each(*addresses, HF_HUB_OFFLINE="1") == ["21 [277] True"] * 5


def test_exports(hub):
    open_each, _ = hub
    assert open_each("optimum/onnx/model.onnx", "genai/int4/", "genai/int4/model.onnx") == ["4 [277] True"] * 3


def test_refusals(hub):
    open_each, downloads = hub
    foreign, gguf, none = open_each("foreign", "gguf", "none")
    assert "hf://me/foreign: it is a 'mixtral' model" in foreign and not any("safetensors" in x for x in downloads)
    assert "Name one of its GGUF files: a-00001-of-00002.gguf, b.gguf" in gguf
    assert "the hub has no repository me/none" in none


def test_an_address_tells_whether_it_is_a_language_model():
    assert all(is_language_model(f"hf://me/{x}") for x in ("a", "a@v1", "a/b.gguf", "a/b/", "a/config.json"))
    assert not any(is_language_model(x) for x in ("hf://me/a/b.onnx", "hf://me/a/model", "hf://"))
