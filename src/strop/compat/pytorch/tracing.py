"""Tells AOTAutograd which operators to take apart, and which to leave whole."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from strop.formats.pytorch.read.live import target_name
from strop.formats.pytorch.read.operators.resizing import UPSAMPLINGS
from strop.formats.pytorch.read.registry import target_of


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the operators that strop does not read."""
    softmaxes = get_decompositions([torch.ops.aten._softmax_backward_data, torch.ops.aten._log_softmax_backward_data])
    table = {**core_aten_decompositions(), **softmaxes}
    return {op: function for op, function in table.items() if not target_of(target_name(op))}


def _resized(op: Any, x: Any, size: Sequence[Any] | None, *rest: Any) -> Any:
    """The overload that takes a size or scales, by the one that takes both."""
    *flags, scales = rest
    size = size or [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
    return op.default(x, size, *flags, *(scales or ()))


@contextmanager
def resizing_kept_whole() -> Iterator[None]:
    """While it traces, PyTorch spells these as indexing, by kernels in Python that no decomposition table overrides."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    with ExitStack() as patches:
        for op in (getattr(torch.ops.aten, name) for name in UPSAMPLINGS):
            for overload, kernels in ((op.default, {}), (op.vec, dict.fromkeys(keys, functools.partial(_resized, op)))):
                others = {key: kernel for key, kernel in overload.py_kernels.items() if key not in keys}
                patches.callback(overload._dispatch_cache.clear)
                patches.enter_context(mock.patch.dict(overload.py_kernels, others | kernels, clear=True))
                overload._dispatch_cache.clear()
        yield


def fix_windows(module: Any) -> None:
    """Makes Dynamo compile again for other filters, steps or groups, since strop's kernels are built around those."""
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.convolution.default:
            _, weight, _, stride, _, dilation, _, _, groups = node.args
            for size in (*weight.meta["val"].shape, *stride, *dilation, groups):
                int(size.meta["val"] if isinstance(size, torch.fx.Node) else size)  # this adds a guard
