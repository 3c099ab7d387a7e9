"""The Trainer: it holds the weights and the optimizer's state, and compiles each program when it is first needed."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from strop.errors import InputError, StropError
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Graph, random_key
from strop.ir.shapes import bind_shapes
from strop.ir.spec import Spec
from strop.ir.types import F32, I64, Array
from strop.runtime.feeds import as_array, as_input, in_order
from strop.runtime.threads import ForkSafeLock
from strop.runtime.variables import Variable, Variables
from strop.session.opening import Backend, Config, cache_folder, check_backend, check_seed, check_threads
from strop.session.options import Options, Shapes
from strop.session.sources import GraphSource
from strop.training import graphs
from strop.training.checkpoints import Checkpoint
from strop.training.exporting import library_graphs
from strop.training.graphs import STEPS, variable_name
from strop.training.losses import Loss, Target, check_loss
from strop.training.model import Source, TrainableModel
from strop.training.optimizers import Optimizer, checked_number

if TYPE_CHECKING:
    from strop.aot import Exported
    from strop.files.model_file import FileLike

_WORTH_COLLECTING = 1 << 24  # bytes


class Trainer:
    """Trains a model in any format that a Session takes. docs/training.md describes the arguments.

    `parameters` has patterns such as "fc*" for the weights to train, by default all. `loss` is "mse", "cross_entropy",
    "binary_cross_entropy" or a function of the builder, the output and the target. `optimizer` is "sgd", "adam" or
    "adamw". `checkpoint` is a file from `save` to go on from. Calls from several threads take turns.
    """

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    parameters: tuple[Spec, ...]

    def __init__(
        self,
        model: FileLike | Graph | Source,
        *,
        parameters: Sequence[str] | None = None,
        loss: Loss = "cross_entropy",
        optimizer: str = "adamw",
        learning_rate: float = 1e-3,
        rate_factors: Mapping[str, float] | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        betas: tuple[float, float] | None = None,
        epsilon: float | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        shapes: Shapes | None = None,
        signature: str | None = None,
        seed: int | None = None,
        backend: str = "native",
        cache: bool | str | os.PathLike[str] = True,
    ) -> None:
        check_backend(backend)
        check_seed(seed)
        check_threads(threads)
        check_loss(loss)
        self._loss, self._native, self._threads = loss, backend == "native", threads and int(threads)
        self._cache = cache_folder(cache)
        self._optimizer = Optimizer.of(
            optimizer, momentum=momentum, weight_decay=weight_decay, betas=betas, epsilon=epsilon
        )
        self.learning_rate = self._first_rate = checked_number(learning_rate, "the learning rate")
        self._programs: dict[Hashable, tuple[Backend, Variables]] = {}
        self._mutex = ForkSafeLock()
        self.notes: dict[str, Any] = {}  # the caller's own, which a checkpoint keeps
        patterns = [parameters] if isinstance(parameters, str) else parameters
        self._open(Source.of(model, shapes, signature, frees_batch=not shapes), patterns, seed)
        self._optimizer = self._optimizer.with_rate_factors(rate_factors or {}, self._names)
        if checkpoint is not None:
            self._restore(Checkpoint.read(checkpoint), os.fspath(checkpoint))
        self._free_graphs()

    def _open(self, source: Source, patterns: Sequence[str] | None, seed: int | None) -> None:
        model, weights = TrainableModel.of(source, patterns)
        self._model, self._names = model, list(weights)
        self.inputs, self.outputs = model.graph.inputs[: len(model.inputs)], model.graph.outputs
        self.parameters = model.graph.inputs[len(model.inputs) :]
        start = {v.name: random_key(seed) if v.initial is None else v.initial for v in model.graph.variables}
        self._variables = {name: Variable(array) for name, array in {**start, STEPS: np.zeros((), I64)}.items()}
        self._owners: dict[str, str] = {}  # for each variable that has a parameter's layout, that parameter
        for name, x in model.parameters.items():
            held = model.held(name, weights[name]).astype(x.dtype, copy=False)
            for moment in (None, *self._optimizer.moments):
                key = variable_name(name, moment)
                self._variables[key] = Variable(np.broadcast_to(held.dtype.type(0), held.shape) if moment else held)
                self._owners[key] = name

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return int(self._variables[STEPS].array)

    def step(self, feeds: Any, targets: Any) -> float:
        """Updates the parameters on one batch, and gives its loss as it was before.

        If the loss or a gradient is not finite, nothing changes, and a RuntimeWarning says so.
        """
        rate = np.array(checked_number(self.learning_rate, "the learning rate"), F32)
        loss, taken = self._call("step", feeds, targets, self._step_graph, rate).values()
        if not taken:
            cause = "a gradient is not finite" if np.isfinite(loss) else f"the loss is {loss}"
            warnings.warn(f"{cause}, so this step has changed nothing", RuntimeWarning, stacklevel=2)
        return float(loss)

    def gradients(self, feeds: Any, targets: Any) -> dict[str, Array]:
        """The gradient of the loss for each parameter, by the file's names and in its layouts. It changes nothing."""
        found = self._call("gradients", feeds, targets, lambda *x: graphs.without_changes(self._gradient_graph(*x)))
        gradients = {}
        for name in self._names:
            key = variable_name(name)
            held = found.pop(key) if key in found else np.zeros_like(self._variables[key].array)
            gradients[name] = np.asarray(self._model.as_in_file(name, held), order="C")
        return gradients

    def run(self, feeds: Any) -> dict[str, Array]:
        """The model's outputs with the weights as they are now. It changes nothing."""
        return self._call("run", feeds, None, lambda x, _: graphs.without_changes(graphs.forward_graph(x, self._names)))

    def weights(self) -> dict[str, Array]:
        """A copy of each parameter, by the file's names and in its layouts."""
        with self._mutex.lock:
            return {name: self._as_in_file(variable_name(name)).copy() for name in self._names}

    def graph(self) -> Graph:
        """The model with the weights as they are now, for `strop.save`, a Session or the quantizer."""
        state = {v.name: self._variables[v.name].array.copy() for v in self._model.graph.variables}
        return self._model.with_weights(self.weights(), state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint in the safetensors format, whole or not at all."""
        rate = checked_number(self.learning_rate, "the learning rate")
        settings = {"optimizer": self._optimizer.name, "first_learning_rate": self._first_rate, "learning_rate": rate}
        with self._mutex.lock:
            Checkpoint({key: self._as_in_file(key) for key in self._variables}, settings, self.notes).write(path)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        target: str = "aarch64-linux",
        name: str = "net",
        cpu: str | None = None,
        shared: bool = False,
    ) -> Exported:
        """As `strop.export`, with a training step too, which goes on from where this Trainer is."""
        from strop.aot import write_library

        with self._mutex.lock:
            state = {key: variable.array for key, variable in self._variables.items()}
            both = partial(library_graphs, self._model, state, self._loss, self._optimizer)
            return write_library(both, folder, target=target, name=name, cpu=cpu, shared=shared)

    def _restore(self, checkpoint: Checkpoint, name: str) -> None:
        tensors, settings = checkpoint.tensors, checkpoint.settings
        if settings.get("optimizer") != self._optimizer.name:
            raise InputError(
                f"{name} was saved with the optimizer {settings.get('optimizer')!r}, and not {self._optimizer.name!r}"
            )
        if odd := sorted(tensors.keys() ^ self._variables.keys()):
            has = "has" if odd[-1] in tensors else "lacks"
            raise InputError(
                f"{name} {has} {odd[-1]!r}: give the model, the parameters and the momentum that it was saved with"
            )
        for key, saved in tensors.items():
            room = self._as_in_file(key)
            if (saved.dtype, saved.shape) != (room.dtype, room.shape):
                kinds = [f"{x.dtype.name}{list(x.shape)}" for x in (saved, room)]
                raise InputError(f"{name} is of another model: {key!r} is {kinds[0]} there, and {kinds[1]} here")
            room[...] = saved
        self.notes = dict(checkpoint.notes)
        if settings.get("first_learning_rate") == self._first_rate:  # else the caller wants another rate from now on
            self.learning_rate = checked_number(settings.get("learning_rate"), f"the learning rate in {name}")

    def _as_in_file(self, key: str) -> Array:
        """A view of a variable."""
        array = self._variables[key].array
        return self._model.as_in_file(self._owners[key], array) if key in self._owners else array

    def _gradient_graph(self, model: Graph, targets: Sequence[Target]) -> Graph:
        return graphs.gradient_graph(model, self._names, self._loss, targets)

    def _step_graph(self, model: Graph, targets: Sequence[Target]) -> Graph:
        return graphs.step_graph(self._gradient_graph(model, targets), self._names, self._optimizer)

    def _call(
        self, kind: str, feeds: Any, targets: Any, build: Callable[[Graph, Sequence[Target]], Graph], *extras: Array
    ) -> dict[str, Array]:
        inputs = self._inputs(feeds)
        wanted = {} if kind == "run" else _targets(targets)
        described = [Target(output, x.dtype, x.shape) for output, x in wanted.items()]
        key = (kind, *((output, x.dtype.kind, x.ndim) for output, x in wanted.items()))
        with self._mutex.lock:
            if key not in self._programs:
                self._programs[key] = self._compiled(build(self._model.for_training(self._typical(inputs)), described))
                self._free_graphs()
            backend, variables = self._programs[key]
            specs = backend.inputs[len(inputs) :]
            converted = [x.astype(spec.dtype, copy=False) for x, spec in zip(wanted.values(), specs, strict=False)]
            results = backend.run([*inputs, *converted, *extras], variables)
        return {spec.name: x for spec, x in zip(backend.outputs, results, strict=True)}

    def _inputs(self, feeds: Any) -> list[Any]:
        inputs = self._model.inputs
        is_bare = len(inputs) == 1 and not isinstance(feeds, Mapping)
        given = [feeds] if is_bare else in_order(feeds, [x.name for x in inputs])
        return [as_input(x.name, x.type, array) for x, array in zip(inputs, given, strict=True)]

    def _typical(self, inputs: Sequence[Array]) -> dict[Symbol, Dim]:
        """Sizes that still vary, but that the cost models take to be those of the first batch."""
        sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(self._model.inputs, inputs, strict=True))
        return {s: Symbol(s.name, s.low, s.high, max(size, 1)).dim for s, size in sizes.items()}

    def _compiled(self, graph: Graph) -> tuple[Backend, Variables]:
        backend, _ = Config(GraphSource(graph), Options(), self._native, self._threads, self._cache).open()
        return backend, Variables(backend.state, self._variables, None)

    def _free_graphs(self) -> None:
        """They have cycles, and their constants may keep the file's bytes in memory."""
        if sum(variable.array.nbytes for variable in self._variables.values()) > _WORTH_COLLECTING:
            gc.collect()

    def __reduce__(self) -> NoReturn:
        raise StropError("a Trainer cannot be copied or pickled: `save` a checkpoint, and open another from that")

    def __repr__(self) -> str:
        return f"<Trainer of {len(self.parameters)} parameters, after {self.steps} steps>"


def _targets(targets: Any) -> dict[str | None, Array]:
    """By output, or under None for a bare array."""
    named = dict(targets) if isinstance(targets, Mapping) else {None: targets}
    arrays = {output: as_array("target", x) for output, x in named.items()}
    if not arrays or any(x.dtype.kind not in "biufV" for x in arrays.values()):
        raise InputError("targets must be an array of numbers, or a dict of them by output")
    return {output: x.astype(I64) if x.dtype.kind in "iu" else x for output, x in arrays.items()}
