"""`strop export`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from strop.cli import options
from strop.cli.output import say, say_json, say_table
from strop.cli.train import Optimizer, Parameters, training_option

# Not taken from `strop.aot`, which is too slow to import for help and completion.
TARGETS = (
    *("x86_64-linux", "aarch64-linux", "armv7-linux", "riscv64-linux"),
    *("aarch64-android", "aarch64-macos", "x86_64-windows", "wasm32", "cortex-m4", "webgpu"),
)


def export(
    model: options.Model,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")],
    target: Annotated[
        str, typer.Option(help=f"One of {', '.join(TARGETS)}.", autocompletion=lambda: TARGETS)
    ] = "aarch64-linux",
    cpu: Annotated[
        str | None, typer.Option(help="A level above the target's baseline, such as cortex-a76, x86-64-v3 or native.")
    ] = None,
    name: Annotated[str, typer.Option(help="Of the files, and the prefix of the C names.")] = "net",
    shared: Annotated[
        bool, typer.Option("--shared", help="Also link a shared library with your C compiler, and write NAME.py.")
    ] = False,
    precision: Annotated[
        Literal["float32", "float16"], typer.Option(help="Of products' operands, for --target webgpu.")
    ] = "float32",
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    train: Annotated[bool, training_option("--train", help="Add a training step, and write NAME_train.h.")] = False,
    loss: Annotated[
        Literal["cross_entropy", "binary_cross_entropy", "mse"] | None, training_option(help="By default the first.")
    ] = None,
    parameters: Parameters = None,
    *,
    optimizer: Optimizer,
) -> None:
    """Write a model as a self-contained library with a C API, or as a module for browsers."""
    from strop import aot  # not at the top, so that the other commands start without the compiler

    parsed = options.parse_shapes(shapes, model, signature)
    training: dict[str, Any] = {key: x for key, x in {"loss": loss, "parameters": parameters}.items() if x} | optimizer
    if train and precision != "float32":
        raise typer.BadParameter("training is in float32", param_hint="--precision")
    if train:
        from strop.training import Trainer

        trainer = Trainer(model, shapes=parsed, signature=signature, **training)
        done = trainer.export(folder, target=target, name=name, cpu=cpu, shared=shared)
    elif training:
        raise typer.BadParameter("it needs --train", param_hint=f"--{next(iter(training)).replace('_', '-')}")
    else:
        done = aot.export(
            model,
            folder,
            target=target,
            name=name,
            shapes=parsed,
            signature=signature,
            cpu=cpu,
            shared=shared,
            precision=precision,
        )
    if as_json:
        say_json(asdict(done) | {"files": list(map(str, done.files))})
        return
    say(f"wrote {', '.join(path.name for path in done.files)} to {folder}")
    if done.cpu:
        say(f"for --target {done.target} --cpu {done.cpu}, in {done.instructions} instructions")
    sizes = {"code": done.code_bytes, "weights": done.weight_bytes, "arena": done.arena_bytes}
    sizes |= {"state": done.state_bytes} if done.state_bytes else {}
    varying = "depends on the inputs" + (f": {name}{'_train' * train}_plan gives it" if done.cpu else "")
    say_table("sizes", ((what, varying if size is None else f"{size:,} bytes") for what, size in sizes.items()))
