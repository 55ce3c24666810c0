"""How an eager layer runs at one signature: which directions take a plan, in a CUDA graph and outside."""

import warnings
from collections.abc import Sequence

import torch

from tuner.errors import UnavailableError
from tuner.torch.choices import Choice, compare_layer
from tuner.torch.comparisons import LayerComparison
from tuner.torch.flags import cudnn_benchmark
from tuner.torch.rules import Rule
from tuner.torch.tasks import Signature


def planned(choices: Sequence[Choice], host_counts: bool) -> set[str]:
    """The directions whose plan is untuned, or is not slower on the GPU by more than it could make good."""
    return {
        choice.task.direction
        for choice in choices
        if choice.plan and (choice.comparison is None or choice.comparison.may_serve(host_counts))
    }


class Route:
    """`choices` has the forward task first, then the gradients that are needed."""

    def __init__(self, signature: Signature, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self.lasting = all(choice.lasting for choice in choices)
        self.comparison: LayerComparison | None = None
        self.eager = self.captured = None
        try:
            # A CUDA graph replays kernels without the host, so there only GPU time counts.
            self.captured = self._rule(signature, host_counts=False)
            self.eager = self._if_faster(self._rule(signature, host_counts=True))
        except (UnavailableError, MemoryError, torch.OutOfMemoryError) as error:
            warnings.warn(f"a layer is left to PyTorch: {error}", RuntimeWarning, stacklevel=2)
        self.eager_directions = set(self.eager.plans if self.eager else ())
        self.captured_directions = set(self.captured.plans if self.captured else ())
        # PyTorch's first run of a kernel may fail inside a capture, and the warm-up would not have made it.
        self._unwarmed = self.eager_directions - self.captured_directions
        self.unprimed = [
            choice.task
            for choice in choices
            if choice.task.direction in self._unwarmed
            or (
                choice.comparison
                and choice.task.geometry.stride
                and choice.task.direction not in self.eager_directions
            )
        ]

    def wants_priming(self) -> bool:
        return torch._C._get_cudnn_benchmark() or any(t.direction in self._unwarmed for t in self.unprimed)

    def prime(self, device: torch.device, forward: bool) -> None:
        """Run the directions left to PyTorch once, without the search that `cudnn.benchmark` would start.

        They were compared with the kernel that PyTorch picks without searching. It keeps its first pick for
        each thread, so one run with the flag off settles it.
        """
        tasks = [task for task in self.unprimed if (task.direction == "fprop") == forward]
        self.unprimed = [task for task in self.unprimed if task not in tasks]
        with cudnn_benchmark(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            for task in tasks:
                task.in_pytorch(task.empty_inputs(device))

    def _rule(self, signature: Signature, host_counts: bool) -> Rule | None:
        directions = planned(self.choices, host_counts)
        plans = {c.task.direction: c.plan for c in self.choices if c.plan and c.task.direction in directions}
        return Rule(signature, plans, pooled=not host_counts) if plans else None

    def _if_faster(self, rule: Rule | None) -> Rule | None:
        """The whole layer is timed both ways, since most of its host time belongs to no one direction."""
        if rule is None:
            return None
        taken = [choice for choice in self.choices if choice.task.direction in rule.plans]
        if not all(choice.comparison for choice in taken):
            return rule
        self.comparison = compare_layer(rule.signature, taken)
        self.lasting &= self.comparison is not None
        return rule if self.comparison and self.comparison.plan_wins() else None
