"""`strop compare`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from strop.cli import options
from strop.cli.output import feeds_as_json, feeds_as_lines, save_text, say, say_feeds, say_json, say_table
from strop.display.text import shortened
from strop.inputs.feeds import completed, explaining_made_up, is_input, read_feeds
from strop.ir.types import show_shape

if TYPE_CHECKING:
    from strop.analysis.comparing import Comparison, Row

_DIVERGED = 3  # 1 and 2 are for mistakes
_NAME_WIDTH = 44


def compare(
    model: Annotated[str, typer.Argument(metavar="A", help="The model that sets the standard.")],
    rest: Annotated[
        list[str] | None,
        typer.Argument(metavar="[B] [INPUT]...", help="Another model, and inputs for A as `run` takes them."),
    ] = None,
    min_snr: Annotated[
        float | None,
        typer.Option(metavar="DB", help="Below this a tensor diverges. By default 50, or 20 with a quantized model."),
    ] = None,
    layers: Annotated[bool, typer.Option(help="Compare the tensors inside the models too.")] = True,
    html: options.Html = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    backend: Annotated[Literal["native", "reference"], typer.Option(help="For two models.")] = "native",
    *,
    placement: options.Placement,
    preprocessing: options.Pictures,
) -> int:
    """Compare two models, or one on both back ends, tensor by tensor. The status is 3 if the outputs diverge."""
    from strop.analysis import comparing
    from strop.analysis.comparing.inputs import common_specs, converted, pair_inputs
    from strop.analysis.comparing.sides import Side

    if min_snr is not None and math.isnan(min_snr):
        raise typer.BadParameter("it must be a number", param_hint="--min-snr")
    inputs = list(rest or ())
    other = inputs.pop(0) if inputs and not is_input(inputs[0]) else None
    parsed = options.parse_shapes(shapes, model, signature)
    opening = {"backend": backend, "threads": threads, **placement}
    a = Side.read(model, parsed, signature, opening if other else {"backend": "reference"})
    b = a.counterpart(other) if other else replace(a, opening=opening | {"backend": "native"})
    pairs = pair_inputs(a.known.inputs, b.known.inputs)
    specs = common_specs(a.known.inputs, pairs)
    given = read_feeds(inputs, specs, preprocessing)
    feeds = completed(given, specs)
    if not as_json:
        say(f"A: {a}")
        say(f"B: {b}")
        say_feeds(feeds)
    arrays = {name: feed.array for name, feed in feeds.items()}
    with explaining_made_up(feeds):
        found = comparing.compare((a, b), (arrays, converted(arrays, pairs)), min_snr, layers)
    if html:
        from strop.analysis.reports.comparison import comparison_page

        save_text(html, comparison_page(found, str(a), str(b), feeds_as_lines(feeds)))
    if as_json:
        models = [{"model": side.model, "backend": side.backend} for side in (a, b)]
        say_json({"models": models, "inputs": feeds_as_json(feeds), **_as_json(found)})
    else:
        _say_rows(found, found.coverage(), found.layers)
        _say_rows(found, "outputs", found.outputs)
        for line in found.verdict():
            say(line)
    return 0 if found.agree else _DIVERGED


def _as_json(found: "Comparison") -> dict[str, Any]:
    def facts(row: "Row") -> dict[str, Any]:
        fields = asdict(row)
        gap = fields.pop("gap")
        return {**fields, **gap, "diverges": found.diverges(row)}

    first = found.first_diverging
    return {
        "agree": found.agree,
        "min_snr": found.min_snr,
        "first_diverging": first and facts(first),
        "outputs": list(map(facts, found.outputs)),
        "layers": list(map(facts, found.layers)),
        "layer_counts": found.layer_counts,
    }


def _say_rows(found: "Comparison", title: str, rows: Sequence["Row"]) -> None:
    renamed = any(row.other_name != row.name for row in rows)
    table = [["in A", *["in B"] * renamed, "shape", "SNR dB", "cosine", "largest error", ""]]
    for row in rows:
        other = "the same" if row.other_name == row.name else row.other_name or ""
        names = [shortened(name, _NAME_WIDTH) for name in (row.name, other)[: 1 + renamed]]
        figures = f"{row.gap.snr:6.1f}", f"{row.gap.cosine:.6f}", f"{row.gap.largest_error:.3g}"
        table.append([*names, show_shape(row.shape), *figures, found.remark(row)])
    if rows:
        say_table(title, table)
    else:
        say(title)
