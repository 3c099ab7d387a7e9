"""What a program must keep within."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Limits:
    """The defaults are what every browser promises."""

    binding_bytes: int = 128 << 20
    bindings: int = 8  # of one shader

    MOST_BYTES: ClassVar[int] = 2**31 - 1  # since indices are int32
    MOST_SHARED: ClassVar[int] = 16384  # bytes of a workgroup's arrays
    MOST_GROUPS: ClassVar[int] = 65535  # of one dispatch
