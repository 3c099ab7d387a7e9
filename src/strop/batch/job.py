"""One job from start to end: what to read, how to run it, and what is left to do."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from strop.batch import cluster
from strop.batch.chunks import Done, Failure, Inputs, Results, unused
from strop.batch.columns import Column
from strop.batch.decoding import Decoder
from strop.batch.files import Files, find
from strop.batch.model import Model, Plan
from strop.batch.store import Store, is_output
from strop.batch.tables import Tables, tables_among
from strop.batch.worker import Method, Worker
from strop.errors import InputError
from strop.files.model_file import ModelFile
from strop.inputs.feeds import Feed, read_feeds, split_name
from strop.inputs.preprocessing import Preprocessing
from strop.inputs.streaming import parse_carries
from strop.inputs.waveforms import Waveform, stated_rate
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.session import Session
from strop.session.options import Shapes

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
    waveform: Waveform
    carries: Sequence[str]
    constants: Sequence[str]
    columns: Sequence[str]
    keep: Sequence[str] | None
    dequantize: bool
    overwrite: bool
    batch_size: int | None
    threads: int | None
    backend: str
    device: str
    precision: str
    ray: str | None

    def run(self, watcher: Watcher) -> None:
        file = ModelFile.open(self.model)  # once, so that the digest in the parts is that of the model that runs
        inputs, method, identity = self._prepare(file)
        with Store(self.output, identity, method.schema) as store, ExitStack() as cleanup:
            done = store.resume(inputs, self.overwrite)
            finished = sum(int(rows.sum()) for rows in done.values())
            stream = self._start(file, method, inputs, done, inputs.count - finished, cleanup)
            watcher.begin(method.plan, inputs.count, finished)
            for results in stream:
                store.add(results)
                watcher.advance(len(results.table), results.failures)
            store.finish()

    def _prepare(self, file: ModelFile) -> tuple[Inputs, Method, dict[str, Any]]:
        """The last is what a job must share with this one to resume it."""
        model = Model(file, self.shapes, self.signature)
        carries = parse_carries(self.carries, model.inputs, model.outputs)
        waveform = replace(self.waveform, rate=self.waveform.rate or stated_rate(model.metadata))
        constants = read_feeds(self.constants, model.inputs, self.preprocessing, waveform)
        carried = {spec.name for spec in carries.values()}
        decoder = Decoder([x for x in model.inputs if x.name not in carried], constants, self.preprocessing, waveform)
        inputs = self._open_inputs(decoder.names, [spec.name for spec in model.outputs])
        if waveform.window:
            outputs = [x if x.name in carries else _stacked(x) for x in model.outputs]
            plan = Plan(self.shapes, {}, (None,) * len(outputs))
        else:
            outputs = list(model.outputs)
            plan = model.plan(list(itertools.islice(_samples(inputs, decoder), _SAMPLES)), self.batch_size)
        columns = tuple(map(partial(Column, dequantize=self.dequantize), outputs, plan.outputs))
        schema = inputs.schema
        for column in columns:
            schema = schema.append(pa.field(unused(column.spec.name, schema.names, "output_"), column.type))
        method = Method(decoder, plan, columns, schema, self.batch_size, carries if waveform.window else None)
        return inputs, method, {"model": model.digest, "options": self._options(constants) | inputs.options}

    def _start(
        self, file: ModelFile, method: Method, inputs: Inputs, done: Done, left: int, cleanup: ExitStack
    ) -> Iterator[Results]:
        if not left:
            return iter(())
        worker, rows = Worker(cleanup.enter_context(self._session(file, method.plan)), method), _chunk_rows(method)
        if self.ray is None:
            return itertools.chain.from_iterable(map(worker.process, inputs.chunks(done, rows)))
        ray = cleanup.enter_context(cluster.connected(self.ray, self.threads or 1))
        share = max(left // (8 * ray.workers), method.plan.size or 1)  # so that all workers end at about one time
        return ray.process(worker, inputs.chunks(done, min(rows, share)))

    def _open_inputs(self, inputs: list[str], outputs: list[str]) -> Inputs:
        if not (sources := find(self.inputs, partial(is_output, self.output))):
            raise InputError(f"{self.inputs}: the folder holds no inputs")
        if tables := tables_among(sources):
            return Tables(tables, inputs, outputs, dict(_column(text, inputs) for text in self.columns), self.keep)
        if self.columns or self.keep:
            raise InputError(f"--column and --keep are for Parquet, which {self.inputs} is not")
        return Files(sources)

    def _options(self, constants: Mapping[str, Feed]) -> dict[str, Any]:
        """Those that decide the results. Defaults are left out, so that a release with more options can resume."""
        defaults = asdict(Preprocessing())
        options = {name.replace("_", "-"): x for name, x in asdict(self.preprocessing).items() if x != defaults[name]}
        options |= {"sample-rate": self.waveform.rate, "window": self.waveform.window, "hop": self.waveform.hop}
        options |= {"carry": sorted(self.carries), "shape": self.shapes, "signature": self.signature}
        options["precision"] = None if self.precision == "float32" else self.precision
        values = {name: hashlib.sha256(repr(x.array.tolist()).encode()).hexdigest() for name, x in constants.items()}
        return {name: x for name, x in (options | {"set": values, "dequantize": self.dequantize}).items() if x}

    def _session(self, file: ModelFile, plan: Plan) -> Session:
        threads = self.threads or (None if self.ray is None else 1)
        opening: dict[str, Any] = {"backend": self.backend, "device": self.device, "precision": self.precision}
        return Session(file, shapes=plan.shapes, signature=self.signature, threads=threads, seed=0, **opening)


def _stacked(spec: Spec) -> Spec:
    return spec if spec.shape is None else replace(spec, shape=("windows", *spec.shape))


def _chunk_rows(method: Method) -> int:
    """Whole batches, and few enough that their results fit in memory."""
    size, batch = 1, method.plan.size or method.batch_size or 1
    for column in method.columns:
        shape = [x for axis, x in enumerate(column.spec.shape or ()) if axis != column.axis]
        size += column.spec.dtype.itemsize * math.prod(x if isinstance(x, int) else _GUESSED_SIZE for x in shape)
    return max(min(_CHUNK_RESULT_BYTES // size, _CHUNK_ROWS) // batch, 1) * batch


def _samples(inputs: Inputs, decoder: Decoder) -> Iterator[dict[str, Array]]:
    items = (item for chunk in inputs.chunks({}, _SAMPLES) for item in chunk.items)
    for item in itertools.islice(items, _MOST_TRIED):
        with suppress(InputError):
            yield decoder.arrays(item)


def _column(text: str, inputs: list[str]) -> tuple[str, str]:
    if named := split_name(text, inputs):
        return named
    if len(inputs) > 1:
        raise InputError(f"write --column NAME=COLUMN, with one of: {', '.join(inputs)}")
    return inputs[0], text
