"""Races llama.cpp on GGUF files, in turns. It needs `llama-cpp-python`, built for this CPU. Prints a Markdown table."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import strop

STEPS = 16  # tokens that are decoded after each prompt


def timed(work: Callable[[], object]) -> float:
    time.sleep(0.05)  # the other engine's threads go idle
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turn(feed: Callable[[list[int]], object], tokens: list[int]) -> tuple[float, float]:
    """Tokens a second, for the prompt and for the steps after it."""
    prompt, steps = tokens[:-STEPS], tokens[-STEPS:]
    return len(prompt) / timed(lambda: feed(prompt)), STEPS / timed(lambda: [feed([token]) for token in steps])


def race(path: Path, threads: int, context: int, rounds: int) -> np.ndarray:
    """[round, strop or llama.cpp, prompt or steps]"""
    import llama_cpp

    ours = strop.LanguageModel(path, threads=threads)
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    theirs = llama_cpp.Llama(str(path), n_ctx=context + 256, **settings)
    tokens = np.random.default_rng(0).integers(100, 10_000, context + STEPS).tolist()
    logits = ours.start().feed(tokens[:8])
    theirs.eval(tokens[:8])
    expected = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(theirs.ctx, -1), logits.shape)
    assert np.corrcoef(logits, expected)[0, 1] > 0.98, "the two engines disagree"
    speeds = []
    for _ in range(rounds):
        theirs.reset()
        speeds.append([turn(ours.start().feed, tokens), turn(theirs.eval, tokens)])
    return np.array(speeds)


def together(path: Path, threads: int, rounds: int) -> float:
    """The tokens a second of four sequences at once, against those of one."""
    model = strop.LanguageModel(path, threads=threads)
    sequences = [model.start() for _ in range(5)]
    for sequence in sequences:
        sequence.feed(range(100, 228))

    def steps(some: list) -> float:
        return timed(lambda: [model.feed([(sequence, [100]) for sequence in some]) for _ in range(STEPS)])

    return statistics.median(4 * steps(sequences[:1]) / steps(sequences[1:]) for _ in range(rounds))


def divergences(path: Path, original: Path) -> list[float]:
    """Of strop and of llama.cpp: the mean Kullback-Leibler divergence from llama.cpp's logits for the original."""
    import llama_cpp

    def theirs(file: Path) -> np.ndarray:
        model = llama_cpp.Llama(str(file), n_ctx=len(tokens), logits_all=True, flash_attn=True, verbose=False)
        model.eval(tokens)
        return model.scores[: len(tokens)].copy()

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        logits = logits - logits.max(1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    ours = strop.LanguageModel(path)
    tokens = ours.encode(" ".join(topics["exceptions"].split() + topics["objects"].split()))[:512]
    want, *got = map(log_softmax, (theirs(original), ours.start().feed(tokens, every=True), theirs(path)))
    return [float((np.exp(want) * (want - x)).sum(1).mean()) for x in got]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--original", type=Path, help="the F16 file: measure the divergence from it, and not speed")
    options = parser.parse_args()
    if options.original:
        print("| file | strop's divergence | llama.cpp's | ratio |\n|---|--:|--:|--:|")
        for path in options.files:
            ours, theirs = divergences(path, options.original)
            print(f"| {path.stem} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.2f} |", flush=True)
        return
    print("| file | threads | context | prompt | llama.cpp | ratio | decoding | llama.cpp | ratio | four at once |")
    print("|---|" + "--:|" * 9)
    ratios = []
    for path in options.files:
        for threads in options.threads:
            for context in options.contexts:
                speeds = race(path, threads, context, options.rounds)
                ratios.append(ratio := np.median(speeds[:, 0] / speeds[:, 1], 0))
                cells = [f"{a:.0f} | {b:.0f} | {r:.2f}" for a, b, r in zip(*np.median(speeds, 0), ratio, strict=True)]
                four = f"{together(path, threads, options.rounds):.1f}×" if context == 128 else ""
                print(f"| {path.stem} | {threads} | {context:,} | {' | '.join(cells)} | {four} |", flush=True)
    means, lowest = np.exp(np.log(ratios).mean(0)), np.min(ratios, 0)
    print()
    for what, mean, least in zip(("Prompts", "Decoding"), means, lowest, strict=True):
        print(f"- {what}: geometric mean {mean:.2f}×, lowest {least:.2f}×.")


if __name__ == "__main__":
    main()
