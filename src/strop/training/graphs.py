"""The three graphs of training: the model alone, its gradients, and a whole step.

In each, the parameters are variables, so all three work on the same memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from strop.builder.replay import Replayer
from strop.errors import InputError
from strop.ir.graph import Graph, Value, Variable
from strop.ir.structure import without_dead_code
from strop.ir.types import F32, I64, TensorType
from strop.ops.base import ints
from strop.passes.gradients import differentiated, prepared
from strop.passes.gradients.engine import tolerant
from strop.training.losses import Loss, Target, with_loss
from strop.training.optimizers import Optimizer

STEPS = "optimizer/steps"


def variable_name(parameter: str, moment: str | None = None) -> str:
    """Of a parameter, or of one of its moments. A checkpoint has the same names."""
    return f"parameters/{parameter}" if moment is None else f"optimizer/{moment}/{parameter}"


def _variable(name: str, before: Value, after: Value) -> Variable:
    """It starts as zeros, which take no memory. The Trainer has the true values."""
    return Variable(name, np.broadcast_to(np.zeros((), before.dtype), ints(before.shape)), before, after)


def _on_variables(graph: Graph, names: Sequence[str], start: int) -> Graph:
    """The inputs from `start` on, one for each name, become variables that do not change."""
    inputs, parameters = list(graph.parameters), graph.parameters[start : start + len(names)]
    del inputs[start : start + len(names)]
    held = (_variable(variable_name(name), x, x) for name, x in zip(names, parameters, strict=True))
    return replace(graph, parameters=tuple(inputs), variables=(*held, *graph.variables))


def without_changes(graph: Graph) -> Graph:
    return without_dead_code(replace(graph, variables=tuple(replace(v, after=v.before) for v in graph.variables)))


def forward_graph(model: Graph, names: Sequence[str]) -> Graph:
    """`model` takes the parameters with these names last."""
    return _on_variables(model, names, len(model.parameters) - len(names))


def gradient_graph(model: Graph, names: Sequence[str], loss: Loss, targets: Sequence[Target]) -> Graph:
    """It takes the targets too. It gives the loss, and each gradient that is not just zero, by its variable's name."""
    start = len(model.parameters) - len(names)
    graph = with_loss(prepared(model), loss, targets)
    graph = prepared(graph) if callable(loss) else graph
    wanted = dict(zip(map(variable_name, names), graph.parameters[start:], strict=False))
    graph = differentiated(graph, wanted)
    if len(graph.results) == 1:
        raise InputError("the loss does not depend on any parameter that is trained")
    return _on_variables(graph, names, start)


def step_graph(gradients: Graph, names: Sequence[str], optimizer: Optimizer) -> Graph:
    """It takes the learning rate too. It gives the loss, and whether the step was taken.

    It is not taken unless the loss and all gradients are finite. Then every variable stays as it was.
    """
    b = Replayer(gradients).run()
    b.source = "the optimizer"
    loss, *found = (b.new[x] for x in gradients.results)
    by_name: Mapping[str, Value] = dict(zip(gradients.result_names[1:], found, strict=True))
    squares = (tolerant(b, "mul", g, g) for g in found)  # not the optimizer's own, which would then be stored for both
    total = sum((b.cast(b.sum(x), loss.dtype) for x in squares), abs(loss))
    taken = tolerant(b, "less", total, math.inf)
    rate, steps = b.parameter(TensorType(F32, ()), "learning_rate"), b.parameter(TensorType(I64, ()), STEPS)
    variables = {v.name: replace(v, before=b.new[v.before], after=b.new[v.after]) for v in gradients.variables}

    def update(name: str, before: Value, after: Value) -> Value:
        if after is not before:
            stored = b.where(taken, b.reinterpret(after, None), b.reinterpret(before, None))
            after = b.reinterpret(stored, before.quantization)
        variables[name] = replace(variables.get(name) or _variable(name, before, after), after=after)
        return after

    for v in list(variables.values()):
        update(v.name, v.before, v.after)
    step = update(STEPS, steps, steps + 1)
    for name in names:
        b.source, parameter = f"the update of {name!r}", variables[variable_name(name)].before
        keys = [variable_name(name, moment) for moment in optimizer.moments]
        moments = [b.parameter(parameter.type, key) for key in keys]
        if (gradient := by_name.get(variable_name(name))) is None:
            variables.update({key: _variable(key, x, x) for key, x in zip(keys, moments, strict=True)})
            continue
        moments = list(map(update, keys, moments, optimizer.next_moments(parameter, gradient, moments)))
        own_rate = rate * optimizer.rate_factors.get(name, 1)
        after = optimizer.next_parameter(b, parameter, gradient, moments, own_rate, step)
        update(variable_name(name), parameter, after)
    graph = b.whole([*(b.new[x] for x in gradients.parameters), rate], {"loss": loss, "taken": taken})
    return without_dead_code(replace(graph, variables=tuple(variables.values())))
