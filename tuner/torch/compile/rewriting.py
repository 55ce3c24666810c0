"""Putting our operator in place of matched patterns."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.torch.compile.conversions import Conversion, convert_together
from tuner.torch.compile.direct import site_of
from tuner.torch.compile.layouts import carry, converted, has_order, order_of, reading_any_layout, spread
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import fixed_float, inverse, norm_arguments, permuted, value_of
from tuner.torch.compile.norms import NormPattern
from tuner.torch.compile.operators import ALL, fprop, frozen_fprop, repack
from tuner.torch.compile.resizing import respell_resizes
from tuner.torch.compile.scaled import ScaledPattern
from tuner.torch.compile.updates import foreach_parts, gather_updates
from tuner.torch.ops import LINEAR, Geometry


class Replacement(NamedTuple):
    """What is known of the plans that will run a pattern."""

    op: Any  # a LayerOp, or a norm's NormOp
    planned: str = ALL
    winner: str = ""  # of the forward direction
    constant_bytes: int = 0


def channels_last_ranks(replacements: Iterable[Replacement]) -> set[int]:
    return {len(each.op.x_shape) for each in replacements if each.op.geometry.channels_last}


def rewrite(
    graph: Graph,
    patterns: Sequence[Pattern],
    known: Mapping[Pattern, Replacement] | None = None,
    carried: Sequence[Node] = (),
) -> None:
    """`carried` are convolutions that stay Inductor's, and are to run channels-last."""
    known = known or {each: Replacement(each.op) for each in patterns}
    starts = _Rewriter(graph, patterns, known).run()
    for conv in carried:
        carry(graph, conv)
    starts += respell_resizes(graph, channels_last_ranks(known.values()))
    spread(graph, {*starts, *carried})
    gather_updates(graph)
    graph.lint()


