"""Leaving a model's whole steps to PyTorch, at the sizes where its layers would only slow them.

Between other layers a lookup or a launch costs the host several times what it does in a loop. So a model
that waits for the host can lose on plans that each won alone, and even on looking for plans.
"""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from math import inf
from statistics import median
from time import perf_counter as now_s
from typing import Any
from weakref import WeakSet

import torch
from torch import is_autocast_enabled, is_grad_enabled, nn

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.errors import TunerError
from tuner.torch import adaptive, deferred
from tuner.torch.eager.policies import LayerPolicy, Load
from tuner.torch.flags import is_deterministic

LEAST_LAYERS = 8  # with fewer, following the steps costs more than it saves

PLANLESS_STEPS = 3  # in a row, after which a size rests with no trial
SETTLING_STEPS = 16  # on plans before a trial, in which their replays are made
VISIT_STEPS = 32  # of a resting size, of which one has lookups
_VISIT_S = 1.0  # between those at most, while a search needs their pauses
_TRIAL_GROWTH = 8  # of a size's steps, from one trial to the next
_MOST_PAIRS, _CLEAR_LEAD = 16, 6  # plans must win clearly, as hosts are noisy
_LONG_TURN_STEPS = 12  # evens out noise, and a model's several calls for one backward pass
_MOST_CALLS = 8  # for each layer in a step, beyond which another layer marks the steps
_MOST_SIZES = 1024
_LOOKUP_US = 10.0  # at the least, between other layers


def _is_timeable(x: torch.Tensor | None) -> bool:
    return x is not None and x.is_cuda and torch.version.cuda is not None


def _mark(device: torch.device) -> Any:
    """The GPU's clock shows a step's length whichever side waits, and however far the host is ahead."""
    (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(device))
    return event


