"""Tries one mutant: loads it, runs it on the reference back end, and perhaps compiles it and compares the two."""

import math
import re
import resource
import signal
import sys
import time
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import strop
import strop.backends.cpu.compiler  # now, since an import that is interrupted leaves its modules broken
import strop.session.reference
from strop.files.model_file import ModelFile
from strop.formats import read
from strop.ir.types import is_float
from strop.language.architecture import Blocks
from strop.language.checkpoint import open_checkpoint
from strop.language.engine import Engine

LOAD_SECONDS, REFERENCE_SECONDS, NATIVE_SECONDS = 2, 0.2, 30  # of CPU time, since a busy machine stretches the other
LOAD_BYTES = 500 << 20
_MOST_ELEMENTS = 1 << 18  # a graph with a larger tensor is not run
_TEXT = "Why is the sky blue?<s> <think>\n\n12345 é 好🙂<|im_end|>  "


class Failure(Exception):
    """Its arguments are the kind of failure and the particulars."""


class Overdue(BaseException):
    pass


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def _within(seconds):
    """Interrupts Python code with a traceback. Native code cannot be, so the system ends the process a while later."""

    def interrupt(*_):
        raise Overdue(f"more than {seconds} s")

    signal.signal(signal.SIGPROF, interrupt)
    hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time() + seconds) + 10, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)  # again, in case a finalizer swallows the first
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def written(mutant, folder):
    for name, data in mutant.files.items():
        (folder / name).write_bytes(data)
    return folder / next(iter(mutant.files))


def attempt(mutant, folder, native):
    """How far the mutant got: "refused", "loaded", "interpreted" or "compiled". Raises a Failure."""
    stage = "load"
    try:
        with warnings.catch_warnings(action="error"):
            if mutant.is_language_model:
                stage = "language"
                return _attempt_language_model(mutant, folder, native)
            if (graph := _loaded(mutant, folder)) is None:
                return "refused"
            stage = "reference"
            try:
                with _within(REFERENCE_SECONDS):
                    feeds = _feeds(graph, mutant.inputs) if _is_small(graph) else None
                    expected = _results(graph, feeds, "reference")
            except (Overdue, MemoryError):  # a sound model may ask for any amount of work
                feeds = None
            if not native:
                return "loaded" if feeds is None else "interpreted"
            stage = "native"
            with _within(NATIVE_SECONDS):
                results = _results(graph, feeds, "native")
            if feeds is None:
                return "loaded"
            _compare(graph, results, expected)
            return "compiled"
    except Failure:
        raise
    except (Exception, Overdue) as error:
        raise Failure(f"{stage}: {type(error).__name__} in {_place(error)}", str(error)[:200]) from error


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if f"{Path(strop.__file__).parent}" in frame.filename] or frames
    return f"{'/'.join(Path(own[-1].filename).parts[-2:])}:{own[-1].lineno} {own[-1].name}"


def _loaded(mutant, folder):
    (name, data), *others = mutant.files.items()
    before, graph = peak_memory(), None
    try:
        with _within(LOAD_SECONDS):
            file = ModelFile.open(written(mutant, folder)) if others else ModelFile(name, memoryview(data))
            file.may_make_up_weights = mutant.made_up_weights
            graph = read(file)
    except strop.StropError as error:
        if error.__cause__ and not isinstance(error.__cause__, strop.StropError):  # a last resort, and not a check
            raise error.__cause__ from None
        if name not in str(error):
            raise Failure(f"load: an error without the file's name in {_place(error)}", str(error)) from error
    if (growth := peak_memory() - before) > LOAD_BYTES:
        raise Failure("load: too much memory", f"{growth >> 20} MB")
    return graph


