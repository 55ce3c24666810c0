"""Putting our operator in place of matched patterns."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.graphs.tensor import packed_strides
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import (
    emit,
    fixed_float,
    hints,
    inverse,
    norm_arguments,
    storages,
    value_of,
    written,
)
from tuner.torch.compile.operators import fprop


def rewrite(graph: Graph, patterns: Sequence[Pattern]) -> None:
    _Rewriter(graph, patterns).run()
    graph.lint()


class _Rewriter:
    def __init__(self, graph: Graph, patterns: Sequence[Pattern]) -> None:
        self._graph = graph
        self._add = partial(emit, graph)
        place = {node: number for number, node in enumerate(graph.nodes)}
        self._patterns = sorted(patterns, key=lambda pattern: place[pattern.nodes[-1]])
        replaced = {node for pattern in patterns for node in pattern.nodes}
        self._changed = set().union(*(written(node) for node in graph.nodes if node not in replaced))
        self._results: dict[Node, Node] = {}  # where our operator reads what a replaced node gave

    def run(self) -> None:
        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        with self._graph.inserting_before(first), torch.no_grad():
            folded = self._folded([pattern for pattern in self._patterns if pattern.norm])
        for pattern in self._patterns:
            last = pattern.nodes[-1]
            with self._graph.inserting_before(last), torch.set_grad_enabled(value_of(last).requires_grad):
                y = self._call(pattern, *folded.get(last, (pattern.w, pattern.bias)))
                restored = self._restored(y, value_of(last))
            # Reading `y` itself saves a copy there and back, unless the copy is changed later.
            self._results[last] = restored if storages([last]) & self._changed else y
            last.replace_all_uses_with(restored)
            for node in reversed(pattern.nodes):
                self._graph.erase_node(node)

    def _call(self, pattern: Pattern, w: Node, bias: Node | None) -> Node:
        geometry, op, add = pattern.geometry, pattern.op, self._add
        x, w = (self._operand(node, op.dtype, geometry.memory_format) for node in (pattern.x, w))
        bias = bias and self._operand(bias, op.dtype)
        scale = pattern.scale and add("reshape", self._operand(pattern.scale, op.dtype), -1)
        residual = pattern.residual
        if residual:
            residual = self._permuted(self._results.get(residual, residual), inverse(pattern.residual_axes))
            residual = self._operand(residual, op.dtype, geometry.memory_format)
        steps = (bias if op.bias else None, scale, residual, op.activation, op.slope)
        y = add(fprop, x, w, *steps, *geometry)
        if pattern.bias_apart:
            y = add(operator.add, y, add("reshape", bias, -1, *(1,) * len(geometry.stride)))
        return self._permuted(y, pattern.axes)

    def _operand(self, node: Node, dtype: torch.dtype, memory_format: Any = torch.contiguous_format) -> Node:
        """Autocast's conversion and the layout are spelt out, so that Inductor fuses them with the source."""
        node = self._results.get(node, node)
        if value_of(node).dtype != dtype:
            node = self._add("to", node, dtype)
        if not value_of(node).is_contiguous(memory_format=memory_format):
            node = self._add("contiguous", node, memory_format=memory_format)
        return node

    def _permuted(self, node: Node, axes: Sequence[int]) -> Node:
        return node if list(axes) == sorted(axes) else self._add("permute", node, tuple(axes))

    def _restored(self, node: Node, original: torch.Tensor) -> Node:
        """With the original's order of axes in memory, which later views and the caller rely on."""
        shape, strides = hints(original.shape), hints(original.stride())
        order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
        pairs = zip(shape, packed_strides(shape, order), hints(value_of(node).stride()), strict=True)
        if all(size == 1 or wanted == own for size, wanted, own in pairs):
            return node
        return self._permuted(self._add("contiguous", self._permuted(node, order)), inverse(order))

    def _folded(self, patterns: Sequence[Pattern]) -> dict[Node, tuple[Node, Node]]:
        """For each pattern's last node, a weight and a bias with the norm folded in.

        They are computed on every call, so they are never stale. Inductor runs a `_foreach` operator, with
        the pointwise steps that feed it, as one kernel for many layers.
        """
        groups = defaultdict(list)
        for pattern in patterns:
            y = value_of(pattern.nodes[0])
            groups[y.dtype, y.device].append(pattern)
        folded = {}
        for (dtype, _), group in groups.items():
            weights, factors, shifts, offsets = zip(
                *(self._terms(each, dtype) for each in group), strict=True
            )
            scaled = self._add(compat.foreach_mul, list(weights), list(factors))
            biases = self._add(compat.foreach_sub, list(shifts), list(offsets))
            for number, pattern in enumerate(group):
                w, bias = (self._add(operator.getitem, each, number) for each in (scaled, biases))
                folded[pattern.nodes[-1]] = (w, bias)
        return folded

    def _terms(self, pattern: Pattern, dtype: torch.dtype) -> tuple[Node, Node, Node, Node]:
        """The folded weight is the product of the first two, and the bias the difference of the others."""
        assert pattern.norm is not None
        add, given = self._add, norm_arguments(pattern.norm)
        factor = add("rsqrt", add("add", add("float", given["running_var"]), fixed_float(given["eps"])))
        if given["weight"]:
            factor = add("mul", factor, given["weight"])
        mean = add("float", given["running_mean"])
        if pattern.bias:
            mean = add("sub", mean, pattern.bias)
        offset = add("to", add("mul", mean, factor), dtype)
        shift = add("to", given["bias"], dtype) if given["bias"] else add(torch.zeros_like, offset)
        shape = [1] * value_of(pattern.w).dim()
        shape[pattern.geometry.transposed] = -1
        w = self._operand(pattern.w, dtype, pattern.geometry.memory_format)
        return w, add("reshape", add("to", factor, dtype), shape), shift, offset
