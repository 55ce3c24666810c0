"""Merging the linear layers that read one input, as an attention's three do, into one wider layer."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from tuner.torch.compile.matching import Pattern, find_patterns
from tuner.torch.compile.nodes import (
    evaluated,
    fixed_inputs,
    hints,
    name_of,
    permutation_of,
    standing_for,
    stays_same,
    storages,
    value_of,
    written,
)

_ANY_STRIDES = {"getitem", "unflatten", "unsqueeze", "expand", "select", "dropout"}


def merge_projections(graph: Graph, frozen: bool) -> None:
    """`frozen` says that Inductor computes once whatever depends on weights alone."""
    fixed, changed = fixed_inputs(graph), set().union(*map(written, graph.nodes))
    sharers = defaultdict(list)
    for node in graph.nodes:
        for storage in storages([node]):
            sharers[storage].append(node)
    groups = defaultdict(list)
    for pattern in find_patterns(graph):
        y, w = value_of(pattern.nodes[0]), value_of(pattern.w)
        # A layer would lose its fused steps, and in training its gradients would have to be joined.
        is_plain = len(pattern.nodes) == 1 and not pattern.residual and not y.requires_grad
        if is_plain and w.dim() == 2 and {pattern.w, pattern.bias or pattern.w} <= fixed:
            storage = y.untyped_storage()
            if storage not in changed and _may_be_a_slice(pattern.nodes[0], sharers[storage]):
                groups[pattern.x, pattern.geometry, y.dtype, w.dtype].append(pattern)
    # From the end, since one group's input may be a result of an earlier one.
    for group in reversed(groups.values()):
        first, last = group[0].nodes[0], group[-1].nodes[0]
        if len(group) > 1 and (frozen or _pays(group)) and stays_same([group[0].x], first, last):
            views = [
                view for each in group for view in sharers[value_of(each.nodes[0]).untyped_storage()][1:]
            ]
            _merge(group)
            for view in views:
                view.meta["example_value"] = evaluated(view)


def _pays(group: Sequence[Pattern]) -> bool:
    """Joining the weights reads and writes them on every call, unless autocast does that anyway.

    What it saves is all but one reading of the input.
    """
    op = group[0].op
    converted = value_of(group[0].w).dtype != op.dtype
    return converted or (len(group) - 1) * prod(op.x_shape) > 2 * sum(prod(each.op.w_shape) for each in group)


def _may_be_a_slice(node: Node, sharers: Sequence[Node]) -> bool:
    """Whether nothing would notice a gap after each row of its result, or need a copy to close it."""
    width = value_of(node).shape[-1]
    if not isinstance(width, int) or sharers[0] is not node:
        return False
    for view in sharers[1:]:
        if not view.args or view.args[0] not in sharers:
            return False
        if name_of(view) in ("view", "reshape"):
            shape = hints(value_of(view).shape)
            if view.args[0] is not node or all(prod(shape[axis:]) != width for axis in range(len(shape))):
                return False
        elif not (name_of(view) in _ANY_STRIDES or permutation_of(view)):
            return False
    return all(name_of(user) for each in sharers for user in each.users)


def _merge(group: Sequence[Pattern]) -> None:
    widths = [value_of(pattern.nodes[0]).shape[-1] for pattern in group]
    transposed = group[0].geometry.transposed
    for weight in [each for pattern in group for each in (pattern.w, pattern.bias) if each]:
        if (
            weight.op == "get_attr" and weight > group[0].nodes[0]
        ):  # under freezing, it comes where it is used
            group[0].nodes[0].prepend(weight)
    with standing_for(group[0].nodes[0]) as add:
        w = add(torch.cat, [pattern.w for pattern in group], int(transposed))
        bias = next((pattern.bias for pattern in group if pattern.bias), None)
        if bias:
            parts = [each.bias or add("new_zeros", bias, n) for each, n in zip(group, widths, strict=True)]
            bias = add(torch.cat, parts)
        y = add(functional.linear, group[0].x, add("t", w) if transposed else w, bias)
        slices = [add("narrow", y, -1, sum(widths[:n]), width) for n, width in enumerate(widths)]
    for pattern, part in zip(group, slices, strict=True):
        pattern.nodes[0].replace_all_uses_with(part)
        y.graph.erase_node(pattern.nodes[0])
