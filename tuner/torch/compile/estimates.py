"""What replacing a layer would do to a compiled graph's GPU and host time, and whether that pays."""

from collections.abc import Iterable, Sequence
from math import inf, prod
from typing import NamedTuple

import torch

from tuner.providers.platform import live_platform
from tuner.runtime.cached_graphs import will_replay
from tuner.torch.comparisons import Cost
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import value_of
from tuner.torch.decisions import OpDecision, decide
from tuner.torch.summaries import Row, row_of

# Stored host times vary threefold with the machine's load, so they are counted in calls: the least time that
# PyTorch took to queue any of the graph's products. (Convolutions and matmuls differ less than loads do.)
# These are rounded from whole compiled models.
_INDUCTOR_CALLS = 2.5  # for one direction of a layer, with its share of the kernels around it
_OPERATOR_CALLS = 1.0  # what our operator adds to that, if its launch is replayed
_DIRECT_FACTOR = 1.5  # a launch that is not replayed adds this much of its time in a loop
# The estimate misses the GPU time of other kernels, so a gain this many times its host time is always taken.
_SURE_FACTOR = 10
_WAITS = "the graph has no host time to spare; mode='reduce-overhead' or ignore_host_time takes the plan"


class Estimate(NamedTuple):
    """A layer is replaced whole or not at all. In our operators, each direction runs its faster way."""

    decisions: Sequence[OpDecision]
    rivals: Sequence[Cost | None]
    gain_us: float  # on the GPU
    added_calls: float  # on the host

    @classmethod
    def of(cls, decisions: Sequence[OpDecision], absorbed: bool, fold_us: float, replays: bool) -> "Estimate":
        gain_us, added_calls = -fold_us, _OPERATOR_CALLS * len(decisions)
        rivals: list[Cost | None] = []
        for decision in decisions:
            if (comparison := decision.comparison) is None:
                rivals.append(None)
                continue
            rival = comparison.compiled_rival(absorbed and decision.op.direction == "fprop")
            rivals.append(rival)
            ours = comparison.plan if decision.alone else comparison.pytorch
            gain_us += comparison.gain_us(rival) if decision.alone else rival.gpu_us - ours.gpu_us
            if not decision.alone:  # eager PyTorch runs it inside our operator, with a call for each step
                added_calls += max(0.0, ours.host_us / comparison.product.host_us - 1)
            elif not replays:
                added_calls += _DIRECT_FACTOR * ours.host_us / comparison.product.host_us
        return cls(decisions, rivals, gain_us, added_calls)

    @property
    def worth(self) -> float:
        return self.gain_us / self.added_calls

    def rows(self, balance: "Balance | None") -> list[Row]:
        """Without a `balance`, host time does not count."""
        untuned = any(decision.alone and not decision.comparison for decision in self.decisions)
        gains = self.gain_us > 0 and any(decision.alone for decision in self.decisions)
        replaced = untuned or (gains and (balance is None or balance.spend(self)))
        why = _WAITS if gains and not replaced else ""
        return [
            row_of(each, replaced and bool(each.alone), rival, "Inductor", why if each.alone else "")
            for each, rival in zip(self.decisions, self.rivals, strict=True)
        ]


class Balance:
    """Without CUDA graphs, a graph takes as long as the slower of the GPU and the host that feeds it."""

    def __init__(self, estimates: Iterable[Estimate]) -> None:
        self._gpu_us = self._calls = 0.0
        self._call_us = inf
        for estimate in estimates:
            self.add(estimate)

    def add(self, estimate: Estimate) -> None:
        """Count a layer as Inductor would run it."""
        for decision, rival in zip(estimate.decisions, estimate.rivals, strict=True):
            if decision.comparison and rival:
                self._gpu_us += rival.gpu_us
                self._calls += _INDUCTOR_CALLS
                self._call_us = min(self._call_us, decision.comparison.product.host_us)

    def spend(self, estimate: Estimate) -> bool:
        """Count the layer as replaced, unless waiting for the host would take half of its gain."""
        calls = self._calls + estimate.added_calls
        waits = calls * self._call_us > self._gpu_us - estimate.gain_us / 2
        if waits and estimate.worth < _SURE_FACTOR * self._call_us:
            return False
        self._gpu_us, self._calls = self._gpu_us - estimate.gain_us, calls
        return True


def judge(patterns: Sequence[Pattern], host_counts: bool) -> dict[Pattern, list[Row]]:
    """The layers that gain the most for their host time come first, and shortcuts last."""
    estimates = {pattern: _estimate(pattern) for pattern in patterns if not pattern.shortcut_of}
    balance = Balance(estimates.values()) if host_counts else None
    best_first = sorted(estimates, key=lambda pattern: -estimates[pattern].worth)
    judged = {pattern: estimates[pattern].rows(balance) for pattern in best_first}
    for pattern in patterns:
        if pattern.shortcut_of is None:
            continue
        if any_planned(judged.get(pattern.shortcut_of, ())):
            estimate = _estimate(pattern)
            if balance:
                balance.add(estimate)
            judged[pattern] = estimate.rows(balance)
        else:
            left = OpDecision(pattern.op, reason="it is the shortcut of a layer that was left to Inductor")
            judged[pattern] = [row_of(left, False, None, "Inductor")]
    return judged


def any_planned(rows: Sequence[Row]) -> bool:
    return any(row.runs != "PyTorch" for row in rows)


def _estimate(pattern: Pattern) -> Estimate:
    device = value_of(pattern.nodes[0]).device
    decisions = [
        decide(op, device, torch.backends.cudnn.benchmark) for op in (pattern.op, *pattern.gradients)
    ]
    fold_us = 0.0
    if pattern.norm and decisions[0].alone:
        gpu = live_platform(device.index).device
        bytes_per_us = 2 * gpu.memory_clock_khz * gpu.memory_bus_bits / 8 / 1000
        fold_us = 2 * prod(pattern.op.w_shape) * pattern.op.dtype.itemsize / bytes_per_us
    # Sizes that change move the tensors' addresses, and only launches whose addresses repeat are replayed.
    replays = will_replay() and all(isinstance(size, int) for size in value_of(pattern.x).shape)
    return Estimate.of(decisions, pattern.absorbed and bool(pattern.residual), fold_us, replays)
