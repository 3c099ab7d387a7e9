"""`strop quantize`."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strop.cli import options
from strop.cli.output import say, say_json, say_table
from strop.errors import InputError, ModelError
from strop.quantization.schemes import (
    DEFAULT_BITS,
    DEFAULT_BLOCK_SIZE,
    DEFAULT_PERCENTILE,
    Calibration,
    Options,
    Scheme,
)

if TYPE_CHECKING:
    from strop.ir.graph import Graph
    from strop.quantization.trials import Loss

_CHECKED_SAMPLES, _CHECKED_PIECES = 16, 4
_PIECE = 256  # tokens of text


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .onnx, .tflite or .circle file.")],
    data: Annotated[
        Path | None, typer.Option(help="Real inputs: a folder of pictures or arrays, an .npz, or a .txt.")
    ] = None,
    scheme: Annotated[Scheme, typer.Option(help="The last three need no data.")] = "int8",
    calibration: Annotated[Calibration, typer.Option(help="How the range of each tensor is chosen.")] = "mse",
    percentile: Annotated[float, typer.Option(help="For --calibration percentile.")] = DEFAULT_PERCENTILE,
    per_channel: Annotated[bool, typer.Option(help="A scale for each channel of the weights, not one for all.")] = True,
    bias_correction: Annotated[bool, typer.Option(help="Cancel the mean error of the weights' rounding.")] = True,
    equalize: Annotated[bool, typer.Option(help="Scale up narrow channels of the activations.")] = True,
    compensate: Annotated[bool, typer.Option(help="Round 8-bit weights so that their errors cancel.")] = True,
    block_size: Annotated[int, typer.Option(help="For weights-int4: 32, 64, 128 or 256.")] = DEFAULT_BLOCK_SIZE,
    bits: Annotated[float, typer.Option(help="For weights-int4: the mean. Sensitive layers get 8.")] = DEFAULT_BITS,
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
        equalize=equalize,
        compensate=compensate,
        block_size=block_size,
        bits=bits,
        integer_io=integer_io,
        exclude=tuple(exclude or ()),
        max_error=max_error,
        metric=None,
    )
    graph = options.read_graph(model, shapes, signature)
    calibrating, held_out = _text_samples(model, graph, data) if data and data.suffix.lower() == ".txt" else (data, [])
    done = job.run(graph, calibrating, preprocessing, chosen, checked=0 if held_out else _CHECKED_SAMPLES)
    saving.save(done.graph, output)
    loss: Loss | None
    if held_out:
        loss, where = job.loss_on(held_out, graph, done.graph), f"{sum(map(len, held_out)):,} held-out tokens"
    elif done.loss:
        loss, where = done.loss, f"{done.loss.samples} of the {done.samples} samples"
    else:
        loss, where = _loss_without_data(model, graph, done.graph)
    if as_json:
        figures = {"samples": done.samples, "weight_error": done.weight_error, "measured_on": loss and where}
        figures |= {name: loss and getattr(loss, name) for name in ("error", "divergence", "perplexity")}
        figures["error_samples"] = loss.samples if loss else 0
        layers = [{"node": source, **asdict(choice)} for source, choice in done.layers]
        say_json({"path": str(output), "scheme": scheme, **figures, "layers": layers})
        return
    counts = Counter(choice.precision for _, choice in done.layers)
    say(f"saved {output}, whose layers are: {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}")
    say_table("exceptions", ((source, x.precision, x.reason) for source, x in done.layers if x.reason))
    if integer_io:
        say_table("inputs and outputs", ([spec] for spec in (*done.graph.inputs, *done.graph.outputs)))
    say(f"relative error of the weights: {done.weight_error:.3g}")
    say(f"relative error: {loss.error:.3g}, on {where}" if loss else "for the outputs' error, give --data")
    if loss and loss.perplexity:
        before, after = loss.perplexity
        say(f"perplexity: from {before:.2f} to {after:.2f}. Kullback-Leibler divergence: {loss.divergence:.3g}")


def _pieces_of_text(model: str, text: str) -> list[list[int]]:
    from strop.language.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(model)
    tokenizer = checkpoint.tokenizer
    start = [tokenizer.bos] if tokenizer.adds_bos and tokenizer.bos is not None else []
    tokens, length = tokenizer.encode(text), max(min(_PIECE, checkpoint.architecture.context) - len(start), 1)
    return [start + tokens[i : i + length] for i in range(0, len(tokens), length)]


def _text_samples(model: str, graph: "Graph", path: Path) -> tuple[list[list[int]], list[list[int]]]:
    """The pieces to calibrate on, and a few others, from all over the text, to measure the loss on."""
    from strop.inputs.labels import text_of
    from strop.quantization.decoders import is_decoder

    if not is_decoder(graph):
        raise InputError(f"{path}: text is only for a language model that was exported with its past")
    pieces = _pieces_of_text(model, text_of(path))
    if len(pieces) < 2:
        raise InputError(f"{path}: it is too short. Give some 10,000 tokens of text")
    held = range(0, len(pieces), max(math.ceil(len(pieces) / _CHECKED_PIECES), 8))
    return [x for i, x in enumerate(pieces) if i not in held], [pieces[i] for i in held]


def _loss_without_data(model: str, graph: "Graph", result: "Graph") -> tuple["Loss | None", str]:
    """None if the model refuses made-up inputs, or lacks its tokenizer."""
    from pydoc_data.topics import topics

    from strop.inputs.feeds import made_up
    from strop.quantization import decoders, job

    try:
        if decoders.is_decoder(graph):
            pieces = _pieces_of_text(model, " ".join(topics["types"].split()))[:_CHECKED_PIECES]
            return job.loss_on(pieces, graph, result), f"{sum(map(len, pieces)):,} tokens of Python's documentation"
        return job.loss_on([{x.name: made_up(x).array for x in graph.inputs}], graph, result), "a made-up input"
    except (InputError, ModelError):
        return None, ""
