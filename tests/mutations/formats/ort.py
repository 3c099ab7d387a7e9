"""Models that ONNX Runtime has saved in its own format, with their bytes, numbers and offsets altered."""

import struct
import tempfile
from pathlib import Path

from tests.formats.onnx import test_classical, test_contrib, test_control, test_features, test_ort_files
from tests.formats.onnx.helpers import parsed
from tests.mutations.mutants import Mutant, damaged, int32

_MODELS = [case.values for case in (*test_classical.CASES, *test_contrib.CASES, *test_features.CASES)[::3]]
_MODELS += [test_ort_files.network(16), *((parsed(text), {}) for text in (test_control.WHILE, test_control.SCAN))] * 3

with tempfile.TemporaryDirectory() as folder:
    ORIGINALS = [
        (test_ort_files.optimized(model, Path(folder, "saved.ort")), tuple(feeds.values())) for model, feeds in _MODELS
    ]


def mutated(original, rng):
    data, arrays = original
    if rng.random() < 0.2:
        return Mutant({"mutant.ort": damaged(data, rng)}, "bytes", arrays)
    words = list(struct.unpack_from(f"<{len(data) // 4}i", data))
    small = [i for i, word in enumerate(words) if 0 <= word < len(data)]  # sizes, kinds, lengths and offsets
    notes = []
    for at in rng.choices(small, k=rng.choice([1, 1, 2, 3])):
        other = rng.choice(small)
        words[at] = rng.choice([int32(rng, words[at]), words[other] + 4 * (other - at)])  # or what another leads to
        notes.append(f"word {at} {words[at]}")
    return Mutant(
        {"mutant.ort": struct.pack(f"<{len(words)}i", *words) + data[4 * len(words) :]}, ", ".join(notes), arrays
    )
