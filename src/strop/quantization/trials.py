"""Measures how far a graph's outputs lie from those of the float graph."""

import itertools
import math
import pickle
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np

from strop.errors import InputError
from strop.inputs.feeds import conformed
from strop.ir.graph import Graph
from strop.ir.types import F64, Array, is_float
from strop.quantization import decoders
from strop.quantization.samples import Sample
from strop.quantization.schemes import Metric
from strop.session import Session

Tensors: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Loss:
    """The mean relative error on so many samples. For a language model it is that of the logits, and there are also
    the mean Kullback-Leibler divergence of its predictions, and the perplexity before and after."""

    error: float
    samples: int
    divergence: float | None = None
    perplexity: tuple[float, float] | None = None


def relative_error(expected: Tensors, actual: Tensors) -> float:
    """That of the worst output."""
    return max(_relative_error(np.asarray(expected[name]), np.asarray(actual[name])) for name in expected)


def _relative_error(want: Array, got: Array) -> float:
    """The norm of the difference over that of the right values. For labels, the share that is wrong."""
    if want.shape != got.shape:
        return 1.0
    if not is_float(want.dtype):
        return np.count_nonzero(want != got) / max(want.size, 1)
    want, got = want.astype(F64), got.astype(F64)
    differs = (want != got) & ~(np.isnan(want) & np.isnan(got))
    error, size = np.linalg.norm(want[differs] - got[differs]), np.linalg.norm(want[np.isfinite(want)])
    return float(error / (size or 1))


class Trials:
    """Keeps the first `most` samples, or all, with their right outputs. They lie in a temporary file, not in memory."""

    def __init__(self, graph: Graph, metric: Metric | None, most: int | None) -> None:
        self._graph, self._metric, self._most = graph, metric or relative_error, most
        self._file: IO[bytes] | None = None
        self.count = 0

    def close(self) -> None:
        if self._file:
            self._file.close()

    def recording(self, samples: Iterable[Sample]) -> Generator[Sample, None, None]:
        """Passes the samples on."""
        session = None
        for sample in samples:
            if self._most is None or self.count < self._most:
                session = session or Session(self._graph, seed=0, cache=False)
                self._keep(sample.feeds, _real_outputs(session, sample.run(session)))
            yield sample

    def _keep(self, feeds: Tensors, expected: Tensors) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            pickle.dump((feeds, expected), self._file)
            self._file.flush()
        except OSError as error:
            raise InputError(f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}") from None
        self.count += 1

    def _pairs(self, session: Session, most: int | None, extras: Tensors) -> Iterator[tuple[Tensors, Tensors, Tensors]]:
        """The feeds, the right outputs and the session's, for all samples or `most` that are evenly spread."""
        assert self._file
        self._file.seek(0)
        session.reset()
        stride = math.ceil(self.count / (most or self.count))
        for given, expected in itertools.islice(map(pickle.load, [self._file] * self.count), 0, None, stride):
            feeds = {x.name: conformed((given | extras)[x.name], x, "").array for x in session.inputs}
            yield feeds, expected, _real_outputs(session, session.run(feeds))

    def errors(self, session: Session, most: int | None = None, extras: Mapping[str, Array] = {}) -> list[float]:
        """The means of the metric and of the relative error."""
        pairs = (pair for _, *pair in self._pairs(session, most, extras))
        return _means([[_as_number(self._metric(*pair)), relative_error(*pair)] for pair in pairs])

    def loss(self, quantized: Graph) -> Loss:
        errors, predictions, is_decoder = [], [], decoders.is_decoder(self._graph)
        with Session(quantized, seed=0, cache=False) as session:
            for feeds, expected, actual in self._pairs(session, None, {}):
                if is_decoder:  # its other outputs are its cache
                    expected = {"logits": expected["logits"]}
                    predictions += decoders.prediction_losses(feeds["input_ids"], expected["logits"], actual["logits"])
                errors.append([relative_error(expected, actual)])
        (error,) = _means(errors)
        if not predictions:
            return Loss(error, self.count)
        divergence, *entropies = _means(predictions)
        before, after = np.exp(np.minimum(entropies, 700)).tolist()
        return Loss(error, self.count, divergence, (before, after))


def _means(rows: list[list[float]]) -> list[float]:
    return [math.inf if math.isnan(total := sum(column)) else total / len(rows) for column in zip(*rows, strict=True)]


def _real_outputs(session: Session, outputs: Tensors) -> dict[str, Array]:
    return {x.name: x.dequantize(outputs[x.name]) if x.quantization else outputs[x.name] for x in session.outputs}


def _as_number(error: Any) -> float:
    try:
        return float(error)
    except (TypeError, ValueError):
        raise InputError(f"metric must return one number, got {type(error).__name__}") from None
