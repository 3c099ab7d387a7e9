"""`strop run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from strop.cli import options
from strop.cli.output import feeds_as_json, say, say_feeds, say_json, say_table
from strop.ir.types import show_shape
from strop.tools.arrays import check_destination, save_arrays
from strop.tools.feeds import read_feeds
from strop.tools.labels import Labels
from strop.tools.results import as_arrays, summarize


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    labels: Annotated[Path | None, typer.Option(metavar="FILE", help="Class names, as text or JSON.")] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs, as .npz or .npy.")
    ] = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    backend: options.Backend = "native",
    *,
    preprocessing: options.Pictures,
) -> None:
    """Run a model once, and show its top classes or a summary of each output."""
    names = Labels.read(labels) if labels else None
    session = options.open_session(model, shapes, signature, threads, backend)
    if output:
        check_destination(output, len(session.outputs))
    feeds = read_feeds(inputs or [], session.inputs, preprocessing)
    if not as_json:
        say_feeds(feeds)  # first, since it often explains an error
    results = as_arrays(session.run({name: feed.array for name, feed in feeds.items()}))
    if output:
        save_arrays(output, results)
    summaries = summarize(session.outputs, results, names, top)
    if as_json:
        say_json({"inputs": feeds_as_json(feeds), "outputs": summaries})
        return
    for summary in summaries:
        _say_output(summary)
    if output:
        say(f"saved {output}")


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _say_output(summary: dict[str, Any]) -> None:
    facts = [f"{key} {_shown(summary[key])}" for key in ("min", "max", "mean") if key in summary]
    facts += map(_shown, summary.get("values", [*summary["first"], "..."] if "first" in summary else []))
    title = f"{summary['name']}: {summary['dtype']}{show_shape(summary['shape'])}  {', '.join(facts)}".rstrip()
    rows = summary.get("top", [])
    if len(rows) != 1:
        say(title)
    for item, row in enumerate(rows):
        classes = [(_shown(x["score"]), f"#{x['index']}", x["label"] or "") for x in row]
        say_table(title if len(rows) == 1 else f"item {item}", classes)
