"""The steps of a quantization, in order."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from strop.errors import InputError
from strop.inputs.preprocessing import Preprocessing
from strop.ir.graph import Graph
from strop.quantization import search
from strop.quantization.plan import Choice, Planner
from strop.quantization.rounding import quantized
from strop.quantization.samples import Samples
from strop.quantization.schemes import Options
from strop.quantization.trials import Loss, Trials


@dataclass(frozen=True)
class Outcome:
    """`layers` go by the words that errors use for them. `weight_error` is relative, over all the rounded weights."""

    graph: Graph
    layers: list[tuple[str, Choice]]
    samples: int
    weight_error: float
    loss: Loss | None


def run(graph: Graph, given: Any, preprocessing: Preprocessing, options: Options, *, checked: int = 0) -> Outcome:
    """If any are to be `checked`, the loss is measured on so many samples, or on all if there is a bound to keep."""
    if not isinstance(graph, Graph):
        raise InputError(f"quantize takes a Graph, as strop.load gives, got {type(graph).__name__}")
    if given is None and (options.activations or options.max_error is not None):
        needing = f"the scheme {options.scheme}" if options.activations else "a bound on the error"
        raise InputError(f"{needing} needs samples of the model's real inputs")
    samples = None if given is None else Samples(given, graph.inputs, preprocessing)
    planner = Planner(graph, options)
    with closing(Trials(planner.graph, options.metric, checked if options.max_error is None else None)) as trials:
        if samples:
            with closing(trials.recording(samples)) as stream:  # so that the progress bar goes before an error shows
                planner.calibrate(stream)
        plan = planner.plan()
        if options.max_error is not None and search.measured(planner, plan, trials) > options.max_error:
            plan = search.within(planner, trials, options.max_error)
        result = quantized(planner, plan, graph.named)
        loss = trials.loss(result) if checked and trials.count else None
    layers = [(layer.node.source, choice) for layer, choice in plan.choices.items()]
    return Outcome(result, layers, samples.count if samples else 0, planner.weight_error(plan), loss)


def loss_on(given: Iterable[Any], graph: Graph, result: Graph) -> Loss:
    """For samples that had no part in making the result."""
    with closing(Trials(graph, None, None)) as trials:
        for _ in trials.recording(Samples(given, graph.inputs, Preprocessing())):
            pass
        return trials.loss(result)
