"""The two graphs of a library that can train itself."""

from collections.abc import Mapping
from dataclasses import replace

from strop.ir import dims
from strop.ir.dims import Symbol
from strop.ir.graph import Graph
from strop.ir.types import F32, I64, Array
from strop.passes.gradients.engine import is_real
from strop.training import graphs
from strop.training.losses import Loss, Target
from strop.training.model import TrainableModel
from strop.training.optimizers import Optimizer

_TYPICAL_BATCH = 8


def library_graphs(
    model: TrainableModel, state: Mapping[str, Array], loss: Loss, optimizer: Optimizer
) -> tuple[Graph, Graph]:
    """The model and its step. Both have all the variables, in one order, and those start at `state`."""
    names, outputs = list(model.orders), model.graph.result_names
    trained = [name for name, y in zip(outputs, model.graph.results, strict=True) if is_real(y)]
    dtype = I64 if loss == "cross_entropy" else F32
    targets = [Target(name if len(outputs) > 1 else None, dtype, None) for name in trained]
    batches = dims.symbols(*(size for x in model.inputs for size in x.shape[:1]))
    batched = model.for_training({s: Symbol(s.name, s.low, s.high, _TYPICAL_BATCH).dim for s in batches})
    step = graphs.step_graph(graphs.gradient_graph(batched, names, loss, targets), names, optimizer)
    forward = graphs.forward_graph(model.for_training(model.saved_sizes), names)
    own = {v.name: v for v in forward.variables}
    variables = [v if v.is_random_key else replace(v, initial=state[v.name]) for v in step.variables]
    shared = (replace(own.get(v.name) or replace(v, after=v.before), initial=v.initial) for v in variables)
    return replace(forward, variables=tuple(shared)), replace(step, variables=tuple(variables))
