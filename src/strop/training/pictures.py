"""A folder with a folder of pictures for each class, as batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from strop.display.progress import tracked
from strop.errors import InputError
from strop.inputs.folders import files_in
from strop.inputs.preprocessing import Preprocessing
from strop.ir.spec import Spec
from strop.ir.types import I64, Array
from strop.training.losses import IGNORED


def _for_one(spec: Spec) -> Spec:
    return replace(spec, shape=(1, *(spec.shape or ())[1:]))


@dataclass(frozen=True)
class Pictures:
    """`spec` is the model's input. A class's number is the place of its folder's name in sorted order."""

    classes: tuple[str, ...]
    paths: tuple[Path, ...]
    labels: Array
    spec: Spec
    preprocessing: Preprocessing

    @staticmethod
    def of(folder: Path, spec: Spec, preprocessing: Preprocessing, left_out: Callable[[str], None]) -> Pictures:
        """Reads each file once, so that none can fail in the middle of training."""
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        found: dict[str, list[Path]] = {}
        shapes, problems = set(), []
        for path in tracked(
            [x for x in files_in(folder) if len(x.relative_to(folder).parts) > 1], "reading the pictures"
        ):
            try:
                shapes.add(preprocessing.apply(path, _for_one(spec))[0].shape)
                found.setdefault(path.relative_to(folder).parts[0], []).append(path)
            except InputError as error:
                problems.append(str(error))
        if len(found) < 2:
            cause = f". {problems[0]}" if problems else ""
            raise InputError(
                f"{folder} must hold a folder of pictures for each of two or more classes, and has {len(found)}{cause}"
            )
        if len(shapes) > 1:
            raise InputError(
                f"the pictures differ in size, and the model takes any: choose one with --shape, for {spec}"
            )
        for problem in problems:
            left_out(problem)
        labels = np.repeat(np.arange(len(found), dtype=I64), list(map(len, found.values())))
        return Pictures(tuple(found), tuple(x for paths in found.values() for x in paths), labels, spec, preprocessing)

    def split(self, share: float, seed: int) -> tuple[Array, Array]:
        """The numbers of those to train on, and of that share of each class. Each class keeps one for training."""
        random, held = np.random.default_rng(seed), np.zeros(len(self.paths), bool)
        for label in range(len(self.classes)):
            members = random.permutation(np.flatnonzero(self.labels == label))
            held[members[: min(int(np.ceil(share * len(members))), len(members) - 1)]] = True
        return np.flatnonzero(~held), np.flatnonzero(held)

    def decoded(self, number: int) -> tuple[Array, str]:
        """One picture as a batch of one, and what was done to it."""
        return self.preprocessing.apply(self.paths[number], _for_one(self.spec))

    def batch(self, numbers: Array) -> tuple[Array, Array]:
        """A batch whose size the model fixes is filled up with pictures that do not count."""
        size, *_ = self.spec.shape or ()
        inputs = [self.decoded(number)[0] for number in numbers]
        missing = size - len(inputs) if isinstance(size, int) else 0
        labels = np.pad(self.labels[numbers], (0, missing), constant_values=IGNORED)
        return np.concatenate(inputs + inputs[:1] * missing), labels

    def batches(self, groups: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
        """Each is decoded on another thread while the one before is in use."""
        with ThreadPoolExecutor(1) as decoder:
            pending = [decoder.submit(self.batch, numbers) for numbers in groups[:1]]
            for following in range(1, len(groups) + 1):
                pending += [decoder.submit(self.batch, numbers) for numbers in groups[following : following + 1]]
                yield pending.pop(0).result()
