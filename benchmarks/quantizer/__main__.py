"""Compares strop's quantizer with onnxruntime.quantization, on inputs that neither has calibrated on.

It needs STROP_TEST_MODELS and the Hugging Face hub. The first table has the signal-to-noise ratio of the worst output
against the float model, and the second the accuracy on labelled inputs. ONNX Runtime gets the best of several settings,
chosen on those very inputs.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import strop
from benchmarks.quantizer import measuring
from benchmarks.quantizer.tasks import TASKS, Task

COLUMNS = ["plain", "strop", "its ONNX in ONNX Runtime", "its TFLite in LiteRT", "ONNX Runtime's best"]


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    print("|---" * len(cells) + "|")


def quantized(names: list[str]) -> Iterator[tuple[str, Task, str, strop.Graph]]:
    """Each task in each of its schemes, with the default options."""
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            task = TASKS[name](Path(os.environ["STROP_TEST_MODELS"]), Path(folder))
            for scheme in task.schemes:
                yield name, task, scheme, strop.quantize(strop.load(task.model), task.calibration, scheme=scheme)


def print_quality(names: list[str]) -> None:
    heading("model", "scheme", *COLUMNS, "speed-up")
    labelled = []
    for name, task, scheme, graph in quantized(names):
        expected, folder = measuring.in_onnx_runtime(task.model, task.held_out), task.model.parent
        plain = strop.quantize(
            strop.load(task.model), task.calibration, scheme=scheme, equalize=False, compensate=False
        )
        ours = [measuring.in_strop(task, plain, expected), *measuring.our_scores(task, graph, expected, folder)]
        theirs = measuring.their_scores(task, scheme, expected, folder)
        best, setting = max(theirs, key=lambda pair: pair[0].snr)
        ratios = [*(f"{score.snr:.1f}" for score in ours), f"{best.snr:.1f} ({setting})"]
        row(name, scheme, *ratios, f"{measuring.speedup(task, graph):.2f}×")
        if task.accuracy:
            shares = [task.accuracy(expected), *(x.accuracy for x in ours), max(x.accuracy for x, _ in theirs)]
            labelled.append([name, str(len(expected)), *(f"{share:.1%}" for share in shares)])
    if labelled:
        print()
        heading("model", "inputs", "float", *COLUMNS)
        for cells in labelled:
            row(*cells)


def print_speed(names: list[str]) -> None:
    heading("model", "scheme", "speed-up")
    for name, task, scheme, graph in quantized(names):
        row(name, scheme, f"{measuring.speedup(task, graph):.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.quantizer", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(TASKS)}")
    parser.add_argument("--speed", action="store_true", help="print only the speed-up over the float model")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(TASKS):
        parser.error(f"there is no model {min(unknown)}")
    logging.disable(logging.WARNING)
    (print_speed if arguments.speed else print_quality)(arguments.models or list(TASKS))
