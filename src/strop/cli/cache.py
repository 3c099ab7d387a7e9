"""`strop cache`: show, clear and warm the cache of compiled models."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from strop.cli import options
from strop.cli.output import say, say_json, say_table
from strop.errors import InputError
from strop.files.model_file import ModelFile
from strop.runtime.cache.entries import Key, source_hash
from strop.runtime.cache.folder import SIZE, Folder, remove
from strop.runtime.cache.segments import segment_in
from strop.session.options import Options

cache = typer.Typer()

FolderOption = Annotated[
    Path | None, typer.Option("--folder", metavar="DIR", help="By default STROP_CACHE_DIR, or else the user's own.")
]
Cpus = Annotated[
    list[str] | None,
    typer.Option("--cpu", metavar="LEVEL", help="Such as x86-64-v3. May be repeated. By default, this CPU's level."),
]
Outputs = Annotated[
    list[str] | None, typer.Option("--output", metavar="NAME", help="As a Session's outputs=. May be repeated.")
]


@contextmanager
def _opened(context: typer.Context, named: Path | None) -> Iterator[Folder]:
    """`--folder` may stand before the subcommand too."""
    try:
        yield Folder.chosen(named or context.obj)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        raise InputError(f"cannot use the cache: {cause}") from None


@cache.callback(invoke_without_command=True)
def show(context: typer.Context, folder: FolderOption = None, as_json: options.Json = False) -> None:
    """Show the cache of compiled models, clear it, or warm it for other CPUs."""
    context.obj = folder
    if context.invoked_subcommand:
        return
    with _opened(context, folder) as chosen:
        sizes = {path.name: status.st_size for path, status in chosen.own_files().items()}
    entries: list[dict[str, Any]] = [
        {
            "model": key.label,
            "bytes": size + sum(weights for file, weights in sizes.items() if segment_in(key, file)),
            "warmed_for": key.cpu if key.warmed else None,
            "current": key.code == source_hash(),
        }
        for name, size in sizes.items()
        if (key := Key.of(name))
    ]
    entries.sort(key=lambda entry: (entry["model"], entry["warmed_for"] or ""))
    if as_json:
        say_json({"folder": str(chosen.path), "bytes": sum(sizes.values()), "limit": SIZE.value, "entries": entries})
        return
    say(f"{chosen.path}: {_megabytes(sum(sizes.values()))} of at most {_megabytes(SIZE.value)}")
    say_table("entries", ([entry["model"], _megabytes(entry["bytes"]), _remarks(entry)] for entry in entries))


def _remarks(entry: dict[str, Any]) -> str:
    if not entry["current"]:
        return "from another version of strop"
    return f"warmed for {entry['warmed_for']}" if entry["warmed_for"] else ""


def _megabytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MB"


@cache.command()
def clear(context: typer.Context, folder: FolderOption = None, as_json: options.Json = False) -> None:
    """Remove strop's files from the cache's folder, and no others."""
    with _opened(context, folder) as chosen:
        files = chosen.own_files()
    size, kept = 0, []
    for path, status in files.items():
        try:
            remove(path)
            size += status.st_size
        except OSError as error:  # Windows keeps a file that a process has mapped
            key = Key.of(path.name)
            kept.append({"file": path.name, "model": key and key.label, "reason": error.strerror})
    if as_json:
        say_json({"folder": str(chosen.path), "bytes": size, "kept": kept})
    else:
        say(f"removed {_megabytes(size)} from {chosen.path}")
    if kept:
        causes = "; ".join(dict.fromkeys(f"{file['model'] or file['file']}: {file['reason']}" for file in kept))
        raise InputError(f"{len(kept)} of the cache's files are in use or protected, and stay ({causes})")


@cache.command()
def warm(
    context: typer.Context,
    model: options.Model,
    cpus: Cpus = None,
    folder: FolderOption = None,
    shapes: options.Shapes = None,
    outputs: Outputs = None,
    signature: options.Signature = None,
    quantize: options.Quantize = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model now, so that any CPU at or above a level starts it without compiling."""
    from strop.backends.cpu.targets import host_target, target_for_cpu
    from strop.compat import declarations
    from strop.session import warming

    targets = list(dict.fromkeys(map(target_for_cpu, cpus))) if cpus else [host_target()]
    tensors = {"--shape": shapes, "--output": outputs, "--signature": signature}
    if options.is_language_model(model, tensors=tensors, language={"--quantize": quantize}):
        from strop.language import checkpoint, engine

        with _opened(context, folder) as chosen:
            engine.warm(checkpoint.open_checkpoint(model), targets, chosen, quantize)
    else:
        wanted = Options.of(options.parse_shapes(shapes, model, signature), outputs or None, signature)
        with _opened(context, folder) as chosen:
            warming.warm(file := ModelFile.open(model), wanted, targets, chosen)
            declarations.warm(file, chosen)
    if as_json:
        say_json({"folder": str(chosen.path), "targets": [target.name for target in targets]})
        return
    say(f"warmed {chosen.path} for {', '.join(target.name for target in targets)}")
    if chosen.private:
        say("That folder is for this user alone. For all users, name one with --folder or STROP_CACHE_DIR.")
