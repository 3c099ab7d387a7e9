"""The lowerings, a module for each family. Importing this package fills the registry."""

from strop.formats.tflite.read.operators import (  # noqa: F401
    audio,
    control,
    convolution,
    dense,
    detection,
    elementwise,
    generating,
    images,
    indexing,
    lookup,
    lstm,
    mediapipe,
    recurrent,
    reduction,
    shaping,
    spectral,
    stablehlo,
)