def _weight_shapes(layer: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(each.shape for each in layer.parameters(recurse=False))


def was_passed(layer: nn.Module, x: torch.Tensor) -> bool:
    """Whether a process passed a like call on to PyTorch in the first step of a size."""
    return deferred.holds((_weight_shapes(layer), x.shape, x.dtype))


class _Trial:
    """The program's own steps, with plans and without in turn. It never waits for the GPU."""

    def __init__(self, turn_steps: int) -> None:
        self.turn_steps, self.steps = turn_steps, 0
        self.spans: deque[tuple[bool, Any, Any]] = deque()
        self._times_ms: dict[bool, list[float]] = {True: [], False: []}

    def takes_plans(self) -> bool:
        """Each pair of turns has both sides, in an order that cancels drift."""
        turn, self.steps = self.steps // self.turn_steps, self.steps + 1
        return not turn.bit_count() % 2

    def lead(self) -> int | None:
        """The pairs of turns that plans won, less those that they lost. None while more are needed."""
        while self.spans and all(mark.query() for mark in self.spans[0][1:]):
            has_plans, start, end = self.spans.popleft()
            self._times_ms[has_plans].append(start.elapsed_time(end))
        pairs = list(zip(self._turns_ms(True), self._turns_ms(False), strict=False))
        lead = sum(1 if ours < theirs else -1 for ours, theirs in pairs)
        return lead if abs(lead) >= _CLEAR_LEAD or len(pairs) >= _MOST_PAIRS else None

    def steps_ms(self) -> tuple[float, float]:
        """With plans and without."""
        return median(self._turns_ms(True)), median(self._turns_ms(False))

    def _turns_ms(self, has_plans: bool) -> list[float]:
        times_ms, count = self._times_ms[has_plans], self.turn_steps
        return [sum(times_ms[end - count : end]) / count for end in range(count, len(times_ms) + 1, count)]


class _Size:
    """The steps that begin with like inputs."""

    def __init__(self, name: Hashable, device: torch.device) -> None:
        self.name, self.device = name, device
        self.trial: _Trial | None = None
        self.calls = self.skipped = 0  # the layers' calls in its last step with lookups, and its steps since
        self.has_waiting = False  # whether that step had a shape that is still to be tuned
        self._planned: WeakSet[LayerPolicy] = WeakSet()  # whose plans the verdict or the trial is about
        self.steps = self._planless_steps = 0
        self._settles_at = inf  # the step at which the next trial's plans begin to settle
        self._has_lost = self._is_noted = False

    def learn(self, calls: int, planned: list[LayerPolicy], has_waiting: bool) -> None:
        """From a step with lookups."""
        self.calls, self.skipped, self.has_waiting = calls, 0, has_waiting
        self._planless_steps = 0 if planned else self._planless_steps + 1
        if self._planless_steps >= PLANLESS_STEPS:
            self._planned.clear()
            self.trial = None
        elif not self._planned.issuperset(planned):
            self._planned.update(planned)
            self._settles_at = self._settles_at if self.trial else 0

    def rests_now(self, load: Load, is_visited: bool) -> bool:
        self.steps += 1
        if (self.trial or self._planned) and self.steps >= self._settles_at:
            self._go_on(load)
        if self.trial:
            return self.steps >= self._settles_at + SETTLING_STEPS and not self.trial.takes_plans()
        is_idle = self._has_lost if self._planned else self._planless_steps >= PLANLESS_STEPS
        return is_idle and not is_visited and self.skipped + 1 < VISIT_STEPS

    def note(self) -> None:
        """Inner layers may meet new shapes unseen, which must be no error for a later process."""
        if not self._is_noted and settings.current().on_miss_in_pytorch == "adaptive":
            self._is_noted = True
            with suppress(TunerError):  # without a usable platform nothing misses the cache
                deferred.note(self.name)

    def _go_on(self, load: Load) -> None:
        if trial := self.trial:
            if (lead := trial.lead()) is not None:
                if abs(lead) < _CLEAR_LEAD and trial.turn_steps == 1:
                    self.trial = _Trial(_LONG_TURN_STEPS)
                else:
                    self._settle(None if lead >= _CLEAR_LEAD else trial.steps_ms())
        elif (self.has_waiting or load.waits_for_the_host()) and all(e.may_change for e in self._planned):
            self.trial, self._settles_at = _Trial(turn_steps=1), self.steps
        else:
            self._settle(None)
        if self.trial and self.steps == self._settles_at + SETTLING_STEPS - 1:
            for policy in self._planned:
                policy.prime_all()

    def _settle(self, losing_ms: tuple[float, float] | None) -> None:
        self._has_lost, self.trial = losing_ms is not None, None
        self._settles_at = _TRIAL_GROWTH * max(self.steps, SETTLING_STEPS)
        for policy in self._planned:
            policy.verdicts[self] = losing_ms


class _NewSizes:
    """Their first steps, which rest once several in a row found next to nothing in the cache."""

    def __init__(self) -> None:
        self.calls = self.skipped = self._misses = 0

    def learn(self, calls: int, planned: list[LayerPolicy], has_waiting: bool) -> None:
        is_miss = has_waiting and sum(each.cost.gpu_us for each in planned) < calls * _LOOKUP_US
        self.calls, self.skipped, self._misses = calls, 0, self._misses + 1 if is_miss else 0

    def rests_now(self, is_visited: bool) -> bool:
        rests = self._misses >= PLANLESS_STEPS and not is_visited and self.skipped + 1 < VISIT_STEPS
        self.skipped += rests
        return rests


class Rests:
    """A model's. A step lasts from one call of its leading layer to the next, the backward pass included."""

    def __init__(self, load: Load, layers: Sequence[nn.Module]) -> None:
        self.has_waiting = False  # in this step, as its layers tell
        self.step = adaptive.Step()
        self._load, self._layers = load, len(layers)
        self._weights = list(map(_weight_shapes, layers))
        self._model = deferred.digest(self._weights)
        self._passed: set[Hashable] | None = None  # the calls of this step, if it is a size's first and rests
        self._lock = threading.Lock()
        self._sizes: memo.Recent[_Size] = memo.Recent(_MOST_SIZES)
        self._leader: int | None = None
        self._size: _Size | None = None
        self._planned: list[LayerPolicy] = []
        self._start: Any = None
        self._calls = self._passes = self._challenges = 0
        self._is_resting, self._visited_s = False, 0.0
        self._new = _NewSizes()

    def forget(self) -> None:
        self._sizes, self._size, self._passes, self._new = memo.Recent(_MOST_SIZES), None, 0, _NewSizes()

    def passes(self, layer: int, x: torch.Tensor) -> bool:
        """Whether the call goes to PyTorch with no lookup. The layers are numbered from the model's end."""
        if compat.has_saved_tensor_hooks():  # a checkpoint must run the same way twice
            return False
        if layer == self._leader:
            self._begin(x)
        if self._passes > 0:  # no more than a step has, as the leader may never come back
            self._passes -= 1
            if self._passed is not None:
                self._note(self._passed, layer, x)
            return True
        if self._leader is None:
            self._lead(layer, x)
        elif self._calls > _MOST_CALLS * self._layers:  # the first of those that still run takes over
            self._challenges = self._layers
            self._lead(layer, x)
        elif self._challenges > 0:
            self._challenges -= 1
            if layer > self._leader:
                self._lead(layer, x)
        self._calls += 1
        return False

    def ran(self, policy: LayerPolicy) -> None:
        """On its plans."""
        if self._size and not compat.has_saved_tensor_hooks():
            self._planned.append(policy)

    def has_rested(self) -> bool:
        """In an earlier process, at this step's size."""
        return (size := self._size) is not None and deferred.holds(size.name)

    def _note(self, passed: set[Hashable], layer: int, x: torch.Tensor) -> None:
        """A later process may meet the call where it cannot tell the step: in a copy, a part or a thread."""
        try:
            call = self._weights[-layer], x.shape, x.dtype
        except (RuntimeError, AttributeError):  # it is no dense tensor
            return
        if call not in passed:
            passed.add(call)
            deferred.note(call)

    def _is_overdue(self) -> bool:
        return now_s() > self._visited_s + _VISIT_S and adaptive.needs_pauses()

    def _lead(self, layer: int, x: torch.Tensor) -> None:
        self._leader, self._size = layer, None
        self._begin(x)

    def _begin(self, x: torch.Tensor) -> None:
        if self._lock.acquire(blocking=False):  # other threads' steps go as this one's does
            try:
                is_seen = _is_timeable(x) and not torch.cuda.is_current_stream_capturing()
                self._end(is_seen)
                if is_seen and not (x.is_nested or is_deterministic() or compat.intercepted()):
                    self._choose(x)
            finally:
                self._lock.release()

    def _end(self, may_mark: bool) -> None:
        if size := self._size:
            if size.trial and self._start and may_mark:
                size.trial.spans.append((not self._is_resting, self._start, _mark(size.device)))
            if self._is_resting:
                size.skipped += 1
            else:
                size.learn(self._calls, self._planned, self.has_waiting)
                if size.steps == 1:
                    self._new.learn(self._calls, self._planned, self.has_waiting)
        if self.has_waiting:  # so a search could have had its pause
            self._visited_s = now_s()
        self._size, self._start, self._passed, self._is_resting = None, None, None, False
        self._calls, self._passes, self._planned, self.has_waiting = 0, 0, [], False
        self.step = adaptive.Step()

    def _choose(self, x: torch.Tensor) -> None:
        name = self._model, self._leader, x.shape, x.dtype, x.device, is_grad_enabled(), is_autocast_enabled()
        if (size := self._sizes.get(name)) is None:
            self._sizes.keep(name, size := _Size(name, x.device))
        is_visited = size.has_waiting and self._is_overdue()
        self._size, self._is_resting = size, size.rests_now(self._load, is_visited)
        calls, skipped = size.calls, size.skipped
        if size.steps == 1:
            calls, skipped = self._new.calls, self._new.skipped
            self._is_resting = self._new.rests_now(self._is_overdue())
        if self._is_resting:
            self._passes, self._passed = calls, set() if size.steps == 1 else None
            size.note()
        else:
            self.step.weight = skipped + 1
        if size.trial and size.trial.steps:
            self._start = _mark(size.device)
