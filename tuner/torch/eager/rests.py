"""Leaving a model's whole steps to PyTorch, at the sizes where its layers would only slow them.

Between other layers a lookup or a launch costs the host several times what it does in a loop. So a model
that waits for the host can lose on plans that each won alone, and even on looking for plans.
"""

import threading
from collections import deque
from collections.abc import Hashable
from math import inf
from statistics import median
from time import perf_counter as now_s
from typing import Any

import torch
from torch import is_autocast_enabled, is_grad_enabled

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.torch import adaptive, deferred
from tuner.torch.eager.policies import LayerPolicy, Load
from tuner.torch.flags import is_deterministic

LEAST_LAYERS = 8  # with fewer, following the steps costs more than it saves

PLANLESS_STEPS = 3  # in a row, after which a size rests with no trial
SETTLING_STEPS = 16  # on plans before a trial, in which their replays are made
VISIT_STEPS = 32  # of a resting size, of which one has lookups
_VISIT_S = 1.0  # between those at most, while a search needs their pauses
_TRIAL_GROWTH = 8  # of a size's steps, from one trial to the next
_MOST_PAIRS, _WINNING_LEAD, _LOSING_LEAD = 16, 6, -4  # plans must win clearly, as hosts are noisy
_MOST_CALLS = 8  # for each layer in a step, beyond which another layer marks the steps
_MOST_SIZES = 1024


def _is_timeable(x: torch.Tensor | None) -> bool:
    return x is not None and x.is_cuda


def _mark(device: torch.device) -> Any:
    """The GPU's clock shows a step's length whichever side waits, and however far the host is ahead."""
    (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(device))
    return event


class _Trial:
    """The program's own steps, with plans and without in turn. It never waits for the GPU."""

    def __init__(self) -> None:
        self.spans: deque[tuple[bool, Any, Any]] = deque()
        self.times_ms: dict[bool, list[float]] = {True: [], False: []}
        self.steps = 0

    def takes_plans(self) -> bool:
        """The turns have no period, so they cannot fall in with one of the program's."""
        self.steps += 1
        return not (self.steps - 1).bit_count() % 2

    def plans_win(self) -> bool | None:
        while self.spans and all(mark.query() for mark in self.spans[0][1:]):
            has_plans, start, end = self.spans.popleft()
            self.times_ms[has_plans].append(start.elapsed_time(end))
        pairs = list(zip(self.times_ms[True], self.times_ms[False], strict=False))
        lead = sum(1 if ours < theirs else -1 for ours, theirs in pairs)
        is_open = _LOSING_LEAD < lead < _WINNING_LEAD and len(pairs) < _MOST_PAIRS
        return None if is_open else lead >= _WINNING_LEAD


