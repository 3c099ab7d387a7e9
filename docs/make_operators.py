"""Writes operators.md from the readers' registries: `python dev.py python docs/make_operators.py`."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ai_edge_litert.schema_py_generated import BuiltinOperator

from strop.formats.caffe import read as caffe
from strop.formats.onnx import read as onnx
from strop.formats.onnx.read.known import NEWEST_OPSETS
from strop.formats.openvino import read as openvino
from strop.formats.pytorch import read as pytorch
from strop.formats.tengine import read as tengine
from strop.formats.tflite import read as tflite

PAGE = Path(__file__).with_name("operators.md")

INTRODUCTION = """\
# Operators

`docs/make_operators.py` writes this page from the readers' registries.

A native operator runs as generated code, inside the one call that runs the model. The others call back into Python,
and `strop inspect` lists each node that does. A model that needs a missing operator is refused with one error that
names them all. [`strop.register_op`](python.md#your-own-operators) adds custom ones.

An attribute, an extra input or a version of an operator that strop does not know is refused by name, in every format.
Attributes that cannot change a result, such as training settings and hints about precision, count as known.

Where a specification and the format's own runtime differ, strop follows the runtime, but for these cases:

| format | case | strop follows the specification, and |
|---|---|---|
| ONNX | a two-class tree, SVM or linear model with one score | applies `post_transform`, and gives the top class |
| TFLite | a fused `TANH` outside the recurrent layers | applies it |
| TFLite | `MAXIMUM` and `MINIMUM` on unequal scales | compares the real numbers, and not the stored ones |
| TFLite | a `STABLEHLO_SCATTER` that combines by TFLite's own `ADD`, as PyTorch's converter writes it | runs it |
| OpenVINO | a `linear` Interpolate with `antialias` | smooths, as its reference does but not its CPU plugin |"""

ONNX = """\
A `.ort` file, ONNX Runtime's own format, opens like an ONNX file. So does a model that ONNX Runtime has optimized.

At its highest level, that optimizer stores filters in blocks of 8 or 16 channels, as suits the CPU, and the file does
not say which. strop tells from the shapes where it can. Otherwise it assumes this CPU's block, as ONNX Runtime does,
and refuses the model if the weights clearly speak against that. To move a model between CPUs, save it at the level
`ORT_ENABLE_EXTENDED`.

`BeamSearch` and `WhisperBeamSearch` give the sequences and their scores. They refuse Whisper's timestamps, and decoders
that share one buffer for past and present.

A map, which `DictVectorizer` takes, is fed as a dictionary. Of the onnx package's node tests, 37 record a result that
is random, undefined or wrong, as `tests/formats/onnx/test_node_failures.py` shows. strop passes all the others."""

PYTORCH = """\
Each name stands for its overloads, and for its forms that work in place or copy, such as `add_` and `view_copy`.
Arithmetic on sizes is read too. [pytorch.md](pytorch.md) has the rest."""

OPENVINO = """\
Give the `.xml` file; its weights are the `.bin` file of the same name. Versions 10 and 11 (opsets 1 to 17) and the
legacy versions 2 to 7 are read. Arithmetic on 16-bit floats is done in float32. FakeQuantize becomes an 8-bit type,
which the integer kernels take, if it has at most 256 levels and zero is one of them. State may grow, as a language
model's cache does. Soft suppression and peepholes are refused. Each kind of suppression gives only the rows that it
found. A legacy file's int8 `statistics` are ignored: it runs in float32.

IR does not record which varying sizes are equal, and attention is fused only where they are known to be. Name them
for a transformer: `shapes={"input_ids": ("batch", "tokens"), "attention_mask": ("batch", "tokens")}`."""


def listed(title: str, names: Iterable[str]) -> Iterator[str]:
    if names := sorted(names):
        yield f"### {title} ({len(names)})"
        yield textwrap.fill(", ".join(f"`{name}`" for name in names), 120)


def explained(title: str, column: str, reasons: Mapping[str, str]) -> Iterator[str]:
    rows = {reason: [f"`{name}`" for name in sorted(reasons) if reasons[name] == reason] for reason in reasons.values()}
    yield f"### {title} ({len(reasons)})"
    lines = sorted(f"| {', '.join(names)} | {reason} |" for reason, names in rows.items())
    yield "\n".join([f"| operators | {column} |", "|---|---|", *lines])


def onnx_sections() -> Iterator[str]:
    calls_python = {name: when for name, when in onnx.supported().items() if when}
    native = onnx.supported().keys() - calls_python.keys()
    yield f"## ONNX, opsets 1 to {NEWEST_OPSETS['']}"
    yield ONNX
    yield from listed("Native", (name for name in native if "." not in name))
    yield from listed("Native, from other domains", (name for name in native if "." in name))
    yield from explained("May call back into Python", "when", calls_python)
    yield from listed("Refused", onnx.refused())


def tflite_sections() -> Iterator[str]:
    standard = {name for name in vars(BuiltinOperator) if name.isupper()}
    standard -= {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}  # codes, not operators
    missing = sorted(standard - tflite.BUILTINS.keys() - tflite.REFUSED.keys())
    stable_hlo = {name: "LiteRT has no kernel for it" for name in missing if name.startswith("STABLEHLO_")}
    yield "## TFLite and Circle"
    yield from listed("Native", tflite.BUILTINS.keys() & standard)
    yield from listed("Native, in Circle only", tflite.BUILTINS.keys() - standard)
    yield from listed("Native custom operators", tflite.CUSTOM)
    yield from explained("Refused", "why", dict.fromkeys(missing, "not written") | stable_hlo | tflite.REFUSED)


def pytorch_sections() -> Iterator[str]:
    on_numbers = ("_operator.", "builtins.", "math.", "torch.")
    names = {
        name.removeprefix("higher_order.").split(".")[0]
        for name in pytorch.OPERATORS
        if not name.startswith(on_numbers)
    }
    yield "## PyTorch"
    yield PYTORCH
    yield from listed("Native", names)


def tengine_sections() -> Iterator[str]:
    yield "## Tengine"
    yield from listed("Native", tengine.OPERATORS)
    yield from listed("Refused", set(tengine.NAMES.values()) - {*tengine.OPERATORS, "Const", "Input"})


def caffe_sections() -> Iterator[str]:
    yield "## Caffe"
    yield from listed("Native", caffe.OPERATORS)


def openvino_sections() -> Iterator[str]:
    yield "## OpenVINO IR"
    yield OPENVINO
    yield from listed("Native", filter(str.isalnum, openvino.OPERATORS))
    yield from listed("Native, in legacy files", openvino.LEGACY)


def page() -> str:
    formats = onnx_sections, tflite_sections, pytorch_sections, openvino_sections, tengine_sections, caffe_sections
    return "\n\n".join([INTRODUCTION, *(part for sections in formats for part in sections())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
