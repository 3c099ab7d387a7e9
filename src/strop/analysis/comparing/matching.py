"""Finds each tensor's counterpart in another model, which may have other names, layouts and layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from strop.analysis.comparing.layers import Layer
from strop.analysis.comparing.similarity import Similarity

Evidence = Literal["name", "values", "place"]

_NAME_BONUS = 10  # A converter may pass a name on to another tensor, so values that are this much closer overrule it.


class Matches(dict[int, tuple[int, Evidence]]):
    """One to one. The first offer for a tensor stands."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: set[int] = set()

    def offer(self, pairs: Iterable[tuple[int, int]], evidence: Evidence) -> None:
        for a, b in pairs:
            if a not in self and b not in self.taken:
                self[a] = b, evidence
                self.taken.add(b)


def match_outputs(first: Sequence[str], second: Sequence[str], similarity: Similarity) -> Matches:
    """Here a name is a promise to the model's user, so nothing overrules it."""
    matches = Matches()
    matches.offer(((a, second.index(name)) for a, name in enumerate(first) if name in second), "name")
    matches.offer(sorted(similarity.alike, key=lambda pair: (similarity.between(*pair)[0], pair)), "values")
    others = [(a, b) for a in range(len(first)) if a not in matches for b in range(len(second))]
    matches.offer(sorted(others, key=lambda pair: similarity.between(*pair)[0] == float("inf")), "place")
    return matches


def match_layers(first: Sequence[Layer], second: Sequence[Layer], similarity: Similarity) -> Matches:
    by_name = {name: b for b, layer in enumerate(second) for name in layer.names}
    same_name = {(a, by_name[name]) for a, layer in enumerate(first) for name in layer.names if name in by_name}
    distances = {pair: similarity.between(*pair)[0] for pair in similarity.alike | same_name}

    def rank(pair: tuple[int, int]) -> tuple[object, ...]:
        return distances[pair] / (_NAME_BONUS if pair in same_name else 1), pair not in same_name, pair

    matches = Matches()
    for pair in sorted(distances, key=rank):
        matches.offer([pair], "name" if pair in same_name else "values")
    _follow_the_graphs(first, second, similarity, matches)
    return matches


def _follow_the_graphs(
    first: Sequence[Layer], second: Sequence[Layer], similarity: Similarity, matches: Matches
) -> None:
    """Past a fault no values are alike. There, layers match if they apply one operator to layers that match."""
    followers: dict[Layer | None, list[int]] = defaultdict(list)
    for b, layer in enumerate(second):
        for parent in layer.parents or (None,):
            followers[parent].append(b)

    anchors: dict[Layer, set[Layer | None]] = {}  # the counterparts of a layer, or of the nearest ones before it
    for a, layer in enumerate(first):
        behind = {anchor for parent in layer.parents for anchor in anchors[parent]} or {None}
        if a not in matches and layer.operator:
            near, waiting = set(), [b for anchor in behind for b in followers[anchor]]
            while waiting:
                if (b := waiting.pop()) not in near and b not in matches.taken:
                    near.add(b)
                    waiting += followers[second[b]] if second[b].operator != layer.operator else []
            options = sorted((similarity.between(a, b)[0], b) for b in near if second[b].operator == layer.operator)
            matches.offer(((a, b) for distance, b in options if distance < float("inf")), "place")
        anchors[layer] = {second[matches[a][0]]} if a in matches else behind
