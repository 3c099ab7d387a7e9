"""`strop inspect`."""

import os
import re
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from strop.cli import options
from strop.cli.output import say, say_json, say_table
from strop.errors import InputError
from strop.ir.graph import Graph
from strop.ir.structure import without_dead_code
from strop.runtime.cache.folder import Folder
from strop.session.devices import Placement

if TYPE_CHECKING:
    from strop.backends.gpu.compiler import Generated


def inspect(
    model: options.Model,
    stage: Annotated[
        Literal["read", "compiled"] | None,
        typer.Option("--graph", help="Print the graph too: as it was read, or as it is compiled."),
    ] = None,
    dot: Annotated[bool, typer.Option("--dot", help="Print only the graph, for Graphviz to draw.")] = False,
    kernel: Annotated[
        str | None, typer.Option("--asm", metavar="KERNEL", help="Print the code of a kernel that `profile` names.")
    ] = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    *,
    placement: options.Placement,
) -> None:
    """Show a model's inputs, outputs, metadata, operators and parameters."""
    # Not at the top, so that the other commands start without the readers.
    from strop.analysis.description import describe_graph, describe_spec
    from strop.builder.cases import NeedsInputs

    on = Placement.of(**placement)
    is_language = options.is_language_model(model, tensors={"--shape": shapes, "--signature": signature}, language={})
    if is_language and not (stage or dot or kernel is not None or on.device != "cpu"):
        _say_language_model(model, as_json)
        return
    known: Graph | NeedsInputs
    try:
        read = (
            _decoder(model) if is_language else options.read_graph(model, shapes, signature, may_make_up_weights=True)
        )
        known = graph = without_dead_code(read)
        for_gpu = _for_gpu(graph, on, tuned=kernel is not None)
        if kernel is not None and for_gpu:
            _say_shader(for_gpu, kernel, as_json)
            return
        if kernel is not None:
            _say_assembly(graph, kernel, as_json)
            return
        if stage == "compiled":
            graph = for_gpu.graph if for_gpu else _compiled(graph)
        if dot:
            _say_dot(graph, as_json)
            return
        facts = describe_graph(graph) | ({"graph": str(graph)} if stage else {})
        if for_gpu:
            facts["devices"] = for_gpu.devices
            facts["on_cpu"] = [{"node": source, "reason": reason} for source, reason in for_gpu.on_cpu.items()]
    except NeedsInputs as error:
        if dot or kernel is not None:
            raise
        known, facts = error, {"note": str(error)}
    if as_json:
        inputs, outputs = (list(map(describe_spec, specs)) for specs in (known.inputs, known.outputs))
        say_json({"inputs": inputs, "outputs": outputs, "metadata": known.metadata, **facts})
        return
    say_table("inputs", ([spec] for spec in known.inputs))
    say_table("outputs", ([spec] for spec in known.outputs))
    say_table("metadata", ((key, _cut(value)) for key, value in known.metadata.items()))
    if "note" in facts:
        say(facts["note"])
    else:
        _say_graph(facts)


def _say_language_model(model: str, as_json: bool) -> None:
    from strop.language.checkpoint import open_checkpoint
    from strop.language.description import describe_checkpoint

    facts = describe_checkpoint(open_checkpoint(model))
    if as_json:
        say_json(facts)
        return
    say_table("architecture", ((key.replace("_", " "), value) for key, value in facts["architecture"].items()))
    say_table("metadata", ((key, _cut(value)) for key, value in facts["metadata"].items()))
    say_table("sampling", ((key, f"{value:g}") for key, value in facts["sampling"].items()))
    say_table("weights", ((key, f"{x['count']:,} in {x['bytes']:,} bytes") for key, x in facts["weights"].items()))
    say(f"parameters: {facts['parameters']['count']:,} in {facts['parameters']['bytes']:,} bytes")
    say(f"chat template: {_cut(facts['chat_template'] or 'none')}")


def _decoder(model: str) -> Graph:
    from strop.language.checkpoint import open_checkpoint
    from strop.language.engine import graph_of

    return graph_of(open_checkpoint(model))


def _compiled(graph: Graph) -> Graph:
    from strop.backends.cpu.compiler import lowered

    return lowered(graph)


def _for_gpu(graph: Graph, placement: Placement, *, tuned: bool) -> "Generated | None":
    if not (device := placement.open_gpu()):
        return None
    from strop.backends.gpu.compiler import Generator
    from strop.backends.gpu.jobs import by_default
    from strop.backends.gpu.tuning import Tuner

    choose = Tuner(device, Folder.chosen()).choose if tuned else by_default
    return Generator(device.adapter.limits, choose, halves=placement.halves).generate(graph)


def _say_shader(generated: "Generated", kernel: str, as_json: bool) -> None:
    stages = generated.assembly.stages if generated.assembly else []
    texts = {x.shader.name: x.shader.text for stage in stages for x in stage.dispatches}
    if kernel not in texts:
        raise InputError(f"there is no shader {kernel!r}. The shaders are: {', '.join(texts) or 'none'}")
    if as_json:
        say_json({"kernel": kernel, "target": "WGSL", "assembly": texts[kernel]})
    else:
        print(texts[kernel], end="")


def _say_dot(graph: Graph, as_json: bool) -> None:
    from strop.analysis.drawing import as_dot

    if as_json:
        say_json({"dot": as_dot(graph)})
    else:
        sys.stdout.buffer.write(f"{as_dot(graph)}\n".encode())  # Graphviz reads UTF-8, whatever the locale


def _say_assembly(graph: Graph, kernel: str, as_json: bool) -> None:
    from strop.backends.cpu.compiler import generate
    from strop.backends.cpu.targets import TARGETS, host_target

    wanted = os.environ.get("STROP_TARGET")
    target = TARGETS.get(wanted or "") or host_target(wanted)  # nothing runs, so any target will do
    assembly = generate(graph, target)
    kernels = dict.fromkeys(step.kernel for step in assembly.steps)
    if kernel not in kernels:
        raise InputError(f"there is no kernel {kernel!r}. The kernels are: {', '.join(kernels)}")
    whole = assembly.module.assembly()

    def code_of(name: str) -> str:
        return f"{name}:" + whole.partition(f"\n{name}:")[2].partition("\n.Lfunc_end")[0]

    called = [name for name in assembly.module.subroutines.values() if re.search(rf"\b{name}\b", code_of(kernel))]
    text = "\n".join(map(code_of, [kernel, *called]))
    if as_json:
        say_json({"kernel": kernel, "target": target.name, "assembly": text})
    else:
        print(text)


def _cut(text: str, width: int = 100) -> str:
    return text if len(text) <= width else f"{text[:width]}... ({len(text):,} characters; --json has all)"


def _say_graph(facts: dict[str, Any]) -> None:
    counts = " ".join(f"{name}:{count}" for name, count in facts["operators"].items())
    say_table("state", ((x["name"], f"{x['dtype']}{list(x['shape'])}") for x in facts["state"]))
    say_table(f"operators ({sum(facts['operators'].values()):,})", ([line] for line in textwrap.wrap(counts, 100)))
    say(f"parameters: {facts['parameters']['count']:,} in {facts['parameters']['bytes']:,} bytes")
    say_table("nodes that call back into Python", ((x["node"], x["function"]) for x in facts["callbacks"]))
    if not facts["callbacks"]:
        say("no node calls back into Python")
    if "devices" in facts:
        say(f"devices: {', '.join(facts['devices'])}")
        say_table("nodes that stay on the CPU", ((x["node"], x["reason"]) for x in facts["on_cpu"]))
    for line in facts.get("graph", "").splitlines():
        say(line)
