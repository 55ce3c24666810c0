"""Which of a graph's layers have plans that win by themselves. Only those are tried in the whole graph."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch.fx import Node

from tuner.errors import CacheMissError, CacheWarning
from tuner.providers.platform import live_platform
from tuner.torch.budgets import Search, searches_for, tune_together
from tuner.torch.comparisons import Cost
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import name_of, value_of
from tuner.torch.compile.rewriting import Replacement
from tuner.torch.compile.upsampling import FOLDED
from tuner.torch.decisions import OpDecision, decide
from tuner.torch.norms import AnyOp, NormOp
from tuner.torch.scaled import ScaledOp
from tuner.torch.summaries import Row, row_of

_FIRST_ACTIVATIONS = ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")


class Estimate(NamedTuple):
    """A layer is replaced whole or not at all, and then each direction runs its faster way."""

    decisions: Sequence[OpDecision]
    rivals: Sequence[Cost | None]
    gain_us: float  # on the GPU

    @classmethod
    def of(cls, decisions: Sequence[OpDecision], absorbed: bool, fold_us: float) -> "Estimate":
        gain_us = -fold_us
        rivals: list[Cost | None] = []
        for decision in decisions:
            if (comparison := decision.comparison) is None:
                rivals.append(None)
                continue
            rival = comparison.compiled_rival(absorbed and decision.op.direction == "fprop")
            rivals.append(rival)
            gain_us += (
                comparison.gain_us(rival) if decision.alone else rival.gpu_us - comparison.pytorch.gpu_us
            )
        return cls(decisions, rivals, gain_us)

    @property
    def untuned(self) -> bool:
        return any(decision.alone and not decision.comparison for decision in self.decisions)

    @property
    def wins(self) -> bool:
        return self.untuned or (self.gain_us > 0 and any(decision.alone for decision in self.decisions))

    def replacement(self) -> Replacement:
        forward = self.decisions[0]
        planned = " ".join(each.op.direction for each in self.decisions if each.alone)
        return Replacement(
            forward.op, planned, forward.winner, forward.plan.constant_bytes if forward.plan else 0
        )

    def rows(self, left_because: str = "") -> list[Row]:
        """`left_because` is why the layer is not replaced, even if it wins."""
        replaced, why = self.wins and not left_because, left_because if self.wins else ""
        return [
            row_of(each, replaced and bool(each.alone), rival, "Inductor", why if each.alone else "")
            for each, rival in zip(self.decisions, self.rivals, strict=True)
        ]


def lacking(
    patterns: Sequence[Pattern], frozen: bool, own_layout: bool, find: Callable[..., list[Search]]
) -> list[Search]:
    """What `find` gives for the ops of all the patterns."""
    ops: defaultdict[torch.device, list[AnyOp]] = defaultdict(list)
    for each in patterns:
        ops[value_of(each.nodes[0]).device] += _directions(each, wanted_op(each, frozen, own_layout))
    return [search for device, own in ops.items() for search in find(own, device)]


def judge(patterns: Sequence[Pattern], frozen: bool, own_layout: bool) -> list[Estimate]:
    """A shortcut is not even compared unless the layer that adds it wins."""
    tune_together(lacking(patterns, frozen, own_layout, searches_for))
    misses: dict[Pattern, CacheMissError] = {}

    def estimate(pattern: Pattern) -> Estimate:
        try:
            return _estimate(pattern, wanted_op(pattern, frozen, own_layout))
        except CacheMissError as error:
            misses[pattern] = error
            return Estimate([OpDecision(pattern.op, reason=str(error))], [None], 0.0)

    found = {pattern: estimate(pattern) for pattern in patterns if not pattern.shortcut_of}
    _report(misses, [pattern for pattern in found if not isinstance(pattern.op, NormOp)])
    for pattern in patterns:
        if pattern.shortcut_of is None:
            continue
        if pattern.shortcut_of in found and found[pattern.shortcut_of].wins:
            found[pattern] = estimate(pattern)
        else:
            left = OpDecision(pattern.op, reason="it is the shortcut of a layer that was left to Inductor")
            found[pattern] = Estimate([left], [None], 0.0)
    return [found[pattern] for pattern in patterns]


def _report(misses: dict[Pattern, CacheMissError], products: Sequence[Pattern]) -> None:
    """Releases match and fuse more and more, so a cache that once was complete for a graph must still serve.

    It is an error only that the cache has nothing for a graph with a layer that every release asks for.
    """
    moves_sums = any(FOLDED in each.nodes[0].meta for each in products)  # to the other layer that is added
    plain = [
        error for each, error in misses.items() if _is_plain(each) and not (moves_sums and each.residual)
    ]
    if plain and len(misses) == len(products):
        raise plain[0]
    if misses:
        first = next(iter(misses.values()))
        warnings.warn(f"layers with no cached plan are left to Inductor: {first}", CacheWarning, stacklevel=2)


def _is_plain(pattern: Pattern) -> bool:
    node = pattern.nodes[0]
    return (
        re.fullmatch(r"linear|conv(_transpose)?\dd", name_of(node)) is not None
        and (pattern.x, pattern.w) == node.args[:2]
        and pattern.w.op == "placeholder"
        and pattern.activation in (None, *_FIRST_ACTIVATIONS)
        and not (pattern.norm and pattern.absorbed)
        and not pattern.feeds_a_running_sum
    )


def wanted_op(pattern: Pattern, frozen: bool, own_layout: bool = False) -> AnyOp:
    """A convolution is channels-last, as tensor cores want it, unless it is to keep the model's own layout.

    Under freezing its weight and bias are constants, unless its sizes change, and its plans with them.
    """
    op, fixed = pattern.op, all(isinstance(size, int) for size in value_of(pattern.x).shape)
    if isinstance(op, ScaledOp):
        return op
    if isinstance(op, NormOp):  # which follows the convolutions round it
        x = value_of(pattern.x)
        return op._replace(geometry=op.geometry.laid_out_for(x, x)) if own_layout else op
    if op.geometry.stride:
        own = op.geometry.laid_out_for(value_of(pattern.x), value_of(pattern.w))
        op = op._replace(geometry=own if own_layout else own._replace(channels_last=True))
    if not (frozen and fixed and not pattern.trains and _is_constant(pattern.w)):
        return op
    has_constant_bias = op.bias and (pattern.bias is None or _is_constant(pattern.bias))
    return op._replace(constants=(1, 2) if has_constant_bias else (1,))


def _is_constant(node: Node) -> bool:
    """Only speed rests on this: where Inductor finds that a value can change, it repacks on every call."""
    pending, seen = [node], {node}
    while pending and pending[-1].op != "placeholder":
        sources = set(pending.pop().all_input_nodes) - seen
        seen |= sources
        pending += sources
    return not pending


def _directions(pattern: Pattern, forward: AnyOp) -> list[AnyOp]:
    return [forward, *(forward.bare(each.direction) for each in pattern.gradients)]


def _estimate(pattern: Pattern, op: AnyOp) -> Estimate:
    device = value_of(pattern.nodes[0]).device

    def decided(forward: AnyOp) -> list[OpDecision]:
        return [decide(op, device, torch.backends.cudnn.benchmark) for op in _directions(pattern, forward)]

    try:
        decisions = decided(op)
    except CacheMissError:  # a cache that was filled without freezing, or by an earlier release, serves too
        decisions = decided(pattern.op)
    fold_us = 0.0
    if pattern.norm and decisions[0].alone and not decisions[0].op.constants and device.type == "cuda":
        gpu = live_platform(device.index).device
        bytes_per_us = 2 * gpu.memory_clock_khz * gpu.memory_bus_bits / 8 / 1000
        fold_us = 2 * prod(pattern.op.w_shape) * pattern.op.dtype.itemsize / bytes_per_us
    return Estimate.of(decisions, pattern.absorbed and bool(pattern.residual), fold_us)
