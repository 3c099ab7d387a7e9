"""`strop run`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from strop.analysis.outputs import by_window, summarize
from strop.cli import options
from strop.cli.output import feeds_as_json, say, say_feeds, say_json, say_table
from strop.errors import InputError
from strop.inputs.arrays import as_arrays, check_destination, save_arrays
from strop.inputs.feeds import Feed, read_feeds
from strop.inputs.labels import Labels
from strop.inputs.streaming import parse_carries, run_windows
from strop.inputs.waveforms import stated_rate
from strop.ir.types import Array, show_shape
from strop.session import Session


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, as text, CSV, JSON or YAML.")
    ] = None,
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
    placement: options.Placement,
    preprocessing: options.Pictures,
    waveform: options.Sound,
    carries: options.Carries = None,
) -> None:
    """Run a model once, and show its top classes or a summary of each output."""
    options.check_carries(carries, waveform)
    names = Labels.read(labels) if labels else None
    session = options.open_session(model, shapes, signature, threads=threads, backend=backend, **placement)
    if output:
        check_destination(output, len(session.outputs))
    carried = parse_carries(carries or [], session.inputs, session.outputs)
    waveform = replace(waveform, rate=waveform.rate or stated_rate(session.metadata))
    feeds = read_feeds(inputs or [], session.inputs, preprocessing, waveform)
    if not as_json:
        say_feeds(feeds)  # first, since it often explains an error
    results = run_windows(session, feeds, carried) if waveform.window else _run_once(session, feeds)
    if output:
        save_arrays(output, results)
    summaries = summarize(session.outputs, results, names, top)
    if waveform.window:
        seconds = (waveform.hop or waveform.window) / max(feed.sample_rate or 0 for feed in feeds.values())
        for spec, summary in zip(session.outputs, summaries, strict=True):
            if spec.name not in carried and not (names and "top" in summary):
                summary.pop("top", None)
                summary |= by_window(spec, results[spec.name], seconds)
    if as_json:
        say_json({"inputs": feeds_as_json(feeds), "outputs": summaries})
        return
    for summary in summaries:
        _say_output(summary)
    if output:
        say(f"saved {output}")


def _run_once(session: Session, feeds: Mapping[str, Feed]) -> dict[str, Array]:
    try:
        return as_arrays(session.run({name: feed.array for name, feed in feeds.items()}))
    except InputError as error:
        if not any(feed.sample_rate for feed in feeds.values()):
            raise
        raise InputError(
            f"{error}. If the model takes sound in pieces, give --window, and --carry for its state"
        ) from None


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _say_output(summary: dict[str, Any]) -> None:
    facts = [f"{key} {_shown(summary[key])}" for key in ("min", "max", "mean") if key in summary]
    facts += map(_shown, summary.get("values", [*summary["first"], "..."] if "first" in summary else []))
    title = f"{summary['name']}: {summary['dtype']}{show_shape(summary['shape'])}  {', '.join(facts)}".rstrip()
    if "windows" in summary:
        say_table(title, ([f"{x['start']:.3f} s", *map(_shown, x["values"])] for x in summary["windows"]))
        return
    rows = summary.get("top", [])
    if len(rows) != 1:
        say(title)
    for item, row in enumerate(rows):
        classes = [(_shown(x["score"]), f"#{x['index']}", x["label"] or "") for x in row]
        say_table(title if len(rows) == 1 else f"item {item}", classes)
