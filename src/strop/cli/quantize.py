"""`strop quantize`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from strop.cli import options
from strop.cli.output import say, say_json, say_table
from strop.quantization.schemes import DEFAULT_PERCENTILE, Calibration, Options, Scheme

_CHECKED_SAMPLES = 16


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .onnx, .tflite or .circle file.")],
    data: Annotated[Path | None, typer.Option(help="Real inputs: a folder of pictures or arrays, or an .npz.")] = None,
    scheme: Annotated[Scheme, typer.Option(help="The last three need no data.")] = "int8",
    calibration: Annotated[Calibration, typer.Option(help="How the range of each tensor is chosen.")] = "mse",
    percentile: Annotated[float, typer.Option(help="For --calibration percentile.")] = DEFAULT_PERCENTILE,
    per_channel: Annotated[bool, typer.Option(help="A scale for each channel of the weights, not one for all.")] = True,
    bias_correction: Annotated[bool, typer.Option(help="Cancel the mean error of the weights' rounding.")] = True,
    integer_io: Annotated[bool, typer.Option("--integer-io", help="Quantize the inputs and outputs too.")] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A node or tensor whose layer stays float. * matches any.")
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(help="Keep the worst layers float until the relative error is this, such as 0.02.")
    ] = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    *,
    preprocessing: options.Pictures,
) -> None:
    """Quantize a model on samples of its inputs, and save it."""
    from strop.formats import saving
    from strop.quantization import job

    saving.check_destination(output)
    chosen = Options(
        scheme=scheme,
        calibration=calibration,
        percentile=percentile,
        per_channel=per_channel,
        bias_correction=bias_correction,
        integer_io=integer_io,
        exclude=tuple(exclude or ()),
        max_error=max_error,
        metric=None,
    )
    graph = options.read_graph(model, shapes, signature)
    done = job.run(graph, data, preprocessing, chosen, checked=_CHECKED_SAMPLES)
    saving.save(done.graph, output)
    if as_json:
        layers = [{"node": source, **asdict(choice)} for source, choice in done.layers]
        figures = {"samples": done.samples, "error": done.error, "error_samples": done.measured}
        say_json({"path": str(output), "scheme": scheme, **figures, "layers": layers})
        return
    counts = Counter(choice.precision for _, choice in done.layers)
    say(f"saved {output}, whose layers are: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}")
    say_table("exceptions", ((source, x.precision, x.reason) for source, x in done.layers if x.reason))
    if integer_io:
        say_table("inputs and outputs", ([spec] for spec in (*done.graph.inputs, *done.graph.outputs)))
    if done.error is not None:
        say(f"relative error: {done.error:.3g}, on {done.measured} of the {done.samples} samples")
