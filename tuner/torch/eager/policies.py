"""How an eager layer runs at one signature: which directions take a plan, in a CUDA graph and outside."""

import warnings
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from tuner import torch_compat as compat
from tuner.errors import UnavailableError
from tuner.torch.comparisons import Cost, LayerComparison
from tuner.torch.decisions import OpDecision
from tuner.torch.eager.autograd import TunedAutograd
from tuner.torch.eager.comparing import autograd_class, compare_layer
from tuner.torch.flags import benchmarking
from tuner.torch.norms import AnyOp, NormOp
from tuner.torch.ops import Signature

POLICIES = "_cudnn_tuner_routes"  # in a layer's `__dict__`
PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))

REVIEW_CALLS = 256
_MOST_DIRECT_SHARE = 1 / 3  # about where direct launches cost what the replays save
MOST_WAITS = 16  # reviews that may be put off because replays are still being made


def planned(decisions: Sequence[OpDecision], host_counts: bool) -> set[str]:
    """The directions whose plan is untuned, or is not slower on the GPU by more than it could make good."""
    return {
        decision.op.direction
        for decision in decisions
        if decision.plan and (decision.comparison is None or decision.comparison.may_serve(host_counts))
    }


def _is_compared_conv(decision: OpDecision) -> bool:
    return bool(decision.comparison and decision.op.geometry.stride)


class Load(dict[int, Cost]):
    """What a model's layers would take in PyTorch, each at a recent shape."""

    def waits_for_the_host(self) -> bool:
        return sum(cost.host_us - cost.gpu_us for cost in list(self.values())) > 0


