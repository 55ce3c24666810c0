"""A layer's policies, and what it does about a call that has none: wait for one, or run in PyTorch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import is_autocast_enabled, is_grad_enabled, nn

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.errors import CacheMissError
from tuner.torch import adaptive, budgets, deferred
from tuner.torch.adaptive import WAITING, Needs
from tuner.torch.budgets import Search
from tuner.torch.eager.policies import LayerPolicy, Load
from tuner.torch.eager.rests import Rests, was_passed
from tuner.torch.first_calls import first_call, is_under_way
from tuner.torch.flags import Flags, is_deterministic

POSTPONED = "its plans are sought after the model's first call"

_LAYERS_PER_SEARCH = 3  # most layers repeat an earlier one's problems


@dataclass
class Postponed:
    needs: Needs
    searches: list[Search]
    flags: Flags
    calls: int = 0


class Memo(memo.Memo):
    """By signature."""

    last_expired: Sequence[Any] = ()  # for `summary`, until the layer looks a plan up again
    has_waited = False  # for `summary`
    has_run = False  # on a GPU: the layer itself, or the model that it is part of
    layers_left = 24  # in its model, from this one on. A copy does not know
    load: Load | None = None  # its model's, which a copy does not know either
    rests: Rests | None = None  # the same
    postponed: dict[Hashable, Postponed] | None = None  # during its model's first call
    left: Mapping[Hashable, LayerPolicy] = MappingProxyType({})  # by outline, those that need no lookup
    _last_lost: Hashable = None  # the last call's outline, if its plans lost and the load has its cost
    has_plans = False  # outside captures, for any signature so far
    _expected: frozenset[Hashable] = frozenset()

    def leaves(self, x: torch.Tensor, w: torch.Tensor | None) -> bool:
        """Whether the call looks like one whose plans lost to PyTorch, or were given up.

        Such a layer waits for the host, so a whole lookup would slow it. A mistake costs only a plan's gain.
        """
        try:
            outline = _outline(x, w)
        except (RuntimeError, AttributeError):  # it is no dense tensor
            return False
        if outline == self._last_lost:
            return not torch.cuda.is_current_stream_capturing()
        policy, self._last_lost = self.left.get(outline), None
        if policy is None or torch.cuda.is_current_stream_capturing():
            return False
        if policy.lost:
            policy.load[policy.place], self._last_lost = policy.cost, outline
            return True
        if is_deterministic() or compat.has_saved_tensor_hooks():  # it must run as it did before
            return False
        if resumes := policy.autograd_now() is not None:
            self.left = {other: each for other, each in self.left.items() if each is not policy}
        return not resumes

    def leave(self, x: torch.Tensor, w: torch.Tensor | None, policy: LayerPolicy) -> None:
        """A loss is for good, so it is not noted if a call that looks alike may have run on a plan."""
        is_left = not self.has_plans if policy.lost else policy.abandoned and policy.lasting
        if is_left and len(self.left) < self.most:
            self.left = {_outline(x, w): policy, **self.left}

    def join(self, load: Load, rests: Rests | None) -> None:
        self.load, self.rests, self._last_lost = load, rests, None
        for policy in list(self.values()):
            if isinstance(policy, LayerPolicy):
                policy.join(load, id(self))

    def expire(self, source: Hashable) -> list[Any]:
        before = list(self)
        expired = super().expire(source)
        if self.rests and (expired or self.has_waited):
            self.rests.forget()
        if expired:
            self.left, self._last_lost = {}, None
            self.has_plans &= bool(self)
            self.last_expired = [*self.last_expired, *expired]
            self.expect(*(key for key in before if key not in self))
        return expired

    def expect(self, *keys: Hashable) -> None:
        """These are no new shapes, so their next calls wait until their cached plans are compared."""
        self._expected = frozenset([*self._expected, *keys][-self.most :])

    def missed(
        self, layer: nn.Module, x: torch.Tensor, key: Hashable, kind: Hashable, needs: adaptive.Asking
    ) -> LayerPolicy | str:
        """A new policy, or why there is none. `kind` is what else tells layers with this key apart."""
        is_later = self.has_run and self.postponed is None
        if is_later and settings.current().on_miss_in_pytorch == "adaptive":
            at_once = bool(self._expected) and key in self._expected
            rests = self.rests
            if not adaptive.is_ready((kind, key), needs, at_once, step=rests.step if rests else None):
                self.has_waited = True
                if rests:
                    rests.has_waiting = True
                return WAITING
        elif self.postponed and key in self.postponed and _may_change():
            self.postponed[key].calls += 1
            return POSTPONED
        if isinstance(found := needs(), str):
            self.keep(key, found, memo.now())
            return found
        try:
            if is_later or not budgets.can_search_on(found.device):
                return self.made(key, found)
            return self._first(key, found)
        except CacheMissError:
            was_seen = deferred.holds((kind, key)) or was_passed(layer, x)
            if not (was_seen or (self.rests and self.rests.has_rested())):
                raise
            self.has_run = True
            self.keep(key, WAITING, memo.now())
            return WAITING

    def made(self, key: Hashable, needs: Needs) -> LayerPolicy:
        """It is kept if it lasts."""
        since, self.last_expired, self._last_lost = memo.now(), (), None
        policy: LayerPolicy = needs.prepare()
        self.has_plans |= policy.eager is not None
        if self.load is not None:
            policy.join(self.load, id(self))
        if policy.lasting:
            self.keep(key, policy, since, [p for each in policy.decisions for p in each.op.problems()])
        return policy

    def _first(self, key: Hashable, needs: Needs) -> LayerPolicy | str:
        self.has_run = True
        searches = budgets.searches_for(needs.ops, needs.device)
        if searches and self.postponed is not None and _may_change():
            self.postponed[key] = Postponed(needs, searches, budgets.flags_of(needs.ops[0]), calls=1)
            return POSTPONED
        with first_call(is_whole=False, is_layer=True):
            budgets.tune_together(searches, min(_LAYERS_PER_SEARCH / self.layers_left, 1.0))
            return self.made(key, needs)


def _outline(x: torch.Tensor, w: torch.Tensor | None) -> Hashable:
    """Between two layers PyTorch's own code empties the host's caches, so each item costs dearly."""
    trains = w is None or w.requires_grad
    return x.shape, x.stride(), x.dtype, x.requires_grad, trains, is_grad_enabled(), is_autocast_enabled()


def _may_change() -> bool:
    """Whether a call may run in PyTorch now and on a plan the next time, which a checkpoint's may not."""
    is_example = is_under_way()  # whose results nobody sees
    return is_example or not (is_deterministic() or compat.has_saved_tensor_hooks())
