"""Finding group, instance and training-mode batch norms in a graph, and calling our operator for them."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.errors import InputError
from tuner.torch.compile.activations import read_activation
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import (
    fixed_float,
    hints,
    is_identity,
    is_measuring_norm,
    name_of,
    norm_arguments,
    same_shape,
    stays_same,
    value_of,
)
from tuner.torch.compile.norm_operators import norm
from tuner.torch.compile.updates import NEW_AVERAGE
from tuner.torch.norms import NormOp, norm_geometry
from tuner.torch.ops import DTYPES


@dataclass(eq=False, kw_only=True)
class NormPattern(Pattern):
    """`activation(norm(x) * w + bias + residual)`. It may lack w too."""

    groups: int  # 0 where each channel is one
    eps: float
    dtype: torch.dtype  # of the result

    @property
    def kind(self) -> str:
        return name_of(self.nodes[0])

    @property
    def trains(self) -> bool:
        return value_of(self.nodes[-1]).requires_grad

    @property
    def running(self) -> list[Node]:
        """The averages that it updates."""
        given = norm_arguments(self.nodes[0])
        return [given[name] for name in ("running_mean", "running_var") if given.get(name)]

    @property
    def op(self) -> Any:
        x = value_of(self.x)
        shape = hints(x.shape)
        weight, bias, residual = (
            value_of(each).dtype if each else None for each in (self.w, self.bias, self.residual)
        )
        groups, statistics = self.groups or shape[1], 3 if self.running else 2 * self.trains
        op: Any = NormOp("fprop", self.kind, self.geometry, shape, groups, self.eps, x.dtype, self.dtype)
        op = op._replace(weight=weight, bias=bias, residual=residual)
        return op._replace(activation=self.activation, slope=self.slope, statistics=statistics)

    @property
    def gradients(self) -> list[Any]:
        return [self.op.backward()] if self.trains else []

    def call(self, op: NormOp, add: Callable[..., Node], operand: Callable[..., Node]) -> Node:
        """`operand` gives a node's value in a dtype and a layout."""
        x, residual = (
            each and operand(each, value_of(each).dtype, op.geometry) for each in (self.x, self.residual)
        )
        w, bias = (each and operand(each, value_of(each).dtype) for each in (self.w, self.bias))
        options = (op.kind, self.groups, op.activation, op.slope, op.geometry.channels_last)
        results = add(norm, x, w, bias, residual, *options, op.eps, op.statistics, op.y_dtype)
        share = norm_arguments(self.nodes[0]).get("momentum")
        for average, place in zip(self.running, (1, 3), strict=False):
            old, new = add("float", average), add("mean", add(operator.getitem, results, place), 0)
            kept = add("sub", old, add("mul", old, share))
            add("copy_", average, add("add", kept, add("mul", new, share))).meta[NEW_AVERAGE] = True
        return add(operator.getitem, results, 0)


def find_norms(graph: Graph, products: Sequence[Pattern]) -> list[NormPattern]:
    """With the steps after them that the products have not taken."""
    claimed = {node for pattern in products for node in pattern.nodes}
    readers = {pattern.nodes[0]: pattern for pattern in products}
    last_axes = {len(pattern.geometry.stride) for pattern in products} - {0}
    patterns = []
    # From the end, so that of two norms that are added the later one, whose residual is ready, fuses it.
    for node in filter(is_measuring_norm, reversed(graph.nodes)):
        with suppress(InputError):
            pattern = bare_norm(node)
            if len(pattern.geometry.stride) in last_axes:  # as the convolutions round it run
                pattern.geometry = pattern.geometry._replace(channels_last=True)
            _extend(pattern, claimed)
            _narrow(pattern, readers)
            claimed.update(pattern.nodes)
            patterns.append(pattern)
    return patterns[::-1]


def bare_norm(node: Node) -> NormPattern:
    """Raises InputError with the reason why no plan could run it."""
    given = norm_arguments(node)
    tensors = [given.get(name) for name in ("input", "weight", "bias", "running_mean", "running_var")]
    if any(each is not None and value_of(each) is None for each in (node, *tensors)):
        raise InputError("a tensor is not a plain dense one")
    x, eps, groups = value_of(given["input"]), fixed_float(given["eps"]), given.get("num_groups", 0)
    if eps is None or not isinstance(groups, int):
        raise InputError("its eps or its number of groups is not fixed")
    if not all(each is None or same_shape(value_of(each).shape, x.shape[1:2]) for each in tensors[1:]):
        raise InputError("its parameters do not have one element for each channel")
    if (tensors[3] is None) != (tensors[4] is None):
        raise InputError("it has only one of the two running averages")
    geometry = norm_geometry(x.dim(), x.dim() > 3 and compat.memory_format_of(x) != torch.contiguous_format)
    axes = tuple(range(x.dim()))
    pattern = NormPattern(
        [node],
        geometry,
        given["input"],
        given["weight"],
        given["bias"],
        axes,
        groups=groups,
        eps=eps,
        dtype=value_of(node).dtype,
    )
    pattern.op.problem()
    return pattern


def _extend(pattern: NormPattern, claimed: set[Node]) -> None:
    """The operator will run where the last step stood, and update the averages only then."""
    if any(len(average.users) > 1 for average in pattern.running):
        return
    kept = 1
    while not pattern.activation and len(pattern.nodes[-1].users) == 1:
        last = pattern.nodes[-1]
        (node,) = last.users
        value = value_of(node)
        if node in claimed or value is None or value.dtype != pattern.dtype or "out" in node.kwargs:
            break
        # Gradients may have been switched on or off, and a step may then be no part of them.
        if value_of(last).requires_grad and not value.requires_grad:
            break
        if not stays_same([pattern.x, pattern.w, pattern.bias, pattern.residual], last, node):
            break
        if activation := read_activation(node, last):
            pattern.activation, pattern.slope = activation
        elif not pattern.residual and (residual := _addend(node, last)):
            pattern.residual, pattern.residual_axes = residual, pattern.axes
        elif not is_identity(node):
            break
        pattern.nodes.append(node)
        kept = kept if is_identity(node) else len(pattern.nodes)
    del pattern.nodes[kept:]


def _addend(node: Node, last: Node) -> Node | None:
    """The tensor of the same shape that a node adds, without changing it."""
    name = name_of(node)
    if name not in ("add", "add_", "iadd") or len(node.args) != 2 or node.kwargs:
        return None
    other: Any = node.args[node.args[0] is last]
    value, y = value_of(other), value_of(last)
    if value is None or other is last or (name != "add" and node.args[0] is not last):
        return None
    fits = value.device == y.device and value.dtype in DTYPES and same_shape(value.shape, y.shape)
    return other if fits else None


def _narrow(pattern: NormPattern, readers: dict[Node, Pattern]) -> None:
    """Autocast has a group norm give float32, which the one layer that reads it converts. So we do that."""
    last = pattern.nodes[-1]
    reader = readers.get(next(iter(last.users))) if len(last.users) == 1 else None
    if reader and reader.x is last and pattern.dtype is torch.float32:
        pattern.dtype = reader.op.dtype
