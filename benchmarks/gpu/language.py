"""A language model on a GPU, against the same model on the CPU."""

import statistics
from pathlib import Path

import numpy as np

from benchmarks.cases import relative_error
from benchmarks.gpu.engines import Settings

_PROMPT = "The first time that I saw the sea, I was"
_TOKENS = 16
_CONTEXT = 128


def check_and_time(path: Path, settings: Settings, rounds: int) -> tuple[bool, str]:
    """Whether the greedy tokens are the CPU's, and a line for the report."""
    import strop
    from benchmarks.language import STEPS, turn

    gpu = strop.LanguageModel(path, device=settings.device, precision=settings.precision)
    cpu = strop.LanguageModel(path)
    ours, theirs, tokens = gpu.start(), cpu.start(), cpu.encode(_PROMPT)
    same, errors = 0, []
    for _ in range(_TOKENS):  # both go on from the CPU's token, so that one difference counts once
        got, want = ours.feed(tokens), theirs.feed(tokens)
        tokens = [int(want.argmax())]
        same += int(got.argmax()) == tokens[0]
        errors.append(relative_error(got, want))
    tokens = np.random.default_rng(0).integers(0, gpu.vocabulary, min(_CONTEXT + STEPS, gpu.context)).tolist()
    speeds = [turn(gpu.start().feed, tokens) for _ in range(1 + rounds)][1:]
    prompt, decoding = map(statistics.median, zip(*speeds, strict=True))
    return same == _TOKENS, (
        f"on {' and '.join(gpu.devices)}: {same} of {_TOKENS} greedy tokens are the CPU's, and the logits are off by "
        f"{np.max(errors):.2g} at most. {prompt:,.1f} tokens/s for a prompt of {len(tokens) - STEPS}, "
        f"and {decoding:,.1f} after it"
    )
