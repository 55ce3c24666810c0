"""What replacing a layer would do to a compiled graph's GPU and host time, and whether that pays."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from tuner.torch.comparisons import Cost
from tuner.torch.decisions import Choice
from tuner.torch.summaries import Verdict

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

    choices: Sequence[Choice]
    rivals: Sequence[Cost | None]
    gain_us: float  # on the GPU
    added_calls: float  # on the host

    @classmethod
    def of(cls, choices: Sequence[Choice], absorbed: bool, fold_us: float, replays: bool) -> "Estimate":
        gain_us, added_calls = -fold_us, _OPERATOR_CALLS * len(choices)
        rivals: list[Cost | None] = []
        for choice in choices:
            if (comparison := choice.comparison) is None:
                rivals.append(None)
                continue
            rival = comparison.compiled_rival(absorbed and choice.task.direction == "fprop")
            rivals.append(rival)
            ours = comparison.plan if choice.alone else comparison.pytorch
            gain_us += comparison.gain_us(rival) if choice.alone else rival.gpu_us - ours.gpu_us
            if not choice.alone:  # eager PyTorch runs it inside our operator, with a call for each step
                added_calls += max(0.0, ours.host_us / comparison.product.host_us - 1)
            elif not replays:
                added_calls += _DIRECT_FACTOR * ours.host_us / comparison.product.host_us
        return cls(choices, rivals, gain_us, added_calls)

    @property
    def worth(self) -> float:
        return self.gain_us / self.added_calls

    def verdicts(self, balance: "Balance | None") -> list[Verdict]:
        """Without a `balance`, host time does not count."""
        untuned = any(choice.alone and not choice.comparison for choice in self.choices)
        gains = self.gain_us > 0 and any(choice.alone for choice in self.choices)
        replaced = untuned or (gains and (balance is None or balance.spend(self)))
        verdicts = []
        for choice, rival in zip(self.choices, self.rivals, strict=True):
            verdicts.append(Verdict.of(choice, replaced and choice.alone is not None, rival, "Inductor"))
            if choice.alone and gains and not replaced:
                verdicts[-1].fields["reason"] = _WAITS
        return verdicts


class Balance:
    """Without CUDA graphs, a graph takes as long as the slower of the GPU and the host that feeds it."""

    def __init__(self, estimates: Iterable[Estimate]) -> None:
        self._gpu_us = self._calls = 0.0
        self._call_us = inf
        for estimate in estimates:
            self.add(estimate)

    def add(self, estimate: Estimate) -> None:
        """Count a layer as Inductor would run it."""
        for choice, rival in zip(estimate.choices, estimate.rivals, strict=True):
            if choice.comparison and rival:
                self._gpu_us += rival.gpu_us
                self._calls += _INDUCTOR_CALLS
                self._call_us = min(self._call_us, choice.comparison.product.host_us)

    def spend(self, estimate: Estimate) -> bool:
        """Count the layer as replaced, unless waiting for the host would take half of its gain."""
        calls = self._calls + estimate.added_calls
        waits = calls * self._call_us > self._gpu_us - estimate.gain_us / 2
        if waits and estimate.worth < _SURE_FACTOR * self._call_us:
            return False
        self._gpu_us, self._calls = self._gpu_us - estimate.gain_us, calls
        return True
