"""Decides which tensors are rounded to integers.

The inputs of layers are. Other tensors are only where that lets a runtime stay in integers from one layer to the next,
so norms, attention and its masks, and whatever follows the last layer stay float.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from strop.ir.graph import Graph, Node, Value
from strop.ir.structure import Uses
from strop.ir.types import F32, Quantization
from strop.ops.composites import Activation, AveragePool, Mean
from strop.ops.elementwise import Map
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Pad, View
from strop.ops.reduction import Softmax
from strop.ops.spatial import Pool, Resize
from strop.passes.matching import PRODUCTS, function_of, under_views, with_constant
from strop.passes.stored import dequantized

_CLIPS = ("min", "max")
_ARITHMETIC = ("add", "sub", "mul", *_CLIPS)
_BOUNDED = {"sigmoid": 0, "Softmax": 0, "tanh": -1}  # from here to 1


@dataclass
class Placement:
    """`rounded` gives each tensor that is rounded the one whose range it takes. `integer` nodes read only those."""

    rounded: dict[Value, Value] = field(default_factory=dict)
    integer: set[Node] = field(default_factory=set)


def given_quantization(x: Value) -> tuple[Value, Quantization] | None:
    """For a tensor that the model itself has quantized."""
    return dequantized(under_views(x)[0])


def lower_bound(x: Value) -> int | None:
    """For the result of a function that has no range to calibrate, since it spans from there to 1."""
    op = under_views(x)[0].op
    return _BOUNDED.get(op.name) if op else None


def place(
    graph: Graph, layers: Collection[Node], excluded: Collection[str], suits: Callable[[Value], bool], *, to_ends: bool
) -> Placement:
    """`layers` get integer inputs. Only a tensor that `suits` is rounded. `to_ends` reaches the inputs and outputs."""
    uses, placement = Uses.of(graph), Placement()
    capable, wanted = _looking_back(graph, uses, layers, excluded, to_ends)
    rounded, unfinished, needed = placement.rounded, set[Value](), {node.inputs[0] for node in layers}
    ends = {x for x in (*graph.parameters, *graph.results) if to_ends and x.data is None}
    needed |= {x for x in ends if x.dtype == F32 and suits(x)}
    rounded.update({x: x for x in graph.sources if x in needed})
    for node in graph.nodes:
        varying = [x for x in node.inputs if x.data is None]
        if (
            node in capable
            and varying
            and all(x in rounded or x in unfinished or given_quantization(x) for x in varying)
        ):
            placement.integer.add(node)
            (result,) = node.outputs
            if _keeps_range(node) and varying[0] in rounded:
                rounded[result] = rounded[varying[0]]
            elif _continues(result, uses):
                unfinished.add(result)
            elif result in wanted and suits(result):
                rounded[result] = result
        rounded.update({x: x for x in node.outputs if x in needed and x not in rounded})
    for node in reversed(graph.nodes):  # parts take the range of their whole, so that they are rounded once
        if isinstance(node.op, Concat) and node in placement.integer and node.outputs[0] in rounded:
            own = [x for x in node.inputs if rounded.get(x) is x and uses.count(x) == 1 and lower_bound(x) is None]
            rounded.update(dict.fromkeys(own, rounded[node.outputs[0]]))
    return placement


def _looking_back(
    graph: Graph, uses: Uses, layers: Collection[Node], excluded: Collection[str], to_ends: bool
) -> tuple[set[Node], set[Value]]:
    """The nodes that would serve a purpose in integers, and the tensors that would."""
    capable, wanted = set[Node](), set(graph.results if to_ends else ())
    before_layer, for_float_layer = set[Value](), set[Value]()
    for node in reversed(graph.nodes):
        inside = not before_layer.isdisjoint(node.outputs)
        if inside or node in layers:
            before_layer.update(node.inputs)
        if node in layers:
            last, finishing = node.outputs[0], [node]
            while reader := _continues(last, uses):
                (last,), finishing = reader.outputs, [*finishing, reader]
            # Other runtimes have no integer convolution with a float result.
            if to_ends or (inside and not isinstance(node.op, MatMul) and last not in for_float_layer):
                wanted.add(last)
            capable.update(finishing)
        elif isinstance(node.op, PRODUCTS) or (_keeps_range(node) and node.outputs[0] in for_float_layer):
            for_float_layer.add(node.inputs[0])
        if _has_integer_kernel(node, to_ends, inside) and node.source not in excluded and node.outputs[0] in wanted:
            capable.add(node)
        if node in capable:
            wanted.update(node.inputs)
    return capable, wanted


def _has_integer_kernel(node: Node, to_ends: bool, inside: bool) -> bool:
    """The bounded functions lose the most, so they count only where all is to be integers, and never in attention."""
    if len(node.outputs) != 1 or node.outputs[0].dtype != F32:
        return False
    if node.op.name in _BOUNDED:
        return to_ends and not (inside and isinstance(node.op, Softmax))
    return _keeps_range(node) or isinstance(node.op, Concat | Mean | Activation) or node.op.name in _ARITHMETIC


def _keeps_range(node: Node) -> bool:
    match node.op:
        case View() | Pool("max") | AveragePool() | Resize():
            return True
        case Pad():
            return bool(node.inputs[1].data == 0)
    return False


def _continues(x: Value, uses: Uses) -> Node | None:
    """The only reader of x, if it is a scale, a bias or a clip, which kernels apply before they round."""
    reader = uses.only_reader(x)
    if not reader or not isinstance(reader.op, Map):
        return None
    allowed = _CLIPS if function_of(x) in _CLIPS else (*_CLIPS, "add", "mul")
    return reader if with_constant(reader.outputs[0], *allowed) else None