def _attempt_language_model(mutant, folder, native):
    for stale in folder.iterdir():
        stale.unlink()
    path, before = written(mutant, folder), peak_memory()
    try:
        with _within(LOAD_SECONDS):
            checkpoint = open_checkpoint(path)
            weights, tokenizer = {} if checkpoint.export else checkpoint.weights(), checkpoint.tokenizer
            if checkpoint.export:  # only its graph shows whether the settings suit it
                Engine(checkpoint, backend="reference")
            _ = checkpoint.chat_template, checkpoint.sampling
            for text in (_TEXT, _TEXT * 200):  # a part of the vocabulary, and all of it
                tokenizer.decode([*tokenizer.encode(text, special=True), *tokenizer.stops])
    except strop.StropError as error:
        if error.__cause__ and not isinstance(error.__cause__, strop.StropError):
            raise error.__cause__ from None
        if not re.search(rf"{re.escape(folder.name)}|\.gguf|\.onnx|the model's tokenizer", str(error)):
            raise Failure(f"load: an error without the file's name in {_place(error)}", str(error)) from error
        return "refused"
    finally:
        if (growth := peak_memory() - before) > LOAD_BYTES:
            raise Failure("load: too much memory", f"{growth >> 20} MB")
    logits, tokens = [], [0, 1, 2][: checkpoint.architecture.context]
    for backend in ["reference"] + ["native"] * native:
        with _within(NATIVE_SECONDS), np.errstate(all="ignore"):
            logits.append(Engine(checkpoint, threads=1, cache=False, backend=backend).start().feed(tokens))
    # Damaged blocks have huge scales, beside which the rounding of activations is no small thing.
    if not any(isinstance(x, Blocks) for x in weights.values()) and not _close(logits[-1], logits[0], False):
        raise Failure("native: logits unlike the reference's", f"{logits[-1]!r:.300}, not {logits[0]!r:.300}")
    return "compiled" if native else "interpreted"


def _is_small(graph):
    values = [*graph.parameters, *(value for node in graph.walk() for value in node.outputs)]
    return all(math.prod(max(n, 1) if isinstance(n, int) else 3 for n in x.shape) <= _MOST_ELEMENTS for x in values)


def _feeds(graph, originals):
    rng, feeds = np.random.default_rng(0), {}
    for spec, x in zip(graph.inputs, [*originals, *[None] * len(graph.inputs)], strict=False):
        fits = isinstance(x, np.ndarray) and x.dtype == spec.dtype and x.ndim == len(spec.shape)
        if not (fits and all(isinstance(n, str) or n == m for n, m in zip(spec.shape, x.shape, strict=True))):
            shape = [3 if isinstance(n, str) else n for n in spec.shape]
            numbers = np.asarray(rng.uniform(-2, 2, shape) if is_float(spec.dtype) else rng.integers(0, 3, shape))
            x = numbers.astype(str).astype(object) if spec.dtype == object else numbers.astype(spec.dtype)
        feeds[spec.name] = x
    return feeds


def _results(graph, feeds, backend):
    """The outputs, or else the error that was raised on purpose. Without feeds, the Session is only opened."""
    try:
        with strop.Session(graph, backend=backend, threads=1, seed=0, cache=False) as session:
            timeout = None if backend == "reference" else NATIVE_SECONDS
            return None if feeds is None else list(session.run(feeds, timeout=timeout).values())
    except strop.StropError as error:
        if isinstance(error.__context__, MemoryError) and backend == "reference":
            raise error.__context__ from None
        return error


def _compare(graph, results, expected):
    operators = ", ".join(sorted({name for node in graph.walk() for name in re.findall(r"\((\w+)\)$", node.source)}))
    if isinstance(expected, Exception):  # native code need not compute, and so check, what no result depends on
        return
    if isinstance(results, Exception):
        raise Failure(f"native: {type(results).__name__}, where the reference has results ({operators})", str(results))
    for spec, got, want in zip(graph.outputs, results, expected, strict=True):
        if spec.dtype != object and not _close(got, want, spec.quantization is not None):
            raise Failure(f"native: results unlike the reference's ({operators})", f"{got!r:.300}, not {want!r:.300}")


def _close(got, want, quantized):
    """Loose, since mutants are often ill-conditioned: it looks for wrong elements, and not for lost digits."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if not (quantized or is_float(want.dtype)):
        return np.array_equal(got, want)
    with np.errstate(all="ignore"):
        got, want = got.astype(float), want.astype(float)
        sane = np.abs(want) < 1e20  # near an overflow, the order of a sum decides between infinity and NaN
        return np.all(np.abs(got - want)[sane] <= (1 if quantized else 1e-2 * np.abs(want[sane]).max(initial=0.1)))
