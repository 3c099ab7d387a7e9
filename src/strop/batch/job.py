"""One job from start to end: what to read, how to run it, and what is left to do."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from strop.batch import cluster
from strop.batch.chunks import Failure, Inputs, Results, unused
from strop.batch.columns import Column
from strop.batch.decoding import Decoder
from strop.batch.files import Files, find
from strop.batch.model import Model, Plan, Shapes
from strop.batch.store import Store, is_output
from strop.batch.tables import Tables, tables_among
from strop.batch.worker import Worker
from strop.errors import InputError
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.session import Session
from strop.tools.feeds import read_feeds
from strop.tools.preprocessing import Preprocessing

_SAMPLES, _MOST_TRIED = 5, 256
_CHUNK_ROWS, _CHUNK_RESULT_BYTES, _GUESSED_SIZE = 512, 32 << 20, 256


class Watcher(Protocol):
    def begin(self, plan: Plan, total: int, done: int) -> None: ...
    def advance(self, rows: int, failures: Sequence[Failure]) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """The fields are the options of `strop batch`."""

    model: str
    inputs: Path
    output: Path
    shapes: Shapes
    signature: str | None
    preprocessing: Preprocessing
    constants: Sequence[str]
    columns: Sequence[str]
    keep: Sequence[str] | None
    dequantize: bool
    overwrite: bool
    batch_size: int | None
    threads: int | None
    backend: str
    ray: str | None

    def run(self, watcher: Watcher) -> None:
        model = Model(self.model, self.shapes, self.signature)
        constants = {name: x.array for name, x in read_feeds(self.constants, model.inputs, self.preprocessing).items()}
        decoder = Decoder(model.inputs, constants, self.preprocessing)
        inputs = self._open_inputs(decoder.names, [spec.name for spec in model.outputs])
        plan = model.plan(list(itertools.islice(_samples(inputs, decoder), _SAMPLES)), self.batch_size)
        columns = tuple(map(partial(Column, dequantize=self.dequantize), model.outputs, plan.outputs))
        schema = inputs.schema
        for column in columns:
            schema = schema.append(pa.field(unused(column.spec.name, schema.names, "output_"), column.type))
        identity = {"model": model.digest, "options": self._options(constants) | inputs.options}
        del model  # its graph holds a copy of the weights

        with Store(self.output, identity, schema) as store:
            done = store.resume(inputs, self.overwrite)
            finished = sum(int(rows.sum()) for rows in done.values())
            if finished == inputs.count:
                watcher.begin(plan, inputs.count, finished)
            else:
                with ExitStack() as cleanup:
                    session = cleanup.enter_context(self._session(plan))
                    worker = Worker(session, decoder, plan, columns, schema, self.batch_size)
                    rows = self._chunk_rows(plan, session.outputs)
                    stream: Iterator[Results]
                    if self.ray is None:
                        stream = itertools.chain.from_iterable(map(worker.process, inputs.chunks(done, rows)))
                    else:
                        ray = cleanup.enter_context(cluster.connected(self.ray, self.threads or 1))
                        share = (inputs.count - finished) // (8 * ray.workers) + 1  # so that all end at about one time
                        stream = ray.process(worker, inputs.chunks(done, min(rows, max(share, plan.size or 1))))
                    watcher.begin(plan, inputs.count, finished)
                    for results in stream:
                        store.add(results)
                        watcher.advance(len(results.table), results.failures)
            store.finish()

    def _open_inputs(self, inputs: list[str], outputs: list[str]) -> Inputs:
        if not (sources := find(self.inputs, partial(is_output, self.output))):
            raise InputError(f"{self.inputs}: the folder holds no inputs")
        if tables := tables_among(sources):
            return Tables(tables, inputs, outputs, dict(_column(text, inputs) for text in self.columns), self.keep)
        if self.columns or self.keep:
            raise InputError(f"--column and --keep are for Parquet, which {self.inputs} is not")
        return Files(sources)

    def _options(self, constants: Mapping[str, Array]) -> dict[str, Any]:
        """Those that decide the results. Defaults are left out, so that a release with more options can resume."""
        defaults = asdict(Preprocessing())
        pictures = {name: x for name, x in asdict(self.preprocessing).items() if x != defaults[name]}
        values = {name: hashlib.sha256(repr(x.tolist()).encode()).hexdigest() for name, x in constants.items()}
        others = {"shape": self.shapes, "signature": self.signature, "set": values, "dequantize": self.dequantize}
        return {name.replace("_", "-"): x for name, x in pictures.items()} | {k: x for k, x in others.items() if x}

    def _session(self, plan: Plan) -> Session:
        threads = self.threads or (None if self.ray is None else 1)
        return Session(
            self.model, shapes=plan.shapes, signature=self.signature, threads=threads, backend=self.backend, seed=0
        )

    def _chunk_rows(self, plan: Plan, outputs: Sequence[Spec]) -> int:
        """Whole batches, and few enough that their results fit in memory."""
        size, batch = 1, plan.size or self.batch_size or 1
        for spec, axis in zip(outputs, plan.outputs, strict=True):
            elements = 1
            for at, length in enumerate(spec.shape or ()):
                elements *= 1 if at == axis else length if isinstance(length, int) else _GUESSED_SIZE
            size += elements * spec.dtype.itemsize
        return max(min(_CHUNK_RESULT_BYTES // size, _CHUNK_ROWS) // batch, 1) * batch


def _samples(inputs: Inputs, decoder: Decoder) -> Iterator[dict[str, Array]]:
    items = (item for chunk in inputs.chunks({}, _SAMPLES) for item in chunk.items)
    for item in itertools.islice(items, _MOST_TRIED):
        with suppress(InputError):
            yield decoder.feeds(item)


def _column(text: str, inputs: list[str]) -> tuple[str, str]:
    if names := [name for name in inputs if text.startswith(f"{name}=")]:
        return (name := max(names, key=len)), text[len(name) + 1 :]
    if len(inputs) > 1:
        raise InputError(f"write --column NAME=COLUMN, with one of: {', '.join(inputs)}")
    return inputs[0], text
