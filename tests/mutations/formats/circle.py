"""The TFLite operator cases in Circle's schema, and Circle's own operators and types, with their tables altered."""

from contextlib import suppress
from functools import partial

from tests.formats.tflite import test_circle
from tests.formats.tflite.models import op
from tests.formats.tflite.oracle import floats, seed, x
from tests.formats.tflite.test_operators import CASES
from tests.mutations import flat_tables

seed(0)
_OWN = [
    op("INSTANCE_NORM", x(2, 3, 4, 5), floats(5), floats(1), epsilon=0.1, fusedActivationFunction=1),
    op("INSTANCE_NORM", x(2, 3, 4), floats(3), floats(3), epsilon=0.1),
    op("RMS_NORM", x(2, 3, 8), floats(8), epsilon=0.01),
    op("ROPE", x(1, 2, 3, 8), floats(1, 1, 3, 8), floats(1, 1, 3, 8), mode=0),
    op("GRU", x(5, 1, 3), floats(12, 3), floats(12), floats(12, 4), floats(12), floats(1, 4), timeMajor=False),
    op("FULLY_CONNECTED", x(2, 3), floats(32, 3), None, weightsFormat=127),
    op("FULLY_CONNECTED", x(2, 5), test_circle._uint4()[0], None),
    *(op("FULLY_CONNECTED", x(2, 64), test_circle._ggml(kind)[0], None) for kind in ("GGML_Q4_0", "GGML_Q8_0")),
    op("GATHER", test_circle._ggml("GGML_Q4_0")[0], [2, 0], out="float32", axis=0),
]

ORIGINALS = 10 * [flat_tables.original_of(model, test_circle.circle) for model in _OWN]
for case in CASES:
    with suppress(AttributeError, AssertionError):  # it has a type or an option that Circle lacks
        ORIGINALS.append(flat_tables.original_of(case.model, test_circle.circle))
mutated = partial(flat_tables.mutated, schema=test_circle.circle, identifier=b"CIR0")
