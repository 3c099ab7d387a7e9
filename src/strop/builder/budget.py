"""What a builder reports as it works, so that a file can be held to limits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from strop.ir.types import Array, TensorType
from strop.ops.base import Op


class Budget:
    """What a builder reports. This one allows everything, since code and rewrites are trusted."""

    def visit(self, source: str) -> None:
        """The reader has come to one of the file's nodes."""

    def expect(self, nodes: int) -> None:
        """The reader has counted the file's nodes."""

    def foresee(self, steps: int) -> None:
        """About this many operations are to come."""

    def step(self, op: Op, results: Sequence[TensorType]) -> None:
        """One operation is added, or folded."""

    def tensor(self, type_: TensorType) -> None:
        """An input or a constant is added."""

    def allocate(self, size: int, what: str) -> None:
        """So many bytes are about to be filled."""

    def make_up(self, size: int) -> None:
        """So many bytes of weights are about to be made up, which count as the file's own."""

    def fold(self, op: Op, arrays: Sequence[Array], result: TensorType, shape: Sequence[int]) -> None:
        """`op` is about to be evaluated."""

    @contextmanager
    def nested(self) -> Iterator[None]:
        """The reader is inside a body or a function."""
        yield
