"""`strop convert`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from strop.cli import options
from strop.cli.output import feeds_as_json, say, say_feeds, say_json, say_table
from strop.errors import InputError, StropError
from strop.ir.spec import Spec
from strop.ir.types import OBJECT, Array
from strop.locations import locate
from strop.session import Session
from strop.tools.feeds import completed, read_feeds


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
    from strop import formats, saving
    from strop.formats.files import ModelFile

    saving.check_destination(output)
    file = ModelFile.open(locate(model))
    graph = formats.read(file, shapes=options.parse_shapes(shapes, model, signature), signature=signature)
    feeds, expected = {}, {}
    if check:  # first, so that a mistake in the inputs writes nothing
        given = read_feeds(inputs or [], graph.inputs, preprocessing)
        feeds = completed(given, graph.inputs)
        arrays = {name: feed.array for name, feed in feeds.items()}
        try:
            expected = Session(graph, backend=backend, seed=0).run(arrays)
        except InputError as error:
            if len(given) == len(feeds):
                raise
            raise InputError(f"{error}. Made-up inputs do not suit the model: give some, or --no-check") from None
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
    """In real numbers. Equal infinities and NaNs agree; another shape or a lone NaN is infinitely far."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return {"name": spec.name, "difference": np.inf, "largest": np.nan}
    if want.dtype == OBJECT:
        want, got = np.zeros(want.shape), np.asarray(want != got)
    want, got = ((spec.dequantize(x) if spec.quantization else x).astype(np.float64) for x in (want, got))
    with np.errstate(invalid="ignore"):
        gaps = np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0, np.abs(want - got))
    difference = np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return {"name": spec.name, "difference": float(difference), "largest": float(largest)}
