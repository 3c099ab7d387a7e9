"""The steps of a quantization, in order."""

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
from strop.quantization.trials import Trials


@dataclass(frozen=True)
class Outcome:
    """`layers` go by the words that errors use for them. `error` was measured on `measured` of the samples."""

    graph: Graph
    layers: list[tuple[str, Choice]]
    samples: int = 0
    measured: int = 0
    error: float | None = None


def run(graph: Graph, given: Any, preprocessing: Preprocessing, options: Options, *, checked: int = 0) -> Outcome:
    """Without a bound to keep, the error is measured only on the first `checked` samples."""
    if not isinstance(graph, Graph):
        raise InputError(f"quantize takes a Graph, as strop.load gives, got {type(graph).__name__}")
    if given is None and (options.activations or options.max_error is not None):
        needing = f"the scheme {options.scheme}" if options.activations else "a bound on the error"
        raise InputError(f"{needing} needs samples of the model's real inputs")
    samples = None if given is None else Samples(given, graph.inputs, preprocessing)
    planner, error = Planner(graph, options), None
    with closing(Trials(planner.graph, options.metric, checked if options.max_error is None else None)) as trials:
        if samples:
            with closing(trials.recording(samples)) as stream:  # so that the progress bar goes before an error shows
                planner.calibrate(stream)
        plan = planner.plan()
        if trials.count:
            error = search.measured(planner, plan, trials)
            if options.max_error is not None and error > options.max_error:
                plan, error = search.within(planner, trials, options.max_error)
    layers = [(layer.node.source, choice) for layer, choice in plan.choices.items()]
    return Outcome(quantized(planner, plan, graph.named), layers, samples.count if samples else 0, trials.count, error)
