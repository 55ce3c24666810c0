"""Which of a graph's layers have plans that win by themselves. Only those are tried in the whole graph."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from tuner.providers.platform import live_platform
from tuner.torch.comparisons import Cost
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import value_of
from tuner.torch.decisions import OpDecision, decide
from tuner.torch.summaries import Row, row_of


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

    def rows(self, left_because: str = "") -> list[Row]:
        """`left_because` is why the layer is not replaced, even if it wins."""
        replaced, why = self.wins and not left_because, left_because if self.wins else ""
        return [
            row_of(each, replaced and bool(each.alone), rival, "Inductor", why if each.alone else "")
            for each, rival in zip(self.decisions, self.rivals, strict=True)
        ]


def judge(patterns: Sequence[Pattern]) -> list[Estimate]:
    """A shortcut is not even tuned unless the layer that adds it wins."""
    found = {pattern: _estimate(pattern) for pattern in patterns if not pattern.shortcut_of}
    for pattern in patterns:
        if pattern.shortcut_of is None:
            continue
        if pattern.shortcut_of in found and found[pattern.shortcut_of].wins:
            found[pattern] = _estimate(pattern)
        else:
            left = OpDecision(pattern.op, reason="it is the shortcut of a layer that was left to Inductor")
            found[pattern] = Estimate([left], [None], 0.0)
    return [found[pattern] for pattern in patterns]


def _estimate(pattern: Pattern) -> Estimate:
    device = value_of(pattern.nodes[0]).device
    decisions = [
        decide(op, device, torch.backends.cudnn.benchmark) for op in (pattern.op, *pattern.gradients)
    ]
    fold_us = 0.0
    if pattern.norm and decisions[0].alone and device.type == "cuda":
        gpu = live_platform(device.index).device
        bytes_per_us = 2 * gpu.memory_clock_khz * gpu.memory_bus_bits / 8 / 1000
        fold_us = 2 * prod(pattern.op.w_shape) * pattern.op.dtype.itemsize / bytes_per_us
    return Estimate.of(decisions, pattern.absorbed and bool(pattern.residual), fold_us)
