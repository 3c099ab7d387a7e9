"""Races llama.cpp on GGUF files, in turns. It needs `llama-cpp-python`, built for this CPU. Prints a Markdown table."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import strop
from strop.language.checkpoint import open_checkpoint

STEPS = 16  # tokens that are decoded after each prompt
PIECE = 512  # tokens of text that the loss is measured on at a time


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


def losses(paths: list[Path], original: Path, text: str, pieces: int) -> None:
    """Prints the mean Kullback-Leibler divergence from llama.cpp's logits for the original, and the perplexity."""
    import llama_cpp

    def theirs(file: Path) -> Callable[[list[int]], np.ndarray]:
        model = llama_cpp.Llama(
            str(file), n_ctx=PIECE, n_threads_batch=1, logits_all=True, flash_attn=True, verbose=False
        )

        def logits(tokens: list[int]) -> np.ndarray:
            model.reset()
            model.eval(tokens)
            return model.scores[: len(tokens)]

        return logits

    def ours(file: Path) -> Callable[[list[int]], np.ndarray]:
        model = strop.LanguageModel(file, threads=1)
        return lambda tokens: model.start().feed(tokens, every=True)

    engines = {(original, "llama.cpp"): theirs(original)} | {(path, "strop"): ours(path) for path in paths}
    engines |= {(path, "llama.cpp"): theirs(path) for path in paths if path.suffix == ".gguf"}
    tokens = open_checkpoint(original).tokenizer.encode(" ".join(text.split()))
    found = {key: [] for key in engines}
    for piece in np.reshape(tokens[: pieces * PIECE], (pieces, PIECE)).tolist():
        want = None
        for key, engine in engines.items():
            got = log_softmax(engine(piece))
            want = got if want is None else want
            found[key].append([(np.exp(want) * (want - got)).sum(1).mean(), -got[range(PIECE - 1), piece[1:]].mean()])
    print("| file | MB | engine | divergence | perplexity |\n|---|--:|---|--:|--:|")
    for (path, engine), rows in found.items():
        divergence, entropy = np.mean(rows, 0)
        print(
            f"| {path.name} | {path.stat().st_size / 1e6:.1f} | {engine} | {divergence:.5f} | {np.exp(entropy):.3f} |"
        )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--original", type=Path, help="the F16 file: measure the divergence from it, and not speed")
    parser.add_argument("--text", type=Path, help="to measure that on. By default, Python's documentation")
    parser.add_argument("--pieces", type=int, default=16, help=f"of {PIECE} tokens of that text")
    options = parser.parse_args()
    if options.original:
        text = options.text.read_text("utf-8") if options.text else topics["types"] + topics["specialnames"]
        losses(options.files, options.original, text, options.pieces)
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
