"""`strop bench`."""

import time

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
    *,
    preprocessing: options.Pictures,
) -> None:
    """Time a model. Inputs that are not given are made up, and so are weights that the model lacks."""
    start = time.perf_counter()
    try:
        session = options.open_session(model, shapes, signature, threads, backend)
    except NoWeights:
        graph = options.read_graph(model, shapes, signature, may_make_up_weights=True)
        session = Session(graph, threads=threads, backend=backend, cache=False)
        if not as_json:
            say(f"weights: {session.metadata['weights']}")
    opening = time.perf_counter() - start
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
    times = {"open_ms": opening * 1e3, "first_run_ms": (marks[0] - start) * 1e3}
    times |= {"median_ms": median, "min_ms": fastest, "p90_ms": slow}
    if as_json:
        say_json({"inputs": feeds_as_json(feeds), "from_cache": session.from_cache, "runs": len(marks) - 1, **times})
        return
    origin = " from the cache" * session.from_cache
    say(f"opened{origin} in {times['open_ms']:.0f} ms; first run {times['first_run_ms']:.4g} ms")
    say(f"median {median:.4g} ms over {len(marks) - 1} runs; fastest {fastest:.4g} ms, 90% within {slow:.4g} ms")
