"""An exported language model takes a list of tokens as a sample, and its loss is measured on its predictions."""

from collections.abc import Sequence

import numpy as np

from strop.ir.graph import Graph
from strop.ir.spec import Spec
from strop.ir.types import F64, Array

_SUPPLIED = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch")


def _is_past(spec: Spec) -> bool:
    """Only its batch and its length may vary."""
    return spec.name.startswith("past") and sum(not isinstance(size, int) for size in (spec.shape or ())[1:]) == 1


def takes_tokens(specs: Sequence[Spec]) -> bool:
    names, pasts = {spec.name for spec in specs}, {spec.name for spec in specs if _is_past(spec)}
    return bool(pasts) and "input_ids" in names and names - pasts <= set(_SUPPLIED)


def is_decoder(graph: Graph) -> bool:
    return takes_tokens(graph.inputs) and any(x.name == "logits" and len(x.shape or ()) == 3 for x in graph.outputs)


def feeds_of(tokens: Array, specs: Sequence[Spec]) -> dict[str, Array]:
    """For a text with no past."""
    places = np.arange(len(tokens))
    given = dict(zip(_SUPPLIED, (tokens[None], np.ones_like(places)[None], places[None], places), strict=False))

    def zeros(spec: Spec) -> Array:
        return np.zeros(
            [n if isinstance(n, int) else int(not axis) for axis, n in enumerate(spec.shape or ())], spec.dtype
        )

    return {spec.name: given[spec.name] if spec.name in given else zeros(spec) for spec in specs}


def prediction_losses(tokens: Array, expected: Array, actual: Array) -> list[list[float]]:
    """For each token that has a next one: the Kullback-Leibler divergence, and the cross-entropy before and after."""
    if expected.shape[:2] != tokens.shape:  # it gives only the last logits
        return []
    losses = []
    for row, place in np.ndindex(len(tokens), tokens.shape[1] - 1):
        want, got = (_log_softmax(x[row, place]) for x in (expected, actual))
        next_, possible = tokens[row, place + 1], want > -np.inf
        divergence = np.exp(want[possible]) @ (want[possible] - got[possible])
        losses.append([float(x) for x in (divergence, -want[next_], -got[next_])])
    return losses


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(F64) - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result
