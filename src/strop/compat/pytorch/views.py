"""Leaves to PyTorch the views that a graph ends in, so that its outputs share memory as they do in eager mode."""

import operator
from collections.abc import Callable
from typing import Any

import torch


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default)


def split_off_views(module: Any) -> tuple[list[Any], Callable[..., Any]]:
    """The nodes that strop must compute, and a function from the graph's inputs and their values to its outputs."""
    nodes = list(module.graph.nodes)
    views, needed = set(), dict[Any, None]()
    pending = list(nodes[-1].all_input_nodes)
    while pending:
        if (node := pending.pop()).op == "placeholder" or node in views:
            continue
        if _is_view(node):
            views.add(node)
            pending += node.all_input_nodes
        else:
            needed[node] = None
    computed = [node for node in nodes if node in needed]
    rest = torch.fx.Graph()
    given = [*(node for node in nodes if node.op == "placeholder"), *computed]
    copies = {node: rest.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in (*filter(views.__contains__, nodes), nodes[-1]):
        copies[node] = rest.node_copy(node, copies.__getitem__)
    return computed, torch.fx.GraphModule(torch.nn.Module(), rest).forward
