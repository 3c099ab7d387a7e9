"""Small classifiers, and something for them to learn."""

import numpy as np

import strop


def classifier(classes=3, batch="n", *, softmax=True):
    random, b = np.random.default_rng(0), strop.GraphBuilder()

    def weights(name, *shape):
        return b.weights(random.standard_normal(shape) * 0.3, name=name)

    x = b.conv(b.input("x", [batch, 3, 8, 8]), weights("conv.weight", 8, 3, 3, 3), padding=1)
    x = b.batch_norm(x, weights("norm.weight", 8) + 1, weights("norm.bias", 8), weights("norm.mean", 8), np.ones(8))
    x = b.dense(
        b.global_avg_pool(b.max_pool(b.relu(x), 2)), weights("fc.weight", classes, 8), weights("fc.bias", classes)
    )
    b.output("y", b.softmax(x) if softmax else x)
    return b.graph()


def batch(size=6, seed=0):
    """A picture's class is its brightest channel."""
    labels = np.arange(size) % 3
    x = np.random.default_rng(seed).random((size, 3, 8, 8), np.float32) / 2
    x[np.arange(size), labels] += 0.5
    return x, labels
