"""Where subnormal numbers matter. Elsewhere a sum of products may count them as zero, which keeps it fast.

They matter before a logarithm, a root, a power, a division or a comparison: log(mask + 1e-45) must be finite.
"""

from strop.ir.graph import Graph, Node, Value
from strop.ir.types import BOOL, is_float
from strop.ops.attention import Attention
from strop.ops.elementwise import Bitcast, Cast, Map, TolerantMap
from strop.ops.foreign import Callback
from strop.ops.ordering import TopK
from strop.ops.reduction import ArgReduce, Normalize
from strop.ops.selection import FirstEqual, SelectBoxes
from strop.passes.exactness import JUMPING, amplifies, kinks_of
from strop.passes.matching import PRODUCTS

_TELLING = {"log", "sqrt", "pow", "atan2", *JUMPING}
_LEAST_EPSILON = 1e-30  # that hides them in a norm


def keeping_subnormals(graph: Graph, results_matter: bool = False) -> set[Node]:
    """The nodes, of subgraphs too, that tell a subnormal number from zero, and those that lead to them."""
    values: set[Value] = set(graph.sinks if results_matter else ())
    nodes: set[Node] = set()
    kinks = kinks_of(graph)
    for node in reversed(graph.nodes):
        matters = not values.isdisjoint(node.outputs) or (_tells(node) and node not in kinks)
        for subgraph in node.op.graphs.values():
            nodes |= (inner := keeping_subnormals(subgraph, matters))
            if inner and not matters:  # a loop's results are its next inputs
                nodes |= keeping_subnormals(subgraph, True)
                values.update(node.inputs)
        if matters and not isinstance(node.op, (*PRODUCTS, Attention)):
            nodes.add(node)
            values.update(x for x in node.inputs if is_float(x.dtype))
    state_matters = any(variable.before in values for variable in graph.variables)
    return keeping_subnormals(graph, True) if state_matters and not results_matter else nodes


def _tells(node: Node) -> bool:
    if isinstance(node.op, TolerantMap) or not any(is_float(x.dtype) for x in node.inputs):
        return False
    match node.op:
        case Map(function):
            return function in _TELLING or amplifies(node) or (function == "div" and node.inputs[1].data is None)
        case Cast(dtype):
            return dtype == BOOL
        case Normalize(epsilon=epsilon):
            return epsilon < _LEAST_EPSILON
    return isinstance(node.op, Bitcast | ArgReduce | TopK | FirstEqual | SelectBoxes | Callback)
