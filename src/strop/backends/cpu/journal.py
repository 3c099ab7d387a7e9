"""The undo log of variables that are changed in place. A run that fails or is stopped plays it backwards."""

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.backends.cpu.frame import Frame
from strop.ir import dims
from strop.ir.types import I64, U8, U64
from strop.runtime.program import Call
from strop.schedule.steps import Checkpoint

_PREVIOUS, _ROWS, _ROW_BYTES = range(Checkpoint.HEADER)


def save_rows(f: Frame, step: Checkpoint) -> None:
    """Once a run has failed, the indices may hold anything, and the scatter is skipped too."""
    data, indices, _ = step.scatter.inputs
    with f.when((f.words + Call.STATUS).load_atomic().equals(0)):
        journal, coordinates = f.address(step.journal).cast(I64), f.address(step.indices).cast(indices.dtype)
        journal[_PREVIOUS], journal[_ROWS], journal[_ROW_BYTES] = f.words[Call.JOURNAL], step.rows, step.row_bytes
        for row in f.range(step.rows):
            position = f.index(0)
            for axis, size in enumerate(data.shape[: step.coordinates]):
                i = coordinates[row * step.coordinates + axis].to(I64)
                i = (i < 0).select(i + size, i) if indices.dtype.kind == "i" else i
                position = position * size + (i.bitcast(U64) < size).select(i, 0)  # where the scatter puts a bad one
            place = f.address(step.variable) + f.bind(position, 0) * step.row_bytes
            record = _record(journal, row, step.row_bytes)
            record.cast(ADDRESS)[0] = place.address
            f.move((record + 1).cast(U8), place, step.row_bytes)
        f.pointers[Call.JOURNAL] = journal.address


def restore_rows(f: Function, call: Pointer) -> None:
    with f.as_long_as(lambda: call[Call.JOURNAL].differs(0)):
        journal = Pointer(call.cast(ADDRESS)[Call.JOURNAL], I64)
        size = f.bind(journal[_ROW_BYTES], 0)
        for row in f.range(f.bind(journal[_ROWS], 0)):
            record = _record(journal, row, size)
            place = Pointer(record.cast(ADDRESS)[0], U8)
            for i in f.range(size):
                place[i] = (record + 1).cast(U8)[i]
        call[Call.JOURNAL] = journal[_PREVIOUS]


def _record(journal: Pointer, row: dims.Dim, row_bytes: dims.Dim) -> Pointer:
    return journal + Checkpoint.HEADER + row * (1 + dims.ceildiv(row_bytes, 8))
