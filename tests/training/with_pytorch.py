"""Judges training by PyTorch. It prints a line for each check, and fails if any is wrong.

    python-zoo -m tests.training.with_pytorch operators graphs losses programs optimizers models [--hub]

The models are small ones of each architecture, with random weights. With --hub they have their real sizes, and
all but MobileNetV2 have their real weights.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import strop
from tests.training import as_pytorch
from tests.training.cases import CASES, assert_close, random_graph, target_for

DOORS = ("pt2", "onnx")


def agrees(graph, feeds, target, backend, tolerance):
    got = strop.Trainer(graph, loss="mse", backend=backend, threads=1).gradients(feeds, target)
    expected = {name: np.zeros_like(x) for name, x in got.items()} | as_pytorch.gradients(graph, feeds, target)
    assert_close(got, expected, tolerance)


def operators(options):
    def check(case):
        for backend, dtype, tolerance in [
            ("reference", "float64", 1e-7),
            *[("native", "float32", 2e-4)] * options.native,
        ]:
            graph, feeds = case.graph(case.weights(), dtype)
            agrees(graph, feeds, target_for(graph, feeds), backend, tolerance)

    return {name: partial(check, case) for name, case in CASES.items() if not case.misleads}


def graphs(options):
    def check(seed):
        agrees(*random_graph(seed), "native" if options.native else "reference", 5e-4)

    return {f"seed={seed}": partial(check, seed) for seed in range(options.seeds)}


def saved(module, inputs, door, folder):
    path, example = Path(folder, f"model.{door}"), tuple(x[:1] if door == "onnx" else x for x in inputs.values())
    if door == "pt2":
        torch.export.save(torch.export.export(module, example), path)
    else:
        axes = {name: {0: "batch"} for name in inputs}
        options = {"input_names": list(inputs), "dynamic_axes": axes, "do_constant_folding": False}
        torch.onnx.export(module, example, path, dynamo=False, opset_version=17, **options)
    return path


class Small(nn.Module):
    def __init__(self, ending=None, *, pools=True):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.unused = nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.Linear(2, 2)
        self.fc, self.ending, self.pools = nn.Linear(6, 4), ending or nn.Identity(), pools
        for x in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(x, 0.5, 1)

    def forward(self, x):
        y = self.norm(self.conv(x)).tanh()
        return self.ending(self.fc(y.mean((2, 3))) if self.pools else y)


def losses(options):
    random = torch.Generator().manual_seed(0)
    x, shares = torch.randn(5, 2, 6, 6, generator=random), torch.rand(5, 4, generator=random).softmax(1)
    classes, pixels = torch.tensor([0, 3, -100, 1, 1]), torch.randint(6, (5, 6, 6), generator=random)

    def check(module, loss, target, theirs, plain=None):
        with tempfile.TemporaryDirectory() as folder:
            path = saved(module.eval(), {"x": x}, "onnx", folder)
            trainer = strop.Trainer(path, loss=loss, backend="reference")
        (expected := theirs((module := plain or module).eval()(x), target)).backward()
        wanted = {name: p.grad.numpy() for name, p in module.named_parameters() if p.grad is not None}
        assert_close(trainer.gradients(x.numpy(), target.numpy()), wanted, 1e-4)
        np.testing.assert_allclose(trainer.step(x.numpy(), target.numpy()), expected.item(), rtol=1e-5)

    def new_norms():
        return Small(nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)))

    entropy, binary, plainly = "cross_entropy", "binary_cross_entropy", functional.cross_entropy
    return {
        "mse": lambda: check(Small(), "mse", shares, functional.mse_loss),
        "parameters that start equal": lambda: check(new_norms(), "mse", shares, functional.mse_loss),
        "classes": lambda: check(Small(), entropy, classes, plainly),
        "probabilities": lambda: check(Small(), entropy, shares, plainly),
        "after a softmax": lambda: check(Small(nn.Softmax(1)), entropy, classes, plainly, Small()),
        "after a log-softmax": lambda: check(Small(nn.LogSoftmax(1)), entropy, classes, functional.nll_loss),
        "for each pixel": lambda: check(Small(pools=False), entropy, pixels, plainly),
        "pixels after a softmax": lambda: check(
            Small(nn.Softmax(1), pools=False), entropy, pixels, plainly, Small(pools=False)
        ),
        "binary": lambda: check(Small(), binary, shares, functional.binary_cross_entropy_with_logits),
        "after a sigmoid": lambda: check(Small(nn.Sigmoid()), binary, shares, functional.binary_cross_entropy),
        "binary after a softmax": lambda: check(Small(nn.Softmax(1)), binary, shares, functional.binary_cross_entropy),
        "a function": lambda: check(Small(), lambda b, y, t: abs(y - t), shares, functional.l1_loss),
    }


class Unusual(nn.Module):
    """Tied weights, a recurrent layer, a learnt scalar, and both ways to stop a gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm, self.head = (
            nn.Embedding(7, 4, padding_idx=0),
            nn.LSTM(4, 4, batch_first=True),
            nn.Linear(4, 7),
        )
        self.head.weight, self.temperature = self.embedding.weight, nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        y = self.lstm(self.embedding(x))[0]
        with torch.no_grad():
            size = y.abs().mean()
        return self.head(y / size * y.detach()) * self.temperature + self.head.bias.detach().sum()


