"""A small network of depthwise layers, trained here on scikit-learn's digits.

The pictures and their labels are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, in the
UCI Machine Learning Repository.
"""

import numpy as np
from sklearn.datasets import load_digits

import strop

_TRAINING, _STEPS, _BATCH = 1000, 1500, 32


def digits() -> list[tuple[np.ndarray, np.ndarray]]:
    """The pictures and labels to train on, and the 797 others."""
    data = load_digits()
    pictures = data.images[:, None].astype(np.float32) / 16
    return [(pictures[part], data.target[part]) for part in (slice(_TRAINING), slice(_TRAINING, None))]


def trained(pictures: np.ndarray, labels: np.ndarray) -> strop.Graph:
    b, random = strop.GraphBuilder(), np.random.default_rng(0)

    def parameters(*shape: int) -> tuple[np.ndarray, np.ndarray]:
        weights = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        return weights.astype(np.float32), random.normal(0, 0.01, shape[0]).astype(np.float32)

    x = b.relu(b.conv(b.input("image", ["batch", 1, 8, 8]), *parameters(16, 1, 3, 3), padding=1))
    for inputs, outputs, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1)):
        x = b.relu(b.conv(x, *parameters(inputs, 1, 3, 3), stride=stride, padding=1, groups=inputs))
        x = b.relu(b.conv(x, *parameters(outputs, inputs, 1, 1)))
    b.output("logits", b.dense(b.global_avg_pool(x), *parameters(10, 64)))
    trainer = strop.Trainer(b.graph(), seed=0, threads=1)
    for step in range(_STEPS):
        trainer.learning_rate, batch = 5e-3 * (1 - step / _STEPS), random.choice(len(labels), _BATCH)
        trainer.step(pictures[batch], labels[batch])
    return trainer.graph()