class _Rewriter:
    def __init__(
        self, graph: Graph, patterns: Sequence[Pattern], known: Mapping[Pattern, Replacement]
    ) -> None:
        self._graph, self._known = graph, known
        self._add = partial(reading_any_layout, graph)
        self._results: dict[Node, Node] = {}  # what stands for each pattern's last node, and for weights
        place = {node: number for number, node in enumerate(graph.nodes)}
        self._patterns = sorted(patterns, key=lambda pattern: place[pattern.nodes[-1]])

    def run(self) -> list[Node]:
        """Gives the results whose layout is not the model's."""
        first = next(node for node in self._graph.nodes if node.op not in ("placeholder", "get_attr"))
        # A piece of DistributedDataParallel's may set a mode first. Freezing makes parameters attributes.
        for kind in ("placeholder", "get_attr"):
            for given in self._graph.find_nodes(op=kind):
                first.prepend(given)
        with self._graph.inserting_before(first), torch.no_grad():
            folded = self._folded([pattern for pattern in self._patterns if pattern.norm])
        with self._graph.inserting_before(first):
            self._results |= convert_together(self._graph, self._conversions())
        starts = []
        for pattern in self._patterns:
            last = pattern.nodes[-1]
            with self._graph.inserting_before(last), torch.set_grad_enabled(value_of(last).requires_grad):
                y = self._call(pattern, *folded.get(last, (pattern.w, pattern.bias)))
            if not has_order(value_of(y), order_of(value_of(last))):
                starts.append(y)
            # Later views and in-place steps know it by the old fake tensor's storage.
            y.meta["example_value"] = value_of(last)
            self._results[last] = y
            last.replace_all_uses_with(y)
            for node in reversed(pattern.nodes):
                self._graph.erase_node(node)
        return starts

    def _conversions(self) -> list[Conversion]:
        """Of the products' weights and biases, if the graph begins in the gradient mode that they need."""
        found = []
        for pattern in self._patterns:
            is_product = not isinstance(pattern, NormPattern | ScaledPattern)
            if is_product and not pattern.norm and (torch.is_grad_enabled() or not pattern.trains):
                op = self._known[pattern].op
                for node, geometry in ((pattern.w, op.geometry), (pattern.bias, LINEAR)):
                    if node:
                        found.append(Conversion(node, op.dtype, geometry.order(value_of(node).dim())))
        return found

    def _call(self, pattern: Pattern, w: Node, bias: Node | None) -> Node:
        op, planned, winner, constant_bytes = self._known[pattern]
        if isinstance(pattern, NormPattern | ScaledPattern):
            return pattern.call(op, self._add, self._operand)
        geometry, add = op.geometry, self._add
        x, w = (self._operand(node, op.dtype, geometry) for node in (pattern.x, w))
        bias = bias and self._operand(bias, op.dtype)
        scale = pattern.scale and add("reshape", self._operand(pattern.scale, op.dtype), -1)
        residual = pattern.residual
        if residual:
            residual = permuted(add, self._results.get(residual, residual), inverse(pattern.residual_axes))
            residual = self._operand(residual, op.dtype, geometry)
        steps = (bias if op.bias else None, scale, residual, op.activation, op.slope)
        if op.constants:
            inputs, site = [x, w, *filter(None, steps[:3])], site_of(op, winner)
            constants = [inputs[place] for place in op.constants]
            y = add(
                frozen_fprop,
                inputs,
                add(repack, constants, site, constant_bytes) if constant_bytes else None,
                site,
            )
        else:
            y = add(fprop, x, w, *steps, *geometry, planned=planned)
        if pattern.bias_apart:
            y = add(operator.add, y, add("reshape", bias, -1, *(1,) * len(geometry.stride)))
        return permuted(add, y, pattern.axes)

    def _operand(self, node: Node, dtype: torch.dtype, geometry: Geometry = LINEAR) -> Node:
        """Autocast's conversion and the layout are spelt out, so that Inductor fuses them with the source."""
        node = self._results.get(node, node)
        node = converted(self._graph, node, geometry.order(value_of(node).dim()))
        return node if value_of(node).dtype == dtype else self._add("to", node, dtype)

    def _folded(self, patterns: Sequence[Pattern]) -> dict[Node, tuple[Node, Node]]:
        """For each pattern's last node, a weight and a bias with the norm folded in.

        Unless Inductor freezes them, they are computed on every call, so they are never stale. It runs a
        `_foreach` operator, with the pointwise steps that feed it, as one kernel for many layers.
        """
        groups, folded = defaultdict(list), {}
        for pattern in patterns:
            y = value_of(pattern.nodes[0])
            if pattern.w.op != "get_attr":
                groups[y.dtype, y.device].append(pattern)
                continue
            # Freezing runs each step by itself, and would round each to the dtype.
            w, factor, shift, offset = self._terms(pattern, torch.float32)
            bias = self._add("sub", shift, offset) if shift else self._add("neg", offset)
            folded[pattern.nodes[-1]] = (self._add("mul", w, factor), bias)
        parts = [(dtype, part) for (dtype, _), group in groups.items() for part in foreach_parts(group)]
        for dtype, group in parts:
            weights, factors, shifts, offsets = zip(
                *(self._terms(each, dtype) for each in group), strict=True
            )
            shifts = tuple(a or self._add(torch.zeros_like, b) for a, b in zip(shifts, offsets, strict=True))
            scaled = self._add(compat.foreach_mul, list(weights), list(factors))
            biases = self._add(compat.foreach_sub, list(shifts), list(offsets))
            for number, pattern in enumerate(group):
                w, bias = (self._add(operator.getitem, each, number) for each in (scaled, biases))
                folded[pattern.nodes[-1]] = (w, bias)
        return folded

    def _terms(self, pattern: Pattern, dtype: torch.dtype) -> tuple[Node, Node, Node | None, Node]:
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
        shift = given["bias"] and add("to", given["bias"], dtype)
        shape = [1] * value_of(pattern.w).dim()
        shape[pattern.geometry.transposed] = -1
        w = self._operand(pattern.w, dtype, self._known[pattern].op.geometry)
        return w, add("reshape", add("to", factor, dtype), shape), shift, offset
