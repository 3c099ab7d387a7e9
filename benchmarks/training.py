"""A training step's time and memory, against Samsung's onert and eager PyTorch. Prints a Markdown table. Linux only.

    python-zoo -m benchmarks.training [--threads N] [resnet8] [resnet18] [minilm]

Each engine has a process of its own, since onert can crash, and so that its memory is its own. They step in turns.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

BATCH, TOKENS, RATE = 8, 128, 1e-5
RIVALS = {"resnet8": ["onert"], "resnet18": ["pytorch", "pytorch-channels-last"], "minilm": ["pytorch"]}
CLASSES = {"resnet8": 10, "resnet18": 1000, "minilm": 2}
Step = Callable[[], float]


def batch_of(name: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    random = np.random.default_rng(0)
    if name == "minilm":
        feeds = {"input_ids": random.integers(0, 30522, (BATCH, TOKENS)), "mask": np.ones((BATCH, TOKENS), np.int64)}
        feeds["mask"][0, TOKENS // 2 :] = 0
    elif name == "resnet18":
        feeds = {"x": random.standard_normal((BATCH, 3, 224, 224), np.float32)}
    else:
        feeds = {"input_1": random.random((BATCH, 32, 32, 3), np.float32) * 255}
    return feeds, random.integers(0, CLASSES[name], BATCH)


def module_of(name: str):
    """In evaluation mode, so that both engines leave out dropout and keep the norms' statistics."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.body = nn.Sequential(*layer(inputs, outputs, 3, stride), nn.ReLU(True), *layer(outputs, outputs, 3, 1))
            self.shortcut = nn.Sequential(*layer(inputs, outputs, 1, stride) if stride > 1 else ())

        def forward(self, x):
            return self.body(x).add_(self.shortcut(x)).relu_()

    class Classifier(nn.Module):
        def __init__(self):
            from transformers import BertConfig, BertModel

            super().__init__()
            config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
            self.model, self.head = BertModel(config, add_pooling_layer=False), nn.Linear(384, CLASSES[name])

        def forward(self, input_ids, mask):
            hidden = self.model(input_ids, mask).last_hidden_state
            return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def layer(inputs, outputs, size, stride):
        return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)

    class ResNet(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    torch.manual_seed(0)
    if name == "minilm":
        return Classifier().eval()
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(a, b, b // a) for a, b in itertools.pairwise(widths)]
    stem = *layer(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    return ResNet(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).eval()


def model_file(name: str, folder: Path) -> Path:
    if name == "resnet8":
        return Path(os.environ["STROP_TEST_MODELS"], "tflite/mlperf_resnet8_fp32.tflite")
    if not (path := folder / f"{name}.pt2").exists():
        import torch

        example = tuple(map(torch.from_numpy, batch_of(name)[0].values()))
        torch.export.save(torch.export.export(module_of(name), example), path)
    return path


def with_strop(name: str, path: str, threads: int) -> Callable[[], Step]:
    from strop.training import Trainer

    def start() -> Step:
        options = {"optimizer": "adam", "epsilon": 1e-7} if name == "resnet8" else {}
        trainer, (feeds, labels) = Trainer(path, learning_rate=RATE, threads=threads, **options), batch_of(name)
        return lambda: trainer.step(feeds, labels)

    return start


def with_pytorch(name: str, path: str, threads: int, *, channels_last: bool = False) -> Callable[[], Step]:
    import torch

    if name == "minilm":
        from transformers import BertModel  # noqa: F401, so that it counts as an import
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # likewise
    torch.set_num_threads(threads)

    def start() -> Step:
        module, (feeds, labels) = module_of(name), batch_of(name)
        inputs, wanted = list(map(torch.from_numpy, feeds.values())), torch.from_numpy(labels)
        if channels_last:
            module, *inputs = (x.to(memory_format=torch.channels_last) for x in (module, *inputs))
        optimizer = torch.optim.AdamW(module.parameters(), RATE)

        def step() -> float:
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(module(*inputs), wanted)).backward()
            optimizer.step()
            return loss.item()

        return step

    return start


def with_onert(name: str, path: str, threads: int) -> Callable[[], Step]:
    os.environ["NUM_THREADS"] = str(threads)
    from onert.experimental import train

    def start() -> Step:
        session, (feeds, labels) = train.session(path), batch_of(name)
        session.compile(train.optimizer.Adam(RATE), train.losses.CategoricalCrossentropy(), batch_size=BATCH)
        wanted = np.eye(CLASSES[name], dtype=np.float32)[labels]
        return lambda: session.train_step(list(feeds.values()), [wanted])["loss"][0]

    return start


ENGINES = {
    "strop": with_strop,
    "strop-cached": with_strop,  # it takes its first step after the other has compiled
    "pytorch": with_pytorch,
    "pytorch-channels-last": lambda *arguments: with_pytorch(*arguments, channels_last=True),
    "onert": with_onert,
}


def _megabytes(field: str) -> float:
    return next(int(x.split()[1]) for x in Path("/proc/self/status").read_text().splitlines() if field in x) / 1024


def serve(engine: str, name: str, path: str, threads: str) -> None:
    """Takes a step for each line of input. It answers with the seconds, the loss, and its memory: the peak, and what
    it held once it had imported its engine."""
    with contextlib.redirect_stdout(sys.stderr):
        start = ENGINES[engine](name, path, int(threads))
        imported, step = _megabytes("VmRSS"), start()
    for _ in sys.stdin:
        began, loss = time.perf_counter(), step()
        print(time.perf_counter() - began, loss, _megabytes("VmHWM"), imported, flush=True)


def race(name: str, path: Path, threads: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        workers, cache = {}, {"STROP_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        for engine in ("strop", "strop-cached", *RIVALS[name]):
            command = [sys.executable, "-m", "benchmarks.training", "--serve", engine, name, str(path), str(threads)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            workers[engine] = stack.enter_context(
                subprocess.Popen(command, text=True, bufsize=1, env=os.environ | cache, **pipes)
            )
        answers: dict[str, list[list[float]]] = {engine: [] for engine in workers}
        for _ in range(2 + rounds):  # the first two compile and warm up
            for engine, worker in workers.items():
                time.sleep(0.05)  # until the last one's threads have stopped spinning
                print(file=worker.stdin)
                if not (line := worker.stdout.readline()):
                    raise SystemExit(f"this failed: {' '.join(worker.args)}")
                answers[engine].append(list(map(float, line.split())))
    for engine, rows in answers.items():
        seconds, ours = ([row[0] for row in answers[key][2:]] for key in (engine, "strop"))
        ratio = statistics.median(theirs / own for theirs, own in zip(seconds, ours, strict=True))
        _, last, peak, imported = rows[-1]
        cells = [name, engine, f"{statistics.median(seconds) * 1000:.1f}", f"{ratio:.2f}", f"{peak:.0f}"]
        print(
            "|",
            " | ".join([*cells, f"{peak - imported:.0f}", f"{rows[0][0]:.1f}", f"{rows[0][1]:.4f}", f"{last:.4f}"]),
            "|",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(RIVALS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the exported models")
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
        return
    print("| model | engine | ms | ÷ strop | peak MB | less imports | first step, s | first loss | last loss |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            race(name, model_file(name, options.folder or Path(scratch)), options.threads, options.rounds)


if __name__ == "__main__":
    main()