def programs(options):
    def check(module, x, target, *, saves):
        """Three steps, with whatever the module changes as it runs."""
        with tempfile.TemporaryDirectory() as folder:
            model = saved(module, {"x": x}, "pt2", folder) if saves else torch.export.export(module, (x,))
            trainer = strop.Trainer(model, loss="mse", optimizer="sgd", learning_rate=0.1, backend="reference")
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (loss := functional.mse_loss(module(x), target)).backward()
            optimizer.step()
            np.testing.assert_allclose(trainer.step(x, target), loss.item(), rtol=1e-5)
        state = trainer.weights() | {v.name: v.initial for v in trainer.graph().variables}
        assert len(state) >= 7
        for key, array in state.items():
            np.testing.assert_allclose(array, module.state_dict()[key], atol=1e-5, err_msg=key)

    tokens, scores = torch.tensor([[1, 5, 1], [0, 6, 2]]), torch.linspace(-1, 1, 42).reshape(2, 3, 7)
    pictures = torch.linspace(-1, 1, 144).sin().reshape(2, 2, 6, 6)
    return {
        "in a file": lambda: check(Unusual(), tokens, scores, saves=True),
        "in memory": lambda: check(Unusual(), tokens, scores, saves=False),
        "a batch norm in training mode": lambda: check(Small().train(), pictures, scores[:, 0, :4], saves=True),
    }


