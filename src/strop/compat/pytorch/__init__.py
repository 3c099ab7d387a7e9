"""The back end of `torch.compile(module, backend="strop")`, which PyTorch finds through an entry point.

Dynamo hands over a graph, and AOTAutograd turns that into ATen graphs without side effects: one for inference, or a
forward and a backward one. Each becomes a `CompiledGraph`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from strop.compat.pytorch import tracing
from strop.compat.pytorch.compiled import CompiledGraph
from strop.errors import InputError

_OPTIONS = ("threads", "cache", "backend", "device", "precision")  # as Session takes them


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Any:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise InputError(f"there is no option {unknown[0]!r}. strop takes: {', '.join(map(repr, _OPTIONS))}")
    settings = {"threads": torch.get_num_threads(), **(options or {})}
    compile_graph = partial(_compiled, settings=settings)
    compiler = aot_autograd(
        inference_compiler=partial(compile_graph, folds_weights=True),
        fw_compiler=compile_graph,
        bw_compiler=compile_graph,
        decompositions=tracing.decompositions(),
    )
    with tracing.resizing_kept_whole():
        return compiler(graph, example_inputs)


def _compiled(
    graph: Any, example_inputs: Sequence[Any], settings: Mapping[str, Any], folds_weights: bool = False
) -> Any:
    tracing.fix_windows(graph)
    weights: list[int] = []
    if folds_weights and (facts := torch._guards.TracingContext.get().fw_metadata):
        changed = {i for i, given in enumerate(facts.input_info) if given.mutates_data}
        weights = [i for i in facts.static_input_indices if i not in changed]
    return CompiledGraph(graph, weights, settings)
