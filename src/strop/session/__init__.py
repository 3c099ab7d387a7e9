"""Opens a model and runs it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Never, NoReturn, Self, cast

from strop.errors import InputError, ModelError, SizesDiffer, StropError
from strop.files.model_file import ModelFile
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.runtime.cancel import Cancel
from strop.runtime.feeds import in_order
from strop.runtime.outputs import Out, by_position, fill
from strop.session import wrong_calls
from strop.session.choosing import open_model
from strop.session.devices import Placement
from strop.session.loosening import Loosener
from strop.session.opening import (
    Backend,
    Config,
    cache_folder,
    check_backend,
    check_seed,
    check_threads,
    failures_explained,
)
from strop.session.options import Options, Shapes
from strop.session.sources import source_of
from strop.session.state import SessionState

if TYPE_CHECKING:
    from strop.files.model_file import FileLike
    from strop.ir.graph import Graph
    from strop.session.specialising import Specialiser

# These are made anew where a pickle is loaded.
_NOT_PICKLED = ("_backend", "_config", "_state", "_specialises", "_loosener", "from_cache")


class Session:
    """A model, compiled for this CPU or a GPU. It may be called from many threads at once.

    `model` is a path, bytes, an open file, an onnx.ModelProto, a Graph, or "hf://owner/repo/file". `threads` defaults
    to the cores that the process may use. `shapes` fixes or changes input shapes, `outputs` names any tensors to return
    instead, and `signature` picks one of a TFLite file's. `seed` makes random operators repeatable.
    `backend="reference"` is plain NumPy. `cache` is a folder, or False for none.

    `device` is "cpu", "gpu", or "gpu:" and an adapter's number or name. On a GPU, `precision="float16"` stores the
    operands of products in 16 bits.

    A pickle holds the model, the options and the state, and is compiled for the CPU where it is loaded.
    """

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    metadata: dict[str, str]
    from_cache: bool

    def __init__(
        self,
        model: FileLike | Graph,
        *,
        threads: int | None = None,
        shapes: Shapes | None = None,
        outputs: Sequence[str] | None = None,
        signature: str | None = None,
        seed: int | None = None,
        backend: str = "native",
        cache: bool | str | os.PathLike[str] = True,
        device: str = "cpu",
        precision: str = "float32",
        **refused: Never,
    ) -> None:
        if refused:
            raise wrong_calls.unknown_option(next(iter(refused)))
        check_backend(backend)
        placement = Placement.of(device, precision, backend)
        check_threads(threads)
        check_seed(seed)
        options = Options.of(shapes, outputs, signature)
        with failures_explained():
            source = source_of(model)
        config = Config(source, options, backend == "native", threads and int(threads), cache_folder(cache), placement)
        self._open(config, seed, {}, exclusive=source is not model)

    def _open(self, config: Config, seed: int | None, variables: dict[str, Array], *, exclusive: bool = False) -> None:
        backend, self.from_cache = open_model(config, exclusive=exclusive)
        self._config: Config | None = config
        self._backend: Any = backend  # None once closed
        self._seed, self._specialises = seed, not hasattr(backend, "state")
        self._loosener = Loosener(config, (*backend.inputs, *backend.overridable))
        self.inputs, self.outputs, self.metadata = backend.inputs, backend.outputs, dict(backend.metadata)
        self._input_names, self._output_names = ([spec.name for spec in specs] for specs in (self.inputs, self.outputs))
        self._state = SessionState(seed)
        self._start(variables)

    @property
    def devices(self) -> tuple[str, ...]:
        """Where the model runs: ("gpu",), ("gpu", "cpu") or ("cpu",)."""
        devices: tuple[str, ...] = (self._backend or self._refuse()).devices
        return devices

    def run(
        self,
        feeds: Mapping[str, Any],
        *refused: Never,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """The outputs by name, in the model's order. They are the caller's, who may bring arrays for them in `out`."""
        if refused:
            raise wrong_calls.extra_arguments_of_run(self._input_names)
        if timeout is None and out is None:
            results = self._run_feeds(feeds, None, None)
            names = self._output_names
            return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results))  # noqa: B905, it is slow
        with (cancel := Cancel()).timeout(timeout):
            return self._named(feeds, out, None if timeout is None else cancel)

    async def run_async(
        self, feeds: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """`run`, in another thread. Cancelling the task stops the run."""
        import asyncio

        with (cancel := Cancel()).timeout(timeout):
            try:
                return await asyncio.to_thread(self._named, feeds, out, cancel)
            finally:
                cancel.request("the run was cancelled")

    def __call__(self, *inputs: Any) -> Any:
        """Inputs by position; gives the only output, or a tuple of them."""
        try:
            if len(inputs) != len(self._input_names):
                raise InputError(
                    f"the model takes {len(self.inputs)} inputs ({', '.join(self._input_names)}), got {len(inputs)}"
                )
            results = self._run(inputs, None)
        except InputError:
            if len(inputs) == 1 and isinstance(inputs[0], Mapping) and not self._takes_one_object():
                raise wrong_calls.named_inputs_in_call(self._input_names) from None
            raise
        return results[0] if len(results) == 1 else tuple(results)

    def _takes_one_object(self) -> bool:
        """As a model whose only input is an ONNX map does."""
        return len(self.inputs) == 1 and self.inputs[0].dtype.hasobject and not self.inputs[0].shape

    def _named(self, feeds: Mapping[str, Any], out: Any, cancel: Cancel | None) -> dict[str, Array]:
        given = None if out is None else by_position(out, self.outputs)
        results = self._run_feeds(feeds, cancel, given)
        if given:
            fill(given, results, self.outputs)
        return dict(zip(self._output_names, results, strict=False))

    def _run_feeds(self, feeds: Mapping[str, Any], cancel: Cancel | None, out: Out | None) -> list[Array]:
        try:
            inputs = in_order(feeds, self._input_names)
        except InputError:
            backend = self._backend or self._refuse()
            replaced = [x.name for x in backend.overridable if isinstance(feeds, Mapping) and x.name in feeds]
            if not replaced:
                raise
            in_order(feeds, [*self._input_names, *replaced])
            return self._run_loosened(feeds, cancel, out)
        return self._run(inputs, cancel, out)

    def _run(self, inputs: Sequence[Any], cancel: Cancel | None, out: Out | None = None) -> list[Array]:
        state = self._state  # before the back end, since `close` clears them in the other order
        backend: Backend = self._backend or self._refuse()
        try:
            if self._specialises or backend.state:
                return _run_on(state, backend, inputs, cancel, out)
            return backend.run(inputs, None, cancel, out)
        except SizesDiffer as differing:
            if not (self._config and isinstance(self._config.source, ModelFile)):
                raise
            try:
                return self._run_loosened(dict(zip(self._input_names, inputs, strict=True)), cancel, out)
            except (InputError, ModelError):
                raise differing from None  # the names were right, and they tell best what is wrong

    def _run_loosened(self, feeds: Mapping[str, Any], cancel: Cancel | None, out: Out | None) -> list[Array]:
        state = self._state
        loosener: Loosener = vars(self).get("_loosener") or self._refuse()
        return loosener.run(feeds, lambda backend, inputs: _run_on(state, backend, inputs, cancel, out))

    def _refuse(self) -> NoReturn:
        raise StropError("the session is closed")

    def _start(self, variables: dict[str, Array]) -> None:
        backend = self._backend or self._refuse()
        self._state.restart(variables, None if self._specialises else backend)

    def reset(self) -> None:
        """Puts the model's variables and its random numbers back to their start."""
        self._start({})

    def clone(self) -> Self:
        """A session that shares this one's code and weights, with fresh state of its own."""
        return self._duplicate({})

    def with_signature(self, signature: str, *, shapes: Shapes | None = None) -> Self:
        """A session for another signature of the same TFLite file. The two share their variables and their weights."""
        config = self._config or self._refuse()
        other = object.__new__(type(self))
        other._open(replace(config, options=Options.of(shapes, None, signature)), self._seed, {})
        other._state = self._state
        return other

    def _duplicate(self, variables: dict[str, Array]) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), metadata=dict(self.metadata))
        duplicate._state = SessionState(self._seed)
        duplicate._start(variables)
        return duplicate

    def close(self) -> None:
        """Frees the model's memory and threads, as far as clones do not use them. A run in progress goes on."""
        self._backend = self._config = None
        vars(self).pop("_loosener", None)
        self._state = SessionState(None)

    def __copy__(self) -> Self:
        return self._duplicate(self._state.variables())

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()  # what the two share never changes

    def __getstate__(self) -> tuple[Config, int | None, dict[str, Array], dict[str, Any]]:
        state, config, backend = self._state, self._config, self._backend
        if config is None or backend is None:
            self._refuse()
        # The metadata, and what a subclass has added.
        others = {name: x for name, x in vars(self).items() if name not in _NOT_PICKLED}
        return config.portable(backend), self._seed, state.variables(), others

    def __setstate__(self, pickled: tuple[Config, int | None, dict[str, Array], dict[str, Any]]) -> None:
        self._open(*pickled[:3])
        vars(self).update(pickled[3])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {list(self.inputs)} -> {list(self.outputs)}>"


def _run_on(
    state: SessionState, backend: Backend | Specialiser, inputs: Sequence[Any], cancel: Cancel | None, out: Out | None
) -> list[Array]:
    if not hasattr(backend, "state"):  # `out` is filled afterwards, since a wrong case has other shapes
        return backend.run(inputs, lambda case: _run_on(state, case, inputs, cancel, None))
    backend = cast(Backend, backend)
    return state.run(backend, inputs, cancel, out) if backend.state else backend.run(inputs, None, cancel, out)


def open_graph(model: object, shapes: Shapes | None, signature: str | None) -> Graph:
    """The graph that a Session would run."""
    return Options.of(shapes, None, signature).graph(source_of(model))