class LayerPolicy:
    """`decisions` has the forward op first, then the gradients that are needed."""

    def __init__(self, signature: Signature, decisions: Sequence[OpDecision]) -> None:
        self.decisions = decisions
        self.lasting = all(decision.lasting for decision in decisions)
        self.comparison: LayerComparison | None = None
        self.eager = self.captured = None
        # What ran until it proved to be seldom replayed, or needless.
        self.abandoned: TunedAutograd | None = None
        # For each size of its model, a step's time with plans and without, or None if they stay.
        self.verdicts: WeakKeyDictionary[object, tuple[float, float] | None] = WeakKeyDictionary()
        self.trouble = ""
        try:
            # A CUDA graph replays kernels without the host, so there only GPU time counts.
            self.captured = self._autograd(signature, host_counts=False)
            self.eager = self._if_faster(self._autograd(signature, host_counts=True))
        except (UnavailableError, MemoryError, torch.OutOfMemoryError) as error:
            self.trouble = str(error)
            warnings.warn(f"a layer is left to PyTorch: {error}", RuntimeWarning, stacklevel=2)
        compared = any(decision.comparison for decision in decisions)
        self.lost = compared and self.lasting and self.eager is None
        self.captured_directions = set(self.captured.plans if self.captured else ())
        # Another kernel rounds differently, so a deterministic layer keeps the one it began with.
        self.may_change = may_change = not any(
            decision.stored[0].limits.deterministic for decision in decisions if decision.stored
        )
        self._watched = bool(
            may_change and self.eager and self.comparison and not self.comparison.wins_directly()
        )
        self._is_direct = bool(may_change and self.eager and self.comparison and not self.comparison.replayed)
        self.load, self.place, self.cost = Load(), 0, Cost(0.0, 0.0)
        self._calls = self._direct_launches = self._captures = 0
        self._waits = 0
        self.unprimed: list[AnyOp] = []
        self._unwarmed: set[str] = set()
        self._note_unprimed()

    @property
    def eager_directions(self) -> set[str]:
        return set(self.eager.plans if self.eager else ())

    @property
    def losing_steps_ms(self) -> tuple[float, float] | None:
        """The latest such times, if its model rests at every size that it is part of."""
        verdicts = list(self.verdicts.values())
        return verdicts[-1] if verdicts and all(verdicts) else None

    def join(self, load: Load, place: int) -> None:
        """Count towards a model's load, as its layer at that place."""
        whole = [self.comparison] if self.comparison else [each.comparison for each in self.decisions]
        costs = [each.pytorch for each in whole if each]
        self.cost = Cost(sum(each.gpu_us for each in costs), sum(each.host_us for each in costs))
        self.load, self.place, load[place] = load, place, self.cost

    def autograd_now(self) -> TunedAutograd | None:
        """For a call outside a capture."""
        self.load[self.place] = self.cost
        if self._watched:
            self._calls += 1
            if self._calls >= REVIEW_CALLS:
                self._review()
        elif self._is_direct:
            self._calls += 1
            if self._calls.bit_count() == 1 or not self._calls % REVIEW_CALLS:
                self._follow_the_load()
        # A checkpoint's first run may have come before the change.
        return self.abandoned if self.abandoned and compat.has_saved_tensor_hooks() else self.eager

    def wants_priming(self) -> bool:
        return compat.cudnn_benchmark() or bool(self._unwarmed)

    def prime_all(self) -> None:
        """At its next call, as PyTorch is about to run the directions that have plans too."""
        self.unprimed = [
            each.op for each in self.decisions if each.op in self.unprimed or _is_compared_conv(each)
        ]

    def prime(self, device: torch.device, forward: bool) -> None:
        """Run the directions left to PyTorch once, without the search that `cudnn.benchmark` would start.

        They were compared with the kernel that PyTorch picks without searching. It keeps its first pick for
        each thread, so one run with the flag off settles it.
        """
        ops = [op for op in self.unprimed if (op.direction == "fprop") == forward]
        self.unprimed = [op for op in self.unprimed if op not in ops]
        self._unwarmed = self._unwarmed - {op.direction for op in ops}
        with benchmarking(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            for op in ops:
                op.in_pytorch(op.empty_inputs(device))

    def _review(self) -> None:
        """Give up plans that win only as replays, if they got few and no more are on the way."""
        if (autograd := self.eager) is None:
            return
        direct_launches, captures = map(sum, zip(*(each.counts for each in autograd.sequences), strict=True))
        share = (direct_launches - self._direct_launches) / (REVIEW_CALLS * len(autograd.sequences))
        if share > _MOST_DIRECT_SHARE and not compat.has_saved_tensor_hooks():
            if captures > self._captures and self._waits < MOST_WAITS:
                self._waits += 1
            else:
                self.abandoned, self.eager, self._watched = autograd, None, False
                self._note_unprimed()
        self._calls, self._direct_launches, self._captures = 0, direct_launches, captures

    def _follow_the_load(self) -> None:
        """A model that waits for the host gains nothing from saved GPU time, and pays for direct launches."""
        if self.load.waits_for_the_host() == (self.abandoned is None):
            self.eager, self.abandoned = self.abandoned, self.eager
            self._note_unprimed()

    def _note_unprimed(self) -> None:
        # PyTorch's first run of a kernel may fail inside a capture, and the warm-up would not have made it.
        self._unwarmed = self.eager_directions - self.captured_directions
        self.unprimed = [
            decision.op
            for decision in self.decisions
            if decision.op.direction in self._unwarmed
            or (_is_compared_conv(decision) and decision.op.direction not in self.eager_directions)
        ]

    def _autograd(self, signature: Signature, host_counts: bool) -> TunedAutograd | None:
        directions = planned(self.decisions, host_counts)
        plans = {c.op.direction: c.plan for c in self.decisions if c.plan and c.op.direction in directions}
        # PyTorch's own passes of a norm do not trade their statistics with ours.
        if not plans or (isinstance(signature.op, NormOp) and len(plans) < len(self.decisions)):
            return None
        return autograd_class(signature)(signature, plans, pooled=not host_counts)

    def _if_faster(self, autograd: TunedAutograd | None) -> TunedAutograd | None:
        """The whole layer is timed both ways, since most of its host time belongs to no one direction."""
        if autograd is None:
            return None
        taken = [decision for decision in self.decisions if decision.op.direction in autograd.plans]
        if not all(decision.comparison for decision in taken):
            return autograd
        self.comparison = found = compare_layer(autograd.signature, taken)
        self.lasting &= found is not None
        return autograd if found and (found.wins_replayed() or found.wins_directly()) else None
