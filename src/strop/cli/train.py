"""`strop train`."""

import functools
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from strop.cli import options
from strop.cli.groups import Group
from strop.cli.output import say, say_json, warn

if TYPE_CHECKING:
    from strop.training.finetuning import Epoch, Run

training_option = functools.partial(typer.Option, rich_help_panel="Training")
Parameters = Annotated[
    list[str] | None,
    training_option(metavar="NAME", help="Train only these weights. * matches any. May be repeated."),
]


def _optimizer(
    optimizer: Annotated[Literal["sgd", "adam", "adamw"] | None, training_option(help="By default adamw.")] = None,
    momentum: Annotated[float | None, training_option(min=0, help="For sgd.")] = None,
    weight_decay: Annotated[float | None, training_option(min=0, help="By default 0.01 for adamw, else 0.")] = None,
) -> dict[str, Any]:
    """The keywords of a Trainer that are given."""
    given = {"optimizer": optimizer, "momentum": momentum, "weight_decay": weight_decay}
    return {name: value for name, value in given.items() if value is not None}


Optimizer = Annotated[dict[str, Any], Group(_optimizer)]


def train(
    model: options.Model,
    data: Annotated[Path, typer.Option(metavar="FOLDER", help="It holds a folder of pictures for each class.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .onnx, .tflite or .circle file.")],
    epochs: Annotated[int, training_option(min=1, help="How often to go through the pictures.")] = 5,
    batch_size: Annotated[int, training_option(min=1, help="Unless the model fixes it.")] = 16,
    learning_rate: Annotated[
        float | None, training_option(min=0, help="At its peak. By default 0.00005, or 0.01 for a last layer alone.")
    ] = None,
    parameters: Parameters = None,
    last_layer_only: Annotated[bool, training_option("--last-layer-only", help="Freeze all other layers.")] = False,
    held_out: Annotated[float, training_option(min=0, max=1, help="The share of each class to test on.")] = 0.15,
    seed: Annotated[int, training_option(min=0, help="Of the split and of the order.")] = 0,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    *,
    optimizer: Optimizer,
    preprocessing: options.Pictures,
) -> None:
    """Fine-tune a classifier on pictures, and save it. A run that was stopped goes on where it was."""
    from strop.training.finetuning import Recipe, Run
    from strop.training.optimizers import checked_number

    if parameters and last_layer_only:
        raise typer.BadParameter("give either it or --parameters", param_hint="--last-layer-only")
    recipe = Recipe(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=None if learning_rate is None else checked_number(learning_rate, "--learning-rate"),
        parameters=parameters,
        last_layer_only=last_layer_only,
        held_out=checked_number(held_out, "--held-out", 1),
        seed=seed,
        optimizer={"optimizer": "adamw", **optimizer},
        preprocessing=preprocessing,
        shapes=options.parse_shapes(shapes, model, signature),
        signature=signature,
    )
    run = Run(model, data, output, recipe, threads, warn)
    resumed_at = run.step
    if not as_json:
        _say_start(run)
    run.train(lambda epoch: None if as_json else _say_epoch(epoch, epochs))
    if not as_json:
        say(f"saved {output}, and its classes in {run.labels}")
        return
    say_json(
        {
            "path": str(output),
            "labels": str(run.labels),
            "classes": run.pictures.classes,
            "pictures": len(run.training),
            "held_out": len(run.held_out),
            "new_last_layer": run.has_new_layer,
            "parameters": [spec.name for spec in run.trainer.parameters],
            "resumed_at_step": resumed_at,
            "epochs": list(map(asdict, run.epochs)),
        }
    )


def _say_start(run: "Run") -> None:
    pictures, weights = run.pictures, run.trainer.parameters
    say(f"{len(run.training)} pictures in {len(pictures.classes)} classes, and {len(run.held_out)} held out")
    say(f"{pictures.spec.name} <- {pictures.decoded(0)[1]}")
    new = ", with a new last layer" * run.has_new_layer
    say(f"training {len(weights)} tensors{new}, in batches of {run.batch_size}")
    if run.step:
        say(f"going on from step {run.step} of {run.steps_per_epoch * run.recipe.epochs}, in {run.checkpoint}")


def _say_epoch(epoch: "Epoch", count: int) -> None:
    accuracy = "" if epoch.accuracy is None else f", held-out accuracy {epoch.accuracy:.1%}"
    skipped = f" ({epoch.skipped_steps} steps were not finite, and changed nothing)" * bool(epoch.skipped_steps)
    print(f"epoch {epoch.number} of {count}: loss {epoch.loss:.4f}{accuracy}{skipped}", flush=True)
