"""Saves small programs that between them hold most operators, for the mutation campaign to start from.

python-zoo -m tests.formats.pytorch.in_pytorch.originals FOLDER
"""

import sys
from pathlib import Path

import torch
from torch.nn import functional as f
from torch.utils._pytree import tree_leaves

from tests.formats.pytorch.in_pytorch.export_checks import FUNCTIONS, Function, remember

ON_IMAGES = [
    lambda m, x: [
        f.conv2d(x, m.w, m.v, 2, 1),
        f.conv_transpose2d(x, m.w, None, 2, 1, 1),
        f.conv1d(x[0], m.w[..., 0], padding="same"),
    ],
    lambda m, x: [
        f.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        f.avg_pool2d(x, 2, divisor_override=3),
        f.avg_pool1d(x[0], 2),
    ],
    lambda m, x: [
        f.adaptive_avg_pool2d(x, (3, 2)),
        f.adaptive_max_pool2d(x, 3),
        f.fold(f.unfold(x, 2), (4, 4), 2),
        f.pixel_shuffle(x, 2),
    ],
    lambda m, x: [
        f.interpolate(x, (5, 7)),
        f.interpolate(x, scale_factor=1.5, mode="bilinear"),
        f.interpolate(x, 3, mode="bicubic", antialias=True),
    ],
    lambda m, x: [
        f.grid_sample(x, x[..., :2], align_corners=True),
        f.affine_grid(m.w[:, 0, :2], (4, 1, 2, 2), False),
        f.channel_shuffle(x, 2),
    ],
    lambda m, x: [
        f.batch_norm(x, m.v, m.v.abs(), m.v, m.v),
        f.instance_norm(x, m.v * 1, m.v * 1),
        f.group_norm(x, 2, m.v),
        f.layer_norm(x, [4], m.v),
        f.rms_norm(x, [4]),
    ],
    lambda m, x: [
        f.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x > 0, enable_gqa=True),
        f.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
    lambda m, x: [
        f.linear(x, m.w[..., 0, 0], m.v),
        torch.einsum("bcij,bcjk->bik", x, x),
        torch.tensordot(x, x[0], 2),
        x[0].baddbmm(x[0], x[0], beta=2),
        torch.cdist(x, x),
    ],
    lambda m, x: [
        f.pad(x, (1, -1, 2, 0), value=2),
        f.pad(x, (1, 1, 0, 1), "reflect"),
        x.roll(1, 2),
        x.flip(1),
        x.repeat(2, 1, 1, 1),
        x.repeat_interleave(2, 1),
        x.diff(),
    ],
    lambda m, x: [
        x.unbind(1),
        x.chunk(3, 2),
        x.tensor_split(3, 1),
        x.movedim(1, 3),
        x.unflatten(1, (2, -1)),
        x.unfold(2, 2, 1),
        x[:, :1].squeeze(1),
        x.narrow(1, 1, 2),
    ],
    lambda m, x: [
        torch.cat([x, x], 1),
        torch.stack([x, x]),
        torch.meshgrid(m.v, m.v, indexing="xy"),
        x.tril(1),
        x.permute(0, 3, 1, 2),
        x[:1].expand(3, -1, -1, -1),
    ],
    lambda m, x: [
        x[:, m.i, :, m.i],
        x.index_put((m.i[:1],), m.v, True),
        x.index_select(1, m.i),
        x.index_add(1, m.i, x[:, :3]),
        x.gather(1, x.argsort(1)),
        f.embedding(m.i, x[0, 0]),
    ],
    lambda m, x: [
        x.scatter_reduce(1, x.argsort(1), x, "mean", include_self=False),
        x.masked_scatter(x > 0, x),
        x.nonzero(),
        f.one_hot(m.i, 5),
        f.embedding_bag(m.i, x[0, 0], m.i[:1]),
    ],
    lambda m, x: [
        x.sum((1, 2)),
        torch.var_mean(x, 1),
        x.max(1),
        x.norm(3, 1),
        x.logsumexp(2),
        x.cumsum(1),
        x.topk(2),
        x.any(1),
        x.kthvalue(2),
        x.histc(4, -1, 1),
    ],
    lambda m, x: [
        f.gelu(x),
        f.elu(x, 2),
        f.softplus(x),
        f.glu(x),
        f.prelu(x, m.v),
        x.softmax(1),
        f.dropout(x, 0.5, False),
        f.hardtanh(x),
        f.cross_entropy(x[0, 0, :3], m.i),
    ],
    lambda m, x: [
        x.div(3, rounding_mode="floor"),
        x.clamp(0, 1),
        x.round(decimals=1),
        x.nan_to_num(),
        torch.where(x > 0, x, 1),
        x.long() % 3,
        x**2,
        torch.bucketize(x, m.v.sort()[0]),
    ],
    lambda m, x: [
        torch.arange(x.shape[0] * 2),
        torch.linspace(0, 1, 5),
        torch.eye(3),
        x.new_full((2, x.shape[0]), 3),
        torch.ones_like(x),
        x.view(torch.int32),
        x / x.shape[0] ** 0.5,
    ],
    lambda m, x: [
        torch.fft.irfft2(torch.fft.rfft2(x)),
        torch.stft(x.flatten(1), 8, window=torch.hann_window(8), return_complex=True).abs(),
    ],
    lambda m, x: [
        torch.lstm(
            x[:, 0], (x[:1, 0], x[:1, 1]), [m.w.view(-1)[:64].view(16, 4)] * 2, False, 1, 0.0, False, False, False
        )
    ],
]


def modules():
    torch.manual_seed(0)
    buffers = {"w": torch.randn(4, 4, 3, 3), "v": torch.randn(4), "i": torch.tensor([0, 2, 1])}
    for function in ON_IMAGES:
        yield (
            Function(lambda m, x, function=function: tree_leaves(function(m, x)), **buffers),
            (torch.randn(2, 4, 4, 4),),
        )
    for function in FUNCTIONS:
        yield Function(function), (torch.randn(3, 4),)
    yield Function(remember, cache=torch.zeros(2, 5), count=torch.tensor(0)), (torch.ones(2, 1), torch.tensor([0]))


if __name__ == "__main__":
    for number, (module, inputs) in enumerate(modules()):
        free = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
        program = torch.export.export(module, inputs, dynamic_shapes=(free,))
        torch.export.save(program, Path(sys.argv[1], f"{number}.pt2"))
