"""The right side of a product, cut into panels as wide as the register tile and laid out in the order of use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from strop.backends.arithmetic.casts import cast
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import Vec, looked_up
from strop.backends.cpu.kernels.axes import Loop, binding, sizes_of
from strop.backends.cpu.kernels.evaluate import At, evaluate, pointer
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.problem import Weights
from strop.backends.cpu.kernels.transposing import transposed
from strop.backends.cpu.packing import Format
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import F32, I32, DType, integer_range
from strop.schedule.elements import Element, Load


@dataclass(frozen=True)
class PanelLayout:
    """Where each weight lies. `depth` are the loops over the shared axis, whose last takes `step` elements at once."""

    depth: Sequence[Loop]
    column: Loop
    lanes: int
    width: int  # columns in a panel
    step: int

    @property
    def steps(self) -> list[Dim]:
        return [*sizes_of(self.depth[:-1]), dims.ceildiv(self.depth[-1].size, self.step)]

    @property
    def panels(self) -> Dim:
        return dims.ceildiv(self.column.size, self.width)

    @property
    def panel_size(self) -> Dim:
        return dims.product(self.steps) * self.width * self.step

    def offset(self, panel: Dim, depth: Sequence[Dim], column: int) -> Dim:
        return panel * self.panel_size + (dims.flatten(depth, self.steps) * self.width + column) * self.step


class Panels:
    """Where a product gets its right side from. In every method, `at` gives the indices of its batch loops."""

    def __init__(self, k: Kernel, layout: PanelLayout) -> None:
        self.k, self.layout = k, layout

    def prepare(self, at: At, first: Dim, stop: Dim) -> None:
        """Called before a run of rows that uses these panels."""

    def begin_run(self, panel: Dim, outer: Sequence[Dim], vectors: int) -> None:
        """Called before the innermost loop over the shared axis, for a tile that is `vectors` wide."""

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        """One step's weights for `lanes` columns. Lanes beyond the matrix's last column may hold anything."""
        raise NotImplementedError

    def start(self, at: At, panel: Dim) -> Pointer | None:
        """Where a panel begins, if it is worth fetching ahead."""
        return None


class Prepacked(Panels):
    """Constant weights. They may be stored in a narrower type than `dtype`, and are widened as they are loaded."""

    def __init__(self, k: Kernel, layout: PanelLayout, table: Pointer, choice: Dim, dtype: DType) -> None:
        super().__init__(k, layout)
        self.table, self.choice, self.dtype = table, choice, dtype

    def start(self, at: At, panel: Dim) -> Pointer:
        return self.table + (dims.substitute(self.choice, at) * self.layout.panels + panel) * self.layout.panel_size

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        first = self.start(at, panel) + self.layout.offset(0, depth, column)
        return cast(first[self.k.lane(lanes * self.layout.step)], self.dtype)


class Compressed(Panels):
    """Quantized weights of a float product, which stay 8 or 4 bits in memory. `layout.depth` is (block, within)."""

    def __init__(self, k: Kernel, layout: PanelLayout, weights: Weights, formats: Sequence[Format]) -> None:
        super().__init__(k, layout)
        assert weights.content.blocks
        self.codes, self.scales, *self.zero_points = (k.packed(weights.buffer, format_) for format_ in formats)
        self.nibbles, self.zero_point = formats[0].nibbles, weights.content.blocks.zero_point or 0
        self.lowest, self.levels = integer_range(weights.content.narrowest)[0], weights.content.blocks.levels
        self.by_block = PanelLayout(layout.depth[:1], layout.column, layout.lanes, layout.width, 1)
        self.decoding: dict[int, tuple[Vec, Vec]] = {}  # the scale and the offset for each vector of the panel

    def begin_run(self, panel: Dim, outer: Sequence[Dim], vectors: int) -> None:
        lanes = self.layout.lanes
        for column in range(0, vectors * lanes, lanes):
            place = self.by_block.offset(panel, outer, column) + self.k.lane(lanes)
            scale = cast(self.scales[place], F32)
            zero_point = self.zero_points[0][place].to(F32) if self.zero_points else self.zero_point
            self.decoding[column] = scale, scale * (self.lowest - zero_point)

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        lane = self.k.lane(lanes)
        if self.nibbles:
            both = self.codes[self.layout.offset(panel, depth, 0) // 2 + lane].to(I32)
            codes = both >> 4 if column else both & 15
        else:
            codes = self.codes[self.layout.offset(panel, depth, column) + lane].to(I32)
        if self.levels:
            return looked_up(self.k.constants(self.levels, F32), codes) * self.decoding[column][0]
        return codes.to(F32).multiply_add(*self.decoding[column])


class Decoded(Panels):
    """One panel of compressed weights at a time, in the thread's scratch memory, so that rows share its decoding."""

    def __init__(self, source: Compressed) -> None:
        super().__init__(source.k, source.layout)
        self.source, self.copy = source, source.k.scratch(F32, source.layout.panel_size)

    def prepare(self, at: At, first: Dim, stop: Dim) -> None:
        k, layout = self.k, self.layout
        for outer in k.grid(layout.steps[:-1]):
            self.source.begin_run(first, outer, layout.width // layout.lanes)
            for step in k.range(layout.steps[-1]):
                for column in range(0, layout.width, layout.lanes):
                    place = layout.offset(0, (*outer, step), column) + k.lane(layout.lanes)
                    self.copy[place] = self.source.vector(at, first, (*outer, step), column, layout.lanes)

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        return self.copy[self.layout.offset(0, depth, column) + self.k.lane(lanes)]


class InPlace(Panels):
    """A tensor whose rows are contiguous, read where it lies."""

    def __init__(self, k: Kernel, layout: PanelLayout, element: Load) -> None:
        super().__init__(k, layout)
        self.element = element

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        layout, first = self.layout, panel * self.layout.width + column
        size, count = layout.column.size, lanes
        if isinstance(size, int) and isinstance(first, int):
            count = min(lanes, size - first)
        here = {**at, **binding(layout.depth, depth), layout.column.symbol: first + self.k.lane(count)}
        return pointer(self.k, self.element, here).load().resized(lanes)


class Copied(Panels):
    """Any other tensor: each thread copies the panels that it is about to use into its scratch memory."""

    def __init__(self, k: Kernel, layout: PanelLayout, element: Element, dtype: DType, most: Dim) -> None:
        super().__init__(k, layout)
        self.element, self.copy = element, k.scratch(dtype, most * layout.panel_size)
        self.first: Dim = 0

    def prepare(self, at: At, first: Dim, stop: Dim) -> None:
        k, layout, self.first = self.k, self.layout, first
        assert layout.step == 1

        def fill(panel: Dim, columns: Callable[[], Iterable[Dim]], clear: bool) -> None:
            for depth in k.grid(layout.steps):
                row = self.copy + layout.offset(panel - first, depth, 0)
                if clear:
                    for column in range(0, layout.width, layout.lanes):
                        row[column + k.lane(layout.lanes)] = k.constant(0, row.dtype)
                for i in columns():
                    here = {**at, **binding(layout.depth, depth), layout.column.symbol: panel * layout.width + i}
                    row[i] = evaluate(k, self.element, here)

        whole, rest = layout.column.size // layout.width, layout.column.size % layout.width
        for panel in k.range(first, dims.minimum(stop, whole)):
            if side := self._square_side():
                self._transpose(at, panel, side)
                continue
            fill(panel, lambda: [i + k.lane(layout.lanes) for i in range(0, layout.width, layout.lanes)], clear=False)
        if rest != 0:
            with k.provided(stop - whole - 1):
                fill(whole, lambda: k.range(rest), clear=True)

    def _square_side(self) -> int | None:
        """If the tensor is contiguous along the shared axis, the side of the squares to transpose it in."""
        element, last, side = self.element, self.layout.depth[-1], min(self.layout.lanes, 8)
        is_turned = isinstance(element, Load) and dims.coefficient(element.offset, last.symbol) == 1
        return side if is_turned and side > 1 and last.size % side == 0 and element.dtype.itemsize > 2 else None

    def _transpose(self, at: At, panel: Dim, side: int) -> None:
        k, layout, lane = self.k, self.layout, self.k.lane(side)
        for outer in k.grid(layout.steps[:-1]):
            for column in k.range(0, layout.width, side):
                for start in k.range(0, layout.steps[-1], side):
                    here, first = {**at, **binding(layout.depth, (*outer, start + lane))}, panel * layout.width + column
                    lines = [evaluate(k, self.element, {**here, layout.column.symbol: first + i}) for i in range(side)]
                    for i, line in enumerate(transposed(lines)):
                        self.copy[layout.offset(panel - self.first, (*outer, start + i), 0) + column + lane] = line

    def vector(self, at: At, panel: Dim, depth: Sequence[Dim], column: int, lanes: int) -> Vec:
        return self.copy[self.layout.offset(panel - self.first, depth, column) + self.k.lane(lanes)]
