"""torch.compile with strop, against eager PyTorch and Inductor: `python-zoo -m benchmarks.pytorch [NAME ...]`.

The networks have their real sizes and random weights. Everything runs on one thread, and every figure is CPU time, with
that of Inductor's C++ compiler. Both compilers start with an empty cache, once a tiny function has warmed them up.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch
import torch._inductor.config
import transformers
from transformers.models.whisper.modeling_whisper import WhisperEncoder

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}


def picture():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def text():
    return {"input_ids": torch.randint(1000, (1, 128)), "attention_mask": torch.ones(1, 128, dtype=torch.int64)}


NETWORKS = {
    "ResNet-50": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), picture),
    "MobileNetV2": (lambda: transformers.MobileNetV2Model(transformers.MobileNetV2Config()), picture),
    "DINOv2-small": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(**DINOV2)), picture),
    "MiniLM": (lambda: transformers.BertModel(transformers.BertConfig(**MINILM)), text),
    "Whisper-tiny-encoder": (
        lambda: WhisperEncoder._from_config(transformers.WhisperConfig()),
        lambda: {"input_features": torch.randn(1, 80, 3000)},
    ),
}


def cpu_time():
    return time.process_time() + os.times().children_user + os.times().children_system


def timed(function, feeds):
    start = cpu_time()
    result = function(**feeds).last_hidden_state
    return cpu_time() - start, result


def calibrated(module, feeds):
    """With batch norms that know their inputs' statistics. Otherwise a deep network's values dwindle to subnormals."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    module.train()(**feeds)
    return module.eval()


def prepared(name, backends):
    """Each contender as a function, the inputs, and each compiler's time."""
    torch.manual_seed(0)
    torch.compiler.reset()
    feeds = NETWORKS[name][1]()
    module = calibrated(NETWORKS[name][0](), feeds)
    runs, compiling = {"eager": module}, {}
    expected = timed(module, feeds)[1]
    for backend in backends:
        runs[backend] = torch.compile(module, backend=backend)
        compiling[backend], result = timed(runs[backend], feeds)
        if (error := float((result - expected).abs().max() / expected.abs().max())) > 1e-3:
            raise SystemExit(f"{backend} is wrong on {name} by {error:.1e}")
    return runs, feeds, compiling


def best_times(runs, feeds, rounds):
    """Interleaved. Each runs twice in its turn, so that it has the CPU's caches to itself."""
    turns = [{name: min(timed(run, feeds)[0] for _ in range(2)) for name, run in runs.items()} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in runs}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NETWORKS), metavar="NAME", help=", ".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=8)
    options, backends = parser.parse_args(), ("inductor", "strop")
    torch.set_num_threads(1)
    for backend in backends:
        torch.compile(lambda x: x.exp() + 1, backend=backend)(torch.ones(64))
    print("| network | eager, ms | Inductor, ms | strop, ms | speed-up | Inductor compiles, s | strop compiles, s |")
    print("|---" * 7 + "|")
    speedups, shares = [], []
    for name in options.names:
        runs, feeds, compiling = prepared(name, backends)
        best = best_times(runs, feeds, options.rounds)
        speedups.append(min(best["eager"], best["inductor"]) / best["strop"])
        shares.append(compiling["strop"] / compiling["inductor"])
        cells = [f"{1000 * x:.1f}" for x in best.values()] + [f"{speedups[-1]:.2f}"]
        print("|", " | ".join([name, *cells, *(f"{x:.1f}" for x in compiling.values())]), "|", flush=True)
    speedup, share = map(statistics.geometric_mean, (speedups, shares))
    print(f"By geometric mean, strop is {speedup:.2f} times as fast, and compiles in {share:.2f} of Inductor's time.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "STROP_CACHE_DIR": f"{folder}/strop"}
        with torch._inductor.config.patch(compile_threads=1):  # a pool's processes would not be counted
            main()
