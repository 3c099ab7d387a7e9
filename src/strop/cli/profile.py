"""`strop profile`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strop.cli import options
from strop.cli.output import feeds_as_json, feeds_as_lines, save_text, say, say_feeds, say_json, say_table
from strop.errors import UnsupportedError
from strop.inputs.feeds import completed, explaining_made_up, read_feeds
from strop.runtime.runner import Runner
from strop.runtime.system import allowed_cores
from strop.session import Session
from strop.session.internal import gpu_runner_of, runner_of

if TYPE_CHECKING:
    from strop.analysis.profiling import Timing
    from strop.runtime.gpu.runner import GpuRunner

_NODES_SHOWN = 2


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    seconds: options.Seconds = 1.0,
    runs: options.Runs = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace.")] = None,
    html: options.Html = None,
    as_json: options.Json = False,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    backend: options.Backend = "native",
    quantize: options.Quantize = None,
    *,
    placement: options.Placement,
    preprocessing: options.Pictures,
    sizes: options.Workload,
) -> None:
    """Time each kernel, against the machine's limits. Inputs that are not given are made up."""
    from strop.analysis import profiling

    if backend != "native":
        raise typer.BadParameter("only native code has kernels to time", param_hint="--backend")
    threads = threads or allowed_cores()
    opening = {"threads": threads, "cache": False, **placement}  # the cache keeps no steps
    tensors = {"INPUT": inputs, "--shape": shapes, "--signature": signature}
    language = {f"--{name}": size for name, size in sizes.items()} | {"--quantize": quantize}
    if options.is_language_model(model, tensors=tensors, language=language):
        from strop.language.checkpoint import open_checkpoint
        from strop.language.engine import Engine
        from strop.language.measuring import Workload, time_kernels

        engine = Engine(open_checkpoint(model), quantize=quantize, **opening)
        runner, steps = time_kernels(engine, Workload(**sizes), seconds, runs)
        feeds, timings = {}, profiling.by_kernel(steps)
    else:
        session = options.open_session(model, shapes, signature, **opening)
        runner = _only_runner(session)
        feeds = completed(read_feeds(inputs or [], session.inputs, preprocessing), session.inputs)
        with explaining_made_up(feeds):
            timings = steps = profiling.time_steps(runner, [feed.array for feed in feeds.values()], seconds, runs)
    gflops, bandwidth, about_limits = _limits(runner, threads, timings)
    callbacks = [call.source for call in runner.program.callbacks] if isinstance(runner, Runner) else []
    if trace:
        save_text(trace, json.dumps(profiling.chrome_trace(steps)))
    notes = [
        about_limits,
        *(f"{call} calls back into Python, and that time is not counted" for call in callbacks),
    ]
    title = f"{len(timings)} kernels for {runner.program.target}, {sum(t.microseconds for t in timings) / 1e3:.4g} ms"
    if html:
        from strop.analysis.reports.profile import profile_page

        save_text(html, profile_page(model, title, [*feeds_as_lines(feeds), *notes], timings, gflops, bandwidth))
    if as_json:
        peaks = {"gflops": gflops, "gigabytes_per_second": bandwidth}
        about = {"inputs": feeds_as_json(feeds), "target": runner.program.target, "threads": threads, "limits": peaks}
        say_json({**about, "kernels": list(map(vars, timings)), "callbacks": callbacks})
        return
    say_feeds(feeds)
    header = ["kernel", "µs", "share", "rate", "result", "nodes", "not fused with the next because"]
    say_table(title, [header, *(_row(timing, gflops, bandwidth) for timing in timings)])
    for note in notes:
        say(note)


def _limits(runner: "Runner | GpuRunner", threads: int, timings: Sequence["Timing"]) -> tuple[float, float, str]:
    """GFLOP/s and GB/s, and a note on them."""
    if not isinstance(runner, Runner):
        gflops = max((timing.gflops or 0 for timing in timings), default=0) or 1
        bandwidth = max((timing.gigabytes_per_second or 0 for timing in timings), default=0) or 1
        return gflops, bandwidth, f"rates are against this model's best: {gflops:.0f} GFLOP/s, and {bandwidth:.1f} GB/s"
    from strop.backends.cpu import roofline  # it imports LLVM, which the other commands may not need

    gflops, bandwidth = roofline.peak_gflops(threads), roofline.peak_bandwidth(threads)
    limits = f"{gflops:.0f} GFLOP/s, and {bandwidth:.1f} GB/s from main memory"
    return gflops, bandwidth, f"limits on {threads} of this machine's threads: {limits}"


def _only_runner(session: Session) -> "Runner | GpuRunner":
    if not (runner := runner_of(session) or gpu_runner_of(session)):
        raise UnsupportedError("this model is compiled anew for its inputs' values, so it has no one profile")
    return runner


def _row(timing: "Timing", peak_gflops: float, peak_bandwidth: float) -> Sequence[str]:
    rate = timing.rate(peak_gflops, peak_bandwidth)
    more = len(timing.nodes) - _NODES_SHOWN
    nodes = ", ".join(_short(node) for node in timing.nodes[:_NODES_SHOWN]) + (f" and {more} more" if more > 0 else "")
    return (
        timing.kernel,
        f"{timing.microseconds:9.1f}",
        f"{timing.share:5.1%}",
        f"{rate.amount:5.1f} {rate.unit:7} {rate.of_limit:4.0%}" if rate else "",
        timing.result,
        nodes,
        timing.not_fused,
    )


def _short(source: str) -> str:
    """Its number and kind; --json has the name too."""
    head, quote, _ = source.removeprefix("node ").partition("'")
    return head + source.rpartition("' ")[2] if quote else head
