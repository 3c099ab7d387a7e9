"""Tengine's spatial operators as plain loops over NCHW arrays. No package has Tengine itself."""

import itertools
import math

import numpy as np


def conv(x, w, bias=0, stride=(1, 1), dilation=(1, 1), pads=((0, 0), (0, 0)), groups=1):
    x, (outputs, inputs, *size) = np.pad(x, [(0, 0), (0, 0), *pads]), w.shape
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    y = np.zeros((len(x), outputs, *((x.shape[2 + i] - spans[i]) // stride[i] + 1 for i in range(2))))
    for n, o, i, j in np.ndindex(y.shape):
        first, top, left = o // (outputs // groups) * inputs, i * stride[0], j * stride[1]
        patch = x[n, first : first + inputs, top : top + spans[0] : dilation[0], left : left + spans[1] : dilation[1]]
        y[n, o, i, j] = (patch * w[o]).sum()
    return y + np.reshape(bias, (-1, 1, 1))


def deconv(x, w, bias, stride, pads, extra=(0, 0), groups=1):
    inputs, per_group, kh, kw = w.shape
    full = [(x.shape[2 + i] - 1) * stride[i] + w.shape[2 + i] + extra[i] for i in range(2)]
    y = np.zeros((len(x), per_group * groups, *full))
    for n, c, i, j in np.ndindex(x.shape):
        first, top, left = c // (inputs // groups) * per_group, i * stride[0], j * stride[1]
        y[n, first : first + per_group, top : top + kh, left : left + kw] += x[n, c, i, j] * w[c]
    return y[..., pads[0][0] : full[0] - pads[0][1], pads[1][0] : full[1] - pads[1][1]] + bias.reshape(-1, 1, 1)


def pool(x, average, k, s, p, flavor):
    def spans(n):
        if p < 0:
            count = math.ceil(n / s)
            before = max(0, (count - 1) * s + k - n) // 2
        elif flavor == 1:
            count, before = math.ceil((n + 2 * p - k) / s) + 1, p
            count -= p > 0 and (count - 1) * s >= n + p
        else:
            count, before = ((n + p - k) // s + 1, p // 2) if flavor == 2 else ((n + 2 * p - k) // s + 1, p)
        return [(i * s - before, min(i * s - before + k, n + before)) for i in range(count)]

    rows, columns = map(spans, x.shape[2:])
    y = np.zeros((*x.shape[:2], len(rows), len(columns)))
    for (i, (top, bottom)), (j, (left, right)) in itertools.product(enumerate(rows), enumerate(columns)):
        real = x[..., max(top, 0) : bottom, max(left, 0) : right]
        cells = (bottom - top) * (right - left) if flavor else real[0, 0].size
        y[..., i, j] = real.sum((2, 3)) / cells if average else real.max((2, 3))
    return y


def nearest(x, scales):
    for axis, scale in enumerate(map(np.float32, scales), 2):
        x = x.take([int(np.float32(i) / scale) for i in range(int(np.float32(x.shape[axis]) * scale))], axis)
    return x


def bilinear(x, size, aligned=False):
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        places = np.linspace(0, old - 1, new) if aligned else (np.arange(new) + 0.5) * old / new - 0.5
        x = np.apply_along_axis(lambda row, at=places: np.interp(at, np.arange(len(row)), row), axis, x)
    return x


def priors(grid, image, sides, variances):
    """`sides` are each box's width and height."""
    boxes = [
        np.array([-w, -h, w, h]) / 2 / image + (np.array([column, row] * 2) + 0.5) / grid
        for row, column in np.ndindex(grid, grid)
        for w, h in sides
    ]
    return np.stack([np.ravel(boxes).clip(0, 1), np.tile(variances, len(boxes))])[None, ..., None]
