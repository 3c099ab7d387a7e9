"""The TFLite operator cases, with their tables altered."""

import struct
from functools import partial

from ai_edge_litert import schema_py_generated as litert

from tests.formats.tflite.models import op
from tests.formats.tflite.oracle import floats, seed, x
from tests.formats.tflite.test_operators import CASES
from tests.mutations import flat_tables

seed(0)
_POOLING = struct.pack("<10i", 2, 2, 2, 2, 3, 0, 0, 0, 0, 0)
_POOLED = op("MaxPoolingWithArgmax2D", x(2, 6, 7, 3), out=["float32"] * 2, custom=_POOLING)
_OTHERS = [
    _POOLED,
    op("MaxUnpooling2D", *_POOLED, custom=_POOLING),
    *(op(name, [2, 3], out="float32", seed=1) for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")),
    op("MULTINOMIAL", floats(2, 3), 4, out="int64", seed=1),
]

ORIGINALS = [flat_tables.original_of(model, litert) for model in (*(case.model for case in CASES), *_OTHERS)]
mutated = partial(flat_tables.mutated, schema=litert, identifier=b"TFL3")
