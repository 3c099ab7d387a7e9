"""Finds the depthwise convolutions that the next product can compute as it loads its left side."""

import math

from strop.ir import dims
from strop.ir.graph import Node
from strop.ir.types import F32
from strop.ops.movement import View
from strop.ops.spatial import Conv, Window
from strop.schedule.fusion import Fusion, Group, Pipeline
from strop.schedule.products import is_depthwise

SEPARABLE = "separable"  # the form of such a pair
_MOST_TAPS = 25


class Pipeliner:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion

    def order(self) -> list[Group | Node | Pipeline]:
        steps = self._fusion.order
        pairs = {x: reader for x in steps if isinstance(x, Group) and (reader := self._pointwise_reader(x))}
        firsts = {reader: x for x, reader in pairs.items()}
        return [
            Pipeline([firsts[x], x], SEPARABLE) if isinstance(x, Group) and x in firsts else x
            for x in steps
            if x not in pairs
        ]

    def obstacle(self, group: Group) -> str | None:
        return None

    def _pointwise_reader(self, group: Group) -> Group | None:
        op, result = group.node.op, group.result
        if not isinstance(op, Conv) or not is_depthwise(op, group.node.inputs[1]) or result.dtype != F32:
            return None
        if math.prod(w.size for w in op.windows) > _MOST_TAPS or not dims.divides(4, result.shape[-1]):
            return None
        reader = self._fusion.uses.only_reader(result)
        if not reader or any(isinstance(x.op, View) for x in group.epilogue) or reader.inputs[0] is not result:
            return None
        if reader.op != Conv((Window(1),) * len(op.windows)):
            return None
        (home,) = self._fusion.readers[result]
        return home if isinstance(home, Group) else None
