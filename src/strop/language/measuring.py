"""Times a language model on made-up tokens, for `strop bench` and `strop profile`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from strop.analysis.profiling import Timing, time_steps
from strop.errors import InputError
from strop.ir.types import I32
from strop.language.engine import Engine

if TYPE_CHECKING:
    from strop.runtime.gpu.runner import GpuRunner
    from strop.runtime.runner import Runner


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 128
    reply_tokens: int = 32
    sequences: int = 1

    def tokens(self, engine: Engine) -> list[int]:
        if (count := self.prompt_tokens + self.reply_tokens) > engine.context:
            raise InputError(f"{count:,} tokens of prompt and reply do not fit in the context of {engine.context:,}")
        return list(np.random.default_rng(0).integers(engine.vocabulary, size=count).tolist())


def time_reply(engine: Engine, work: Workload) -> tuple[float, float]:
    """The seconds for the prompts, and those for the replies, which are fed a token at a time."""
    tokens, sequences = work.tokens(engine), [engine.start() for _ in range(work.sequences)]
    start = time.perf_counter()
    engine.feed([(sequence, tokens[: work.prompt_tokens]) for sequence in sequences])
    middle = time.perf_counter()
    for token in tokens[work.prompt_tokens :]:
        engine.feed([(sequence, [token]) for sequence in sequences])
    return middle - start, time.perf_counter() - middle


def time_kernels(
    engine: Engine, work: Workload, seconds: float, runs: int | None
) -> tuple[Runner | GpuRunner, list[Timing]]:
    """Of the last pass: the reply's last token, or the prompt's last piece if there is no reply."""
    tokens = work.tokens(engine)
    sequences = [engine.start() for _ in range(min(work.sequences, engine.caches.together))]
    count = 1 if work.reply_tokens else min(work.prompt_tokens, engine.caches.piece)
    if before := tokens[:-count]:
        engine.feed([(sequence, before) for sequence in sequences])
    inputs, variables = engine.prepare(sequences, [tokens[-count:]] * len(sequences))
    inputs.append(np.arange(count - 1, count * len(sequences), count, dtype=I32))
    lengths = {x: x.shape[0] for x, state in zip(variables.each, engine.backend.state, strict=True) if state.grows}

    def shorten() -> None:
        for variable, length in lengths.items():
            variable.lengthen(length)

    runner = cast("Runner | GpuRunner", engine.backend)
    return runner, time_steps(runner, inputs, seconds, runs, variables, shorten)
