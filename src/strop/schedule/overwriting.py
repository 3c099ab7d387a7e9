"""Which inputs of a kernel its result may overwrite."""

from strop.ir import dims
from strop.ir.dims import Shape
from strop.ir.graph import Role
from strop.ops.indexing import ScatterND
from strop.schedule.elements import Index, Load, walk
from strop.schedule.indexing import Indexer
from strop.schedule.kernels import KernelGraph, KernelSpec
from strop.schedule.products import is_product


def overwritable_slots(spec: KernelSpec) -> list[int]:
    """Those of which each element is read only to make the result in the same place."""
    if spec.form is not None or not spec.stages[0].layout.is_dense:
        return []
    graph = KernelGraph(spec)
    (group,), indexer = graph.groups, Indexer(graph)
    node = group.node
    if isinstance(node.op, ScatterND) or (node.op.rereads and not is_product(node)):
        return []  # a sliding window's tiles may overlap, and so store a result twice
    store = indexer.sink(group).store(_any_index(node.outputs[0].shape))
    loads = [element for element in walk(store.value) if isinstance(element, Load)]
    aligned = (store.place.offset, store.dtype.itemsize)
    excluded = {load.buffer for load in loads if (load.offset, load.dtype.itemsize) != aligned}
    if node.op.role is Role.ANCHOR:
        others = [indexer.read(x, _any_index(x.shape)) for x in node.inputs]
        excluded.update(element.buffer for element in walk(*others) if isinstance(element, Load))
    slots = {buffer: slot for slot, buffer in graph.slots.items()}
    return [slots[load.buffer] for load in loads if load.buffer not in excluded]


def _any_index(shape: Shape) -> tuple[dims.Dim, ...]:
    return tuple(0 if size == 1 else Index(size).dim for size in shape)
