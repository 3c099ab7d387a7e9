"""`strop bench`."""

import time
from typing import Any

import numpy as np

from strop.cli import options
from strop.cli.output import feeds_as_json, say, say_feeds, say_json
from strop.errors import NoWeights
from strop.inputs.feeds import completed, explaining_made_up, read_feeds
from strop.session import Session

_FEWEST_RUNS = 3


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    seconds: options.Seconds = 2.0,
    runs: options.Runs = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    backend: options.Backend = "native",
    quantize: options.Quantize = None,
    *,
    placement: options.Placement,
    preprocessing: options.Pictures,
    sizes: options.Workload,
) -> None:
    """Time a model. Inputs that are not given are made up, and so are weights that the model lacks."""
    tensors = {"INPUT": inputs, "--shape": shapes, "--signature": signature}
    language = {f"--{name}": size for name, size in sizes.items()} | {"--quantize": quantize}
    opening = {"threads": threads, "backend": backend, **placement}
    if options.is_language_model(model, tensors=tensors, language=language):
        _bench_language_model(model, sizes, seconds, runs, as_json, quantize=quantize, **opening)
        return
    start = time.perf_counter()
    try:
        session = options.open_session(model, shapes, signature, **opening)
    except NoWeights:
        graph = options.read_graph(model, shapes, signature, may_make_up_weights=True)
        session = Session(graph, cache=False, **opening)
        if not as_json:
            say(f"weights: {session.metadata['weights']}")
    open_ms = (time.perf_counter() - start) * 1e3
    feeds = completed(read_feeds(inputs or [], session.inputs, preprocessing), session.inputs)
    if not as_json:
        say_feeds(feeds)

    arrays = {name: feed.array for name, feed in feeds.items()}
    start = time.perf_counter()
    with explaining_made_up(feeds):
        session.run(arrays)
    marks = [time.perf_counter()]
    while len(marks) <= (runs or _FEWEST_RUNS) or (runs is None and marks[-1] - marks[0] < seconds):
        session.run(arrays)
        marks.append(time.perf_counter())

    fastest, median, slow = np.percentile(np.diff(marks) * 1e3, [0, 50, 90]).tolist()
    times = {"open_ms": open_ms, "first_run_ms": (marks[0] - start) * 1e3}
    times |= {"median_ms": median, "min_ms": fastest, "p90_ms": slow}
    if as_json:
        say_json({"inputs": feeds_as_json(feeds), "from_cache": session.from_cache, "runs": len(marks) - 1, **times})
        return
    origin = " from the cache" * session.from_cache
    say(f"opened{origin} in {times['open_ms']:.0f} ms; first run {times['first_run_ms']:.4g} ms")
    say(f"median {median:.4g} ms over {len(marks) - 1} runs; fastest {fastest:.4g} ms, 90% within {slow:.4g} ms")


def _bench_language_model(
    model: str, sizes: dict[str, int], seconds: float, runs: int | None, as_json: bool, **opening: Any
) -> None:
    from strop.language.checkpoint import open_checkpoint
    from strop.language.engine import Engine
    from strop.language.measuring import Workload, time_reply

    start = time.perf_counter()
    engine = Engine(open_checkpoint(model), **opening)
    open_ms = (time.perf_counter() - start) * 1e3
    time_reply(engine, Workload(1, 0))  # brings the weights into memory
    work = Workload(**sizes)
    times: list[tuple[float, float]] = []
    while len(times) < (runs or _FEWEST_RUNS) or (runs is None and np.sum(times) < seconds):
        times.append(time_reply(engine, work))

    prompt_seconds, reply_seconds = np.median(times, axis=0).tolist()
    prompt_speed = work.sequences * work.prompt_tokens / prompt_seconds
    reply_speed = work.sequences * work.reply_tokens / reply_seconds if work.reply_tokens else None
    if as_json:
        speeds = {"prompt_tokens_per_second": prompt_speed, "reply_tokens_per_second": reply_speed}
        say_json({**vars(work), "runs": len(times), "from_cache": engine.from_cache, "open_ms": open_ms, **speeds})
        return
    together = f", of {work.sequences} sequences together" * (work.sequences > 1)
    say(f"opened{' from the cache' * engine.from_cache} in {open_ms:.0f} ms; medians of {len(times)} runs{together}:")
    say(f"a prompt of {work.prompt_tokens:,} tokens at {prompt_speed:,.1f} tokens/s")
    if reply_speed:
        say(f"a reply of {work.reply_tokens:,} tokens at {reply_speed:,.1f} tokens/s")