class _Size:
    """The steps that begin with like inputs."""

    def __init__(self, name: Hashable, device: torch.device) -> None:
        self.name, self.device = name, device
        self.trial: _Trial | None = None
        self.calls = self.skipped = 0  # the layers' calls in its last step with lookups, and its steps since
        self.has_waiting = False  # whether that step had a shape that is still to be tuned
        self._planned: set[LayerPolicy] = set()  # those whose plans the verdict or the trial is about
        self._steps = self._planless_steps = 0
        self._settles_at = inf  # the step at which the next trial's plans begin to settle
        self._has_lost = self._is_noted = False

    def learn(self, calls: int, planned: list[LayerPolicy], has_waiting: bool) -> None:
        """From a step with lookups."""
        self.calls, self.skipped, self.has_waiting = calls, 0, has_waiting
        self._planless_steps = 0 if planned else self._planless_steps + 1
        if self._planless_steps >= PLANLESS_STEPS:
            self._planned, self.trial = set(), None
        elif self.trial:
            self._planned.update(planned)
        elif not self._planned.issuperset(planned):
            self._planned, self._settles_at = set(planned), 0

    def rests_now(self, load: Load, is_visited: bool) -> bool:
        self._steps += 1
        if self._planned and self._steps >= self._settles_at:
            self._go_on(load)
        if self.trial:
            return self._steps >= self._settles_at + SETTLING_STEPS and not self.trial.takes_plans()
        is_idle = self._has_lost if self._planned else self._planless_steps >= PLANLESS_STEPS
        return is_idle and not is_visited and self.skipped + 1 < VISIT_STEPS

    def note(self) -> None:
        """Inner layers may meet new shapes unseen, which must be no error for a later process."""
        if not self._is_noted and settings.current().on_miss_in_pytorch == "adaptive":
            self._is_noted = True
            deferred.note(self.name)

    def _go_on(self, load: Load) -> None:
        if trial := self.trial:
            if (wins := trial.plans_win()) is not None:
                self._settle(None if wins else (median(trial.times_ms[True]), median(trial.times_ms[False])))
        elif (self.has_waiting or load.waits_for_the_host()) and all(e.may_change for e in self._planned):
            self.trial, self._settles_at = _Trial(), self._steps
        else:
            self._settle(None)
        if self.trial and self._steps == self._settles_at + SETTLING_STEPS - 1:
            for policy in self._planned:
                policy.prime_all()

    def _settle(self, losing_ms: tuple[float, float] | None) -> None:
        self._has_lost, self.trial = losing_ms is not None, None
        self._settles_at = _TRIAL_GROWTH * max(self._steps, SETTLING_STEPS)
        for policy in self._planned:
            policy.losing_steps_ms = losing_ms


class Rests:
    """A model's. A step lasts from one call of its leading layer to the next, the backward pass included."""

    def __init__(self, load: Load, layers: int) -> None:
        self.has_waiting = False  # in this step, as its layers tell
        self.weight = 1  # the steps that this one stands for
        self._load, self._layers = load, layers
        self._lock = threading.Lock()
        self._sizes: memo.Recent[_Size] = memo.Recent(_MOST_SIZES)
        self._leader: int | None = None
        self._size: _Size | None = None
        self._planned: list[LayerPolicy] = []
        self._start: Any = None
        self._calls = self._passes = self._challenges = 0
        self._is_resting, self._visited_s = False, 0.0

    def forget(self) -> None:
        self._sizes, self._size, self._passes = memo.Recent(_MOST_SIZES), None, 0

    def passes(self, layer: int, x: torch.Tensor) -> bool:
        """Whether the call goes to PyTorch with no lookup. The layers are numbered from the model's end."""
        if is_grad_enabled() and compat.has_saved_tensor_hooks():  # a checkpoint must run the same way twice
            return False
        if layer == self._leader:
            self._begin(x)
        if self._passes > 0:  # no more than a step has, as the leader may never come back
            self._passes -= 1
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
        if self._size and not (is_grad_enabled() and compat.has_saved_tensor_hooks()):
            self._planned.append(policy)

    def has_rested(self) -> bool:
        """In an earlier process, at this step's size."""
        return (size := self._size) is not None and deferred.holds(size.name)

    def _lead(self, layer: int, x: torch.Tensor) -> None:
        self._leader = layer
        self.forget()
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
        self._size, self._start, self._is_resting = None, None, False
        self._calls, self._passes, self.weight, self._planned, self.has_waiting = 0, 0, 1, [], False

    def _choose(self, x: torch.Tensor) -> None:
        name = self._layers, x.shape, x.dtype, x.device, is_grad_enabled(), is_autocast_enabled()
        if (size := self._sizes.get(name)) is None:
            self._sizes.keep(name, size := _Size(name, x.device))
        is_visited = size.has_waiting and now_s() > self._visited_s + _VISIT_S and adaptive.needs_pauses()
        self._size, self._is_resting = size, size.rests_now(self._load, is_visited)
        if self._is_resting:
            self._passes = size.calls
            size.note()
        else:
            self.weight, self._visited_s = size.skipped + 1, now_s()
        if size.trial and size.trial.steps:
            self._start = _mark(size.device)