def optimizers(options):
    def check(name, kind, rate, **settings):
        """50 steps on changing batches, with the rate halved on the way."""
        module, random = Small().eval(), torch.Generator().manual_seed(0)
        batches = [
            torch.randn(5, 2, 6, 6, generator=random) + torch.randn(5, 2, 1, 1, generator=random) for _ in range(50)
        ]
        with tempfile.TemporaryDirectory() as folder:
            path = saved(module, {"x": batches[0]}, options.doors[0], folder)
            trainer = strop.Trainer(path, optimizer=name, learning_rate=rate, threads=1, **settings)
        optimizer = kind(module.parameters(), rate, **{key.replace("epsilon", "eps"): x for key, x in settings.items()})
        ours, theirs = [], []
        for step, x in enumerate(batches):
            trainer.learning_rate = optimizer.param_groups[0]["lr"] = rate / (1 + step // 30)
            labels = (x.mean((2, 3)) > 0).long() @ torch.tensor([1, 2])
            optimizer.zero_grad()
            (loss := functional.cross_entropy(module(x), labels)).backward()
            optimizer.step()
            ours.append(trainer.step(x.numpy(), labels.numpy()))
            theirs.append(loss.item())
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
        for key, weights in trainer.weights().items():
            np.testing.assert_allclose(weights, module.state_dict()[key], atol=1e-4, err_msg=key)
        assert np.mean(ours[-10:]) < 0.9 * np.mean(ours[:10])
        return f"the losses differ by {np.abs(np.divide(ours, theirs) - 1).max():.0e}"

    optim = torch.optim
    return {
        "sgd": partial(check, "sgd", optim.SGD, 0.3),
        "momentum": partial(check, "sgd", optim.SGD, 0.1, momentum=0.9, weight_decay=0.01),
        "adam": partial(check, "adam", optim.Adam, 0.02),
        "adam, with settings": partial(
            check, "adam", optim.Adam, 0.02, betas=(0.0, 0.9), epsilon=1e-3, weight_decay=0.01
        ),
        "adamw": partial(check, "adamw", optim.AdamW, 0.02),
    }


LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER = {"d_model": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 64}
WHISPER |= {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
MODELS = {  # the repository, its input, the class, and the settings and the input of a small one
    "ResNet-50": (
        *("microsoft/resnet-50", (2, 3, 224, 224), "ResNet"),
        *({"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]}, (2, 3, 32, 32)),
    ),
    "MobileNetV2": (
        None,
        (2, 3, 224, 224),
        "MobileNetV2",
        {"depth_multiplier": 0.25},
        (2, 3, 32, 32),
    ),
    "DINOv2-small": ("facebook/dinov2-small", (2, 3, 224, 224), "Dinov2", LAYERS | {"image_size": 42}, (2, 3, 28, 28)),
    "MiniLM": (
        "sentence-transformers/all-MiniLM-L6-v2",
        (4, 64),
        "Bert",
        LAYERS | {"intermediate_size": 64, "vocab_size": 99},
        (3, 9),
    ),
    "Whisper's encoder": ("openai/whisper-tiny", (1, 80, 3000), "Whisper", WHISPER, (2, 80, 40)),
}


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        mask = {} if x.is_floating_point() else {"attention_mask": (x > 0).long()}
        return self.model(x, **mask).last_hidden_state


def network(name, hub):
    import transformers

    from tests.zoo.networks import randomise

    repository, shape, family, settings, small_shape = MODELS[name]
    kind = getattr(transformers, f"{family}Model")
    torch.manual_seed(0)
    is_trained = hub and repository
    model = kind.from_pretrained(repository) if is_trained else kind(kind.config_class(**{} if hub else settings))
    model, shape = model.encoder if family == "Whisper" else model, shape if hub else small_shape
    x = torch.randn(shape) if len(shape) > 2 else torch.randint(1, model.config.vocab_size, shape)
    if len(shape) == 2:
        x[0, shape[1] // 2 :] = 0  # padding
    module = Hidden(model).requires_grad_()
    if not is_trained:
        torch.no_grad()(randomise)(module)
        for norm in (layer for layer in module.eval().modules() if isinstance(layer, nn.BatchNorm2d)):
            norm.train().momentum = 1.0
        with torch.no_grad():
            module(torch.randn(32, *shape[1:]) if x.is_floating_point() else x)  # sets the norms' statistics
    return module.eval(), x


def distance(got, expected):
    """The largest relative error of any parameter's gradient, in the Euclidean norm.

    Some are zero but for rounding, as that of a bias on attention's keys is. So each is allowed a share of the rest.
    """
    sizes = {name: np.linalg.norm(x) for name, x in expected.items()}
    floor = np.median(list(sizes.values())) * 1e-2
    return max(np.linalg.norm(got[name] - x) / max(sizes[name], floor) for name, x in expected.items())


def models(options):
    def check(name):
        """The judge is PyTorch in float64. In float32 it has errors too, since ReLUs near zero fall either way."""
        module, x = network(name, options.hub)
        with torch.no_grad():
            target = torch.randn(module(x).shape)

        def theirs(dtype):
            twin = copy.deepcopy(module).to(dtype)
            functional.mse_loss(twin(x.to(dtype) if x.is_floating_point() else x), target.to(dtype)).backward()
            return {key: p.grad.numpy() for key, p in twin.named_parameters() if p.grad is not None}

        expected = theirs(torch.float64)
        errors = {"PyTorch": distance(theirs(torch.float32), expected)}
        for door in options.doors:
            with tempfile.TemporaryDirectory() as folder:
                backend = "native" if options.native else "reference"
                trainer = strop.Trainer(saved(module, {"x": x}, door, folder), loss="mse", backend=backend, threads=1)
            got = trainer.gradients(x.numpy(), target.numpy())
            assert got.keys() == expected.keys(), got.keys() ^ expected.keys()
            if door == "onnx" and name == "MiniLM":  # ONNX does not say that the padding token is not trained
                got["model.embeddings.word_embeddings.weight"][0] = 0
            errors[door] = distance(got, expected)
        said = ", ".join(f"{door} {error:.1e}" for door, error in errors.items())
        assert max(errors.values()) < 1e-3 + 4 * errors["PyTorch"], said
        return f"{len(expected)} gradients; errors: {said}"

    return {name: partial(check, name) for name in MODELS}


def main():
    parts = {part.__name__: part for part in (operators, graphs, losses, programs, optimizers, models)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=300, help="how many random graphs")
    parser.add_argument("--hub", action="store_true")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS, help="the formats that models come in")
    parser.add_argument("--reference", dest="native", action="store_false", help="compile only the optimizers' steps")
    parser.add_argument("--only", action="append")
    options, wrong = parser.parse_args(), 0
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for part in options.parts:
        for name, check in parts[part](options).items():
            if options.only and name not in options.only:
                continue
            try:
                print(f"right {part}, {name}: {check() or ''}", flush=True)
            except Exception:
                wrong += 1
                print(f"WRONG {part}, {name}: {traceback.format_exc(-3)}", flush=True)
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
