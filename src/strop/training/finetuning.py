"""Fine-tunes a classifier on folders of pictures: what `strop train` does."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.display.progress import progress
from strop.errors import InputError
from strop.files.contents import hasher
from strop.files.model_file import ModelFile
from strop.files.writing import replacing
from strop.formats import saving
from strop.inputs.preprocessing import Preprocessing
from strop.ir.types import Array
from strop.passes.parameters import parameters_of
from strop.session.options import Shapes
from strop.training.checkpoints import Checkpoint
from strop.training.last_layer import NEW_PARAMETERS, LastLayer, with_new_last_layer
from strop.training.model import Source
from strop.training.pictures import Pictures
from strop.training.trainer import Trainer

CHECKPOINT_SECONDS = 30.0
_WARM_UP = 0.1  # of all steps
# For a whole model, and for a last layer alone. With frozen norms, Adam at 0.0003 can already wreck a ResNet.
_RATES = {"sgd": (1e-3, 1e-1), "adam": (5e-5, 1e-2), "adamw": (5e-5, 1e-2)}
_NEW_LAYER_FACTOR = 30  # a new layer has far to go, and the others have not


@dataclass(frozen=True)
class Recipe:
    """All that decides the result, beside the model and the pictures. `optimizer` has the Trainer's keywords."""

    epochs: int
    batch_size: int
    learning_rate: float | None
    parameters: list[str] | None
    last_layer_only: bool
    held_out: float
    seed: int
    optimizer: dict[str, Any]
    preprocessing: Preprocessing
    shapes: Shapes
    signature: str | None


@dataclass(frozen=True)
class Epoch:
    """`loss` is the mean over its steps. `accuracy` is on the held-out pictures, if there are any."""

    number: int
    loss: float
    accuracy: float | None
    skipped_steps: int


