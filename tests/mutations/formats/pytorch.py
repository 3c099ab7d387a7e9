""".pt2 files as PyTorch writes them: with other arguments, operators, sizes and records, or with damaged bytes."""

import copy
import json
import os
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

from strop.formats.pytorch.read import OPERATORS
from tests.formats.pytorch.archives import zipped
from tests.mutations.mutants import REALS, Mutant, altered, damaged, int64

_MODEL = "models/model.json"
_TARGETS = [f"torch.ops.aten.{name}" for name in OPERATORS if "." not in name]
_WORDS = (
    "same reflect tanh floor mean xy ij,jk->ik ii->i Add Mul FloorDiv Pow Max ToFloat TruncToInt Mod Rational Where"
)


def _members(path):
    with zipfile.ZipFile(path) as archive:
        members = {
            name.partition("/")[2]: archive.read(name) for name in archive.namelist() if not name.endswith(".pt")
        }

    def without_traces(record):
        return {key: x for key, x in record.items() if key not in ("metadata", "device")}

    return {k: json.loads(x, object_hook=without_traces) if k.endswith(".json") else x for k, x in members.items()}


with tempfile.TemporaryDirectory() as temporary:
    if not (folder := os.environ.get("STROP_TEST_PROGRAMS")):  # any small .pt2 files will do
        folder = temporary
        subprocess.run(["python-zoo", "-m", "tests.formats.pytorch.in_pytorch.originals", folder], check=True)
    ORIGINALS = [_members(path) for path in sorted(Path(folder).glob("*.pt2"))]


def _places(value):
    """Every container and key below a JSON value."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from _places(item)


def _other_text(text, rng):
    if not (parts := list(re.finditer(r"-?\d+|[A-Z]\w+", text))) or rng.random() < 0.3:
        return rng.choice([*_WORDS.split(), "", text[: len(text) // 2]])
    part = rng.choice(parts)
    new = rng.choice(_WORDS.split()) if part[0][0].isalpha() else str(int64(rng, int(part[0])))
    return text[: part.start()] + new + text[part.end() :]


def _other(value, rng):
    if rng.random() < 0.1:
        return rng.choice([None, True, int64(rng), 1.5, "x", [], {}, [None], 10**30])
    match value:
        case bool():
            return not value
        case int():
            return int64(rng, value)
        case float():
            return rng.choice(REALS)
        case str():
            return _other_text(value, rng)
        case list():
            return altered(value, lambda old: _other(old, rng), rng)
    return None


def _other_argument(graph, rng):
    return rng.choice(
        [
            {"as_tensor": {"name": rng.choice(list(graph["tensor_values"]))}},
            {"as_sym_int": {"as_name": rng.choice([*graph["sym_int_values"], "x"])}},
            {"as_int": int64(rng)},
            {"as_ints": [int64(rng) for _ in range(rng.randrange(4))]},
            {"as_float": rng.choice(REALS)},
            {"as_none": True},
            {"as_tensors": []},
        ]
    )


def _change(members, rng):
    graph = members[_MODEL]["graph_module"]["graph"]
    node, kind = rng.choice(graph["nodes"]), rng.random()
    if kind < 0.1:
        node["target"] = rng.choice(_TARGETS) + rng.choice([".default", "_.default"])
    elif kind < 0.3 and node["inputs"]:
        rng.choice(node["inputs"])["arg"] = _other_argument(graph, rng)
    else:
        documents = [x for name, x in members.items() if name.endswith(".json")]
        within = rng.choice([node["inputs"]] * 4 + [graph["tensor_values"], documents, members[_MODEL]])
        places = list(_places(within))
        leaves = [(x, key) for x, key in places if not isinstance(x[key], dict) and key not in ("name", "kind")]
        container, key = rng.choice((leaves if rng.random() < 0.9 else places) or [(node, "name")])
        container[key] = _other(container[key], rng)
        return f"{node['target']} {key} {container[key]!a:.80}"
    return f"{node!a:.400}"


def mutated(original, rng):
    if rng.random() < 0.05:
        return Mutant({"mutant.pt2": damaged(zipped(original, rng.choice([0, zipfile.ZIP_DEFLATED])), rng)}, "bytes")
    members = copy.deepcopy(original)
    note = _change(members, rng)
    return Mutant({"mutant.pt2": zipped(members)}, note)
