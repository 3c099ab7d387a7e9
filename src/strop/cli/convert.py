"""`strop convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from strop.cli import options
from strop.cli.output import feeds_as_json, say, say_feeds, say_json, say_table
from strop.errors import StropError
from strop.inputs.feeds import completed, explaining_made_up, read_feeds
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.session import Session


def convert(
    model: options.Model,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="A .onnx, .tflite or .circle file.")],
    inputs: options.Inputs = None,
    check: Annotated[bool, typer.Option(help="Run both models, on the inputs given or else on seeded ones.")] = True,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    backend: options.Backend = "native",
    *,
    preprocessing: options.Pictures,
) -> None:
    """Write a model in another format, and show how far its outputs lie from the original's."""
    from strop.formats import saving

    saving.check_destination(output)
    graph = options.read_graph(model, shapes, signature)
    feeds, expected = {}, {}
    if check:  # first, so that a mistake in the inputs writes nothing
        feeds = completed(read_feeds(inputs or [], graph.inputs, preprocessing), graph.inputs)
        arrays = {name: feed.array for name, feed in feeds.items()}
        with explaining_made_up(feeds, "give some, or --no-check"):
            expected = Session(graph, backend=backend, seed=0, cache=False).run(arrays)
    saving.save(graph, output)
    rows = []
    if check:
        try:
            results = Session(output, backend=backend, seed=0, cache=False).run(arrays)
            rows = [_compared(spec, expected[spec.name], results[spec.name]) for spec in graph.outputs]
        except StropError as error:
            raise StropError(f"{output} was written, but fails the check: {error}") from None
    largest = max((row["difference"] for row in rows), default=None)
    if as_json:
        say_json({"path": str(output), "inputs": feeds_as_json(feeds), "outputs": rows, "largest_difference": largest})
        return
    say(f"saved {output}")
    say_feeds(feeds)
    say_table(
        "outputs", ((x["name"], f"differs by {x['difference']:.3g}", f"reaches {x['largest']:.3g}") for x in rows)
    )
    if largest is not None:
        random = any(variable.initial is None for variable in graph.variables)
        say(f"largest difference: {largest:.3g}" + " (the model draws random numbers)" * random)


def _compared(spec: Spec, want: Array, got: Array) -> dict[str, Any]:
    from strop.analysis.comparing.measures import measure, real

    gap = measure(real(spec, want), real(spec, got))
    return {"name": spec.name, "difference": gap.largest_error, "largest": gap.peak}
