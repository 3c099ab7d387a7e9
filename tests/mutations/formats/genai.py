"""onnxruntime-genai's folders, with other values in genai_config.json. The onnx campaigns damage the model itself."""

import functools
import tempfile
from pathlib import Path

from tests.language.exports import write_export
from tests.mutations.formats.safetensors import mutated_file
from tests.mutations.mutants import Mutant

ORIGINALS = ["grouped"]
_NAME = "genai_config.json"


@functools.cache
def _files(kind):
    with tempfile.TemporaryDirectory() as folder:
        return {path.name: path.read_bytes() for path in sorted(write_export(Path(folder), kind).iterdir())}


def mutated(original, rng):
    files = dict(_files(original))
    settings = mutated_file(_NAME, files.pop(_NAME), rng, trail := [])
    return Mutant({_NAME: settings, **files}, f"{trail!a:.100}", is_language_model=True)
