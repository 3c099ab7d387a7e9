"""`strop batch`."""

import importlib.util
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from strop.cli import options
from strop.cli.output import say, say_json, warn
from strop.display.progress import progress
from strop.errors import InputError, StropError

if TYPE_CHECKING:
    from strop.batch.chunks import Failure
    from strop.batch.model import Plan

_MOST_SHOWN = 20
_TABLES = "Parquet inputs"


class BatchCommand(TyperCommand):
    """Lets --ray stand without a value, which typer cannot. An address is told from MODEL and INPUTS by its form."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        bare = [x == "--ray" and not _is_address(after) for x, after in zip(args, [*args[1:], ""], strict=False)]
        return super().parse_args(ctx, ["--ray=local" if alone else x for x, alone in zip(args, bare, strict=True)])


def _is_address(text: str) -> bool:
    return text in ("auto", "local") or (text.rpartition(":")[2].isdecimal() and ":" in text and text[0] != "-")


def batch(
    model: options.Model,
    inputs: Annotated[
        Path,
        typer.Argument(metavar="INPUTS", help="A folder of pictures, sounds or arrays; or Parquet, or its folder."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="A folder for the results.")],
    preprocessing: options.Pictures,
    waveform: options.Sound,
    carries: options.Carries = None,
    constants: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="An input that all items share: JSON, or a file."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Items in a run. By default up to 64, and fewer if they are large.")
    ] = None,
    dequantize: Annotated[bool, typer.Option("--dequantize", help="Write quantized outputs as real numbers.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace results of another model, other options or other inputs.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Run on the Ray cluster at HOST:PORT, or else on a new local one."),
    ] = None,
    as_json: options.Json = False,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="[NAME=]COLUMN", help="The column for an input.", rich_help_panel=_TABLES),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Carry it through. By default, all but inputs.", rich_help_panel=_TABLES),
    ] = None,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    backend: options.Backend = "native",
    *,
    placement: options.Placement,
) -> None:
    """Run a model over many inputs, into Parquet. The same command resumes a job that was interrupted."""
    options.check_carries(carries, waveform)
    extra, packages = ("parquet", ["pyarrow", "filelock"]) if ray is None else ("ray", ["ray", "pyarrow", "filelock"])
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise StropError(f"this needs {missing[0]}, from an extra. In strop's clone, run: pip install '.[{extra}]'")
    from strop.batch.job import Job
    from strop.batch.store import FAILURES

    job = Job(
        model=model,
        inputs=inputs,
        output=output,
        shapes=options.parse_shapes(shapes, model, signature),
        signature=signature,
        preprocessing=preprocessing,
        waveform=waveform,
        carries=carries or (),
        constants=constants or (),
        columns=columns or (),
        keep=keep,
        dequantize=dequantize,
        overwrite=overwrite,
        batch_size=batch_size,
        threads=threads,
        backend=backend,
        ray=ray,
        **placement,
    )
    try:
        with _Display() as shown:
            job.run(shown)
    except KeyboardInterrupt:
        warn("interrupted; the same command will resume")
        raise typer.Exit(130) from None
    rows = shown.earlier + shown.written
    if shown.failed and not rows:
        raise InputError(f"every input failed; the reasons are in {output / FAILURES}")
    if as_json:
        say_json({"output": str(output), "rows": rows, "resumed": shown.earlier, "failed": shown.failed})
    else:
        earlier = f", of which {shown.earlier:,} were there already" * bool(shown.earlier)
        failed = f"; {shown.failed:,} failed, as {output / FAILURES} says" * bool(shown.failed)
        say(f"{rows:,} row{'s' * (rows != 1)} in {output}{earlier}{failed}")


class _Display(ExitStack):
    """Counts, and keeps a progress bar on a terminal."""

    earlier = written = failed = 0

    def begin(self, plan: "Plan", total: int, done: int) -> None:
        if plan.why_alone and plan.inputs and done < total:
            warn(f"each item runs alone: {plan.why_alone}")
        self.earlier, self._count = done, self.enter_context(progress("running", total, done=done, stays=True))

    def advance(self, rows: int, failures: "Sequence[Failure]") -> None:
        for source, row, error in failures[: max(_MOST_SHOWN - self.failed, 0)]:
            warn(f"skipped {source}{'' if row is None else f', row {row}'}: {error}")
        self.written, self.failed = self.written + rows, self.failed + len(failures)
        self._count(rows + len(failures))