class Run:
    """It goes on from the checkpoint beside the output, if there is one. Its place is in the Trainer's notes."""

    def __init__(
        self, model: str, folder: Path, output: Path, recipe: Recipe, threads: int | None, warn: Callable[[str], None]
    ) -> None:
        saving.check_destination(output)
        self.output, self.recipe = output, recipe
        self.checkpoint, self.labels = (output.with_name(output.name + x) for x in (".checkpoint", ".labels.txt"))
        file = ModelFile.open(model)
        source = Source.of(file, recipe.shapes, recipe.signature, frees_batch=True)
        last, (spec, *_) = LastLayer.of(source.graph), source.graph.inputs
        self.pictures = Pictures.of(folder, spec, recipe.preprocessing, lambda problem: warn(f"left out {problem}"))
        self.training, self.held_out = self.pictures.split(recipe.held_out, recipe.seed)
        self.batch_size = size if spec.shape and isinstance(size := spec.shape[0], int) else recipe.batch_size
        self.steps_per_epoch = -(-len(self.training) // self.batch_size)

        self.has_new_layer = last.classes != len(self.pictures.classes) or not last.parameters
        if self.has_new_layer:
            source = replace(source, graph=with_new_last_layer(source.graph, last, len(self.pictures.classes)))
        own = NEW_PARAMETERS if self.has_new_layer else last.parameters
        patterns = recipe.parameters and [*recipe.parameters, *own * self.has_new_layer]
        fingerprint, is_resumed = self._fingerprint(file, folder), self.checkpoint.exists()
        if is_resumed and Checkpoint.read(self.checkpoint).notes.get("run") != fingerprint:
            raise InputError(
                f"{self.checkpoint} is from a run with another model, other pictures or other options. "
                "Give the same ones to go on with it, or delete it to start anew"
            )
        usual = {name for name, parameter in parameters_of(source.graph).items() if parameter.looks_learnt}
        is_alone = recipe.last_layer_only or usual.issubset(own)
        self.trainer = Trainer(
            source,
            parameters=own if recipe.last_layer_only else patterns or None,
            rate_factors=dict.fromkeys(own, _NEW_LAYER_FACTOR) if self.has_new_layer and not is_alone else None,
            checkpoint=self.checkpoint if is_resumed else None,
            threads=threads,
            seed=recipe.seed,
            **recipe.optimizer,
        )
        self.trainer.notes = self.trainer.notes or {"run": fingerprint, "step": 0, "losses": [], "epochs": []}
        rate = _RATES[recipe.optimizer["optimizer"]][is_alone]
        self.peak_rate = rate if recipe.learning_rate is None else recipe.learning_rate

    def _fingerprint(self, file: ModelFile, folder: Path) -> str:
        pictures = [(path.relative_to(folder).as_posix(), path.stat().st_size) for path in self.pictures.paths]
        return str(hasher(ascii((file.digest, pictures, self.recipe)).encode()).hexdigest())

    @property
    def step(self) -> int:
        """How many batches are done."""
        return int(self.trainer.notes["step"])

    @property
    def epochs(self) -> list[Epoch]:
        return [Epoch(**fields) for fields in self.trainer.notes["epochs"]]

    def train(self, report: Callable[[Epoch], None]) -> None:
        """To the end. Then it saves the model and its labels, and deletes the checkpoint."""
        for number in range(len(self.epochs) + 1, self.recipe.epochs + 1):
            self._epoch(number)
            losses = [loss for loss in self.trainer.notes["losses"] if loss is not None]
            if not losses:
                self.checkpoint.unlink(missing_ok=True)
                raise InputError(
                    f"no step of epoch {number} had a finite loss and gradient: try a lower --learning-rate"
                )
            epoch = Epoch(number, float(np.mean(losses)), self._accuracy(), self.steps_per_epoch - len(losses))
            self.trainer.notes |= {"losses": [], "epochs": [*self.trainer.notes["epochs"], asdict(epoch)]}
            self.trainer.save(self.checkpoint)
            report(epoch)
        saving.save(self.trainer.graph(), self.output)
        with replacing(self.labels) as file:
            lines = (" ".join(name.splitlines()) + "\n" for name in self.pictures.classes)
            file.write("".join(lines).encode(errors="replace"))
        self.checkpoint.unlink(missing_ok=True)

    def _groups(self, numbers: Array) -> list[Array]:
        return [numbers[start : start + self.batch_size] for start in range(0, len(numbers), self.batch_size)]

    def _epoch(self, number: int) -> None:
        trainer, done, saved = self.trainer, len(self.trainer.notes["losses"]), time.monotonic()
        groups = self._groups(np.random.default_rng([self.recipe.seed, number]).permutation(self.training))
        with progress(f"epoch {number} of {self.recipe.epochs}", len(groups), done=done) as advance:
            for inputs, labels in self.pictures.batches(groups[done:]):
                trainer.learning_rate, taken = self._rate(), trainer.steps
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* has changed nothing")  # the epoch's report counts them
                    loss = trainer.step(inputs, labels)
                trainer.notes["losses"].append(loss if trainer.steps > taken else None)
                trainer.notes["step"] += 1
                advance(1)
                if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                    trainer.save(self.checkpoint)
                    saved = time.monotonic()

    def _rate(self) -> float:
        """It rises in a line, and then falls to zero along a cosine."""
        done = (self.step + 0.5) / (self.steps_per_epoch * self.recipe.epochs)
        if done < _WARM_UP:
            return self.peak_rate * done / _WARM_UP
        return self.peak_rate * (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2

    def _accuracy(self) -> float | None:
        right, groups = 0, self._groups(self.held_out)
        with progress("testing", len(groups)) as advance:
            for inputs, labels in self.pictures.batches(groups):
                (scores,) = self.trainer.run(inputs).values()
                right += int((scores.reshape(len(labels), -1).argmax(1) == labels).sum())
                advance(1)
        return right / len(self.held_out) if groups else None
