"""`on_miss="adaptive"`: a new shape runs in PyTorch, and is tuned in short pauses once it has recurred.

A shape is an eager layer's signature or a compiled graph's sizes. Its own calls do all the work, so the
program is paused only while it runs the shape, and under the flags that the shape runs with.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from math import inf
from time import perf_counter as now_s
from time import sleep
from typing import Any, NamedTuple
from weakref import WeakSet, finalize

import torch
from msgspec.structs import replace

from tuner import memo, settings
from tuner import torch_compat as compat
from tuner.cache import open_cache
from tuner.errors import NoCandidateError
from tuner.graphs.describe import describe
from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.torch import budgets, decisions, deferred
from tuner.torch.budgets import Search
from tuner.torch.decisions import Leeway, NotYetError
from tuner.torch.flags import is_deterministic
from tuner.torch.norms import AnyOp
from tuner.tuning import pacing
from tuner.tuning.background import BackgroundSearch, Report

WAITING = "a new shape runs in PyTorch until it has recurred enough to repay a search"

_MOST_SHAPES = 8192
_MOST_NOTES = 256  # for `tune --missed`, whose folder has room for only a few times as many
_LOOK_GROWTH = 4  # of a shape's calls, after which another process may have tuned it
_FIRST_LOOKS = 3  # before its search is due
_LOADING_S = 0.05  # of a pause, in which another plan may start to load
_COMPARING_FIRST_S = 1.0  # that a search holds back for, while a shape has only comparisons left
_LONGEST_DRAIN_S = 1.0
_IDLE_S = 60.0
_ROOM_BYTES, _ROOM_TENSORS = 3 << 30, 32  # for the search's processes, and for its references
_LEAST_ROOM_BYTES = 1 << 29  # below it the program may be about to need what the search holds

_Name = Callable[[], object] | None

_log = logging.getLogger("tuner")


class Needs(NamedTuple):
    """What a shape runs, and how its plans are loaded and compared, which gives the ops' decisions."""

    ops: Sequence[AnyOp]
    device: torch.device
    prepare: Callable[[], Any]


Asking = Callable[[], Needs | str]  # or why no plan could serve the shape


class Step:
    """One pass through a model."""

    weight = 1  # the steps that it stands for, if the others went uncounted


_ALONE = Step()


class _State(Enum):
    NEW = auto()
    UNTUNED = auto()
    PINNED = auto()  # to PyTorch, by a deterministic run
    PREPARING = auto()
    PREPARED = auto()
    LEFT = auto()  # to PyTorch, after a failure


class _Shape:
    state = _State.NEW
    calls = 0
    first_step: Step | None = None  # which stands for no other, as they may have lacked the shape
    is_ready = False
    next_calls: float = 0  # before which its calls have nothing to do
    look_calls: float = 0
    due_calls: float = inf
    call_us = 0.0
    searches: Sequence[Search] = ()
    was_searched = False
    checkpoints: "WeakSet[Any] | None" = None  # those that ran it in PyTorch, and may run it again

    @property
    def worth_us(self) -> float:
        return self.calls * self.call_us / len(self.searches)


class _Scheduler:
    def __init__(self) -> None:
        self._shapes: memo.Recent[_Shape] = memo.Recent(_MOST_SHAPES)
        self._lookups = pacing.Pace(pacing.LOOKUPS_SHARE, pacing.LOOKUPS_BURST_S)
        self._pauses, self._payoff = pacing.Pace(pacing.PAUSES_SHARE), pacing.Payoff()
        self._lock = threading.RLock()
        self._due: dict[_Shape, None] = {}  # those that have run since the latest search began
        self._pinned: set[int] = set()  # hashes, which outlast `_shapes`: a plan may be stored meanwhile
        self._background: BackgroundSearch | None = None
        self._searching: tuple[_Shape, Search] | None = None
        self._paused_s = 0.0  # for the latest turn
        self._may_search, self._has_warned, self._wants_comparing = True, False, False
        self._notes = 0

    def is_ready(self, key: Hashable, needs: Asking, at_once: bool, name: _Name, step: Step) -> bool:
        if (shape := self._shapes.get(key)) is None:
            self._shapes.keep(key, shape := _Shape())
            shape.first_step = step
            if is_deterministic():
                self._settle_for_good(shape, needs, hash(key))
            elif at_once:
                self._look_now(shape, needs)
        elif shape.is_ready:
            return True
        shape.calls += 1 if step is shape.first_step else step.weight
        if shape.calls >= shape.next_calls and (work := self._work(shape, needs)):
            self._if_free(work, shape)
        # A checkpoint's second run must save the same tensors as its first.
        if shape.state is _State.PREPARED and not shape.checkpoints:
            shape.is_ready = True
            return True
        if shape.calls == 1:
            deferred.note(name() if name else key)
        if compat.has_saved_tensor_hooks() and (keeper := compat.saved_tensors_keeper()):
            shape.checkpoints = shape.checkpoints or WeakSet()
            shape.checkpoints.add(keeper)
        return False

    @property
    def needs_pauses(self) -> bool:
        return self._may_search and bool(self._searching or self._due or self._wants_comparing)

    def _look_now(self, shape: _Shape, needs: Asking) -> None:
        with self._lock:
            self._guarded(lambda: self._look(shape, needs, leeway=None), shape)

    def _settle_for_good(self, shape: _Shape, needs: Asking, mark: int) -> None:
        """What a deterministic shape runs first, it runs from then on."""
        if mark not in self._pinned:
            self._look_now(shape, needs)
        if shape.state is _State.NEW:
            shape.state, shape.next_calls = _State.LEFT, inf
        if shape.state is not _State.PREPARED:
            self._pinned.add(mark)

    def _work(self, shape: _Shape, needs: Asking) -> Callable[[], None] | None:
        """What may be done for the shape now. Most calls end here, with nothing."""
        time_s = now_s()
        if shape.state is _State.PREPARING:
            # A search that outlasts its pause still has its turn on the GPU, which a comparison would await.
            if time_s >= self._pauses.opens_s and not (self._background and self._background.is_at_work):
                return lambda: self._prepare(shape, needs)
            self._wants_comparing = True
        elif shape.calls >= shape.look_calls and time_s >= self._lookups.opens_s:
            # Loading a plan takes no longer than PyTorch's own first run of a shape.
            leeway = Leeway(inf if shape.calls == 1 else time_s + _LOADING_S, comparisons=0)
            return lambda: self._look(shape, needs, leeway)
        elif shape.searches and shape.calls >= shape.due_calls and self._may_search:
            self._due[shape] = None
            if time_s >= self._pauses.opens_s + _COMPARING_FIRST_S * self._wants_comparing:
                return self._search
        return None

    def _if_free(self, work: Callable[[], None], shape: _Shape) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._guarded(work, shape)
            finally:
                self._lock.release()

    def _guarded(self, work: Callable[[], None], shape: _Shape) -> None:
        try:
            if not torch.cuda.is_current_stream_capturing():
                work()
        except Exception as error:
            shape.state, shape.next_calls, shape.searches = _State.LEFT, inf, ()
            self._warn(error)

    def _look(self, shape: _Shape, needs: Asking, leeway: Leeway | None) -> None:
        began_s, found = now_s(), needs()
        if shape.state is _State.PINNED:
            self._note(shape.searches)
            shape.next_calls = inf
        elif isinstance(found, str):
            shape.state, shape.next_calls = _State.PREPARED, inf
            return
        elif searches := budgets.missing(found.ops, found.device):
            self._wait(shape, searches)
        elif self._prepared(shape, found, leeway) and shape.calls <= 1:
            return  # a warm cache serves every shape at once
        self._lookups.spend(began_s, now_s() - began_s, _ranks())

    def _wait(self, shape: _Shape, searches: list[Search]) -> None:
        floors_us = [floor_us(key.problem, key.platform.device, key.limits.allow_tf32) for _, key in searches]
        searches, (_, key) = list(dict.fromkeys(searches)), searches[0]
        if shape.state is _State.UNTUNED:
            self._note(searches)
        shape.searches, shape.call_us = searches, sum(map(pacing.untuned_us, floors_us))
        due_calls = self._calls_to_repay(shape)
        shape.look_calls = max(_LOOK_GROWTH * shape.calls, due_calls / _LOOK_GROWTH**_FIRST_LOOKS, 2)
        # A deterministic run starts no search either: its next run would round differently.
        shape.state, shape.due_calls = (
            (_State.PINNED, inf) if key.limits.deterministic else (_State.UNTUNED, due_calls)
        )
        shape.next_calls = min(shape.look_calls, shape.due_calls)

    def _calls_to_repay(self, shape: _Shape) -> int:
        return self._payoff.calls_to_repay(shape.call_us, len(shape.searches) * _for_searches().budget_s)

    def _note(self, searches: Sequence[Search]) -> None:
        for _, key in searches[: _MOST_NOTES - self._notes]:
            open_cache(settings.current()).note_missed(Item(describe(key.problem), key.problem), key.limits)
            self._notes += 1

    def _prepare(self, shape: _Shape, needs: Asking) -> None:
        self._wants_comparing, found = False, needs()
        assert isinstance(found, Needs)
        if self._drained(found.device):
            began_s = now_s()
            self._prepared(shape, found, Leeway(began_s + _LOADING_S, comparisons=1))
            self._pauses.spend(began_s, now_s() - began_s, _ranks())

    def _prepared(self, shape: _Shape, needs: Needs, leeway: Leeway | None) -> bool:
        """Go on loading and comparing. What is done is remembered, so the next try gets further."""
        shape.state, shape.next_calls, shape.searches = _State.PREPARING, 0, ()
        try:
            with decisions.within(leeway):
                found = needs.prepare().decisions
        except NotYetError:
            return False
        shape.state, shape.next_calls = _State.PREPARED, inf
        if shape.was_searched and (times := [each.comparison for each in found if each.comparison]):
            self._payoff.learn(
                sum(each.pytorch.gpu_us for each in times),
                sum(min(each.plan.gpu_us, each.pytorch.gpu_us) for each in times),
            )
        return True

    def _search(self) -> None:
        try:
            if self._background is None or self._searching is None:
                self._begin()
            elif report := self._background.report():
                self._go_on(self._background, *self._searching, report)
        except Exception as error:
            self._may_search = False
            self._stop()
            self._warn(error)

    def _begin(self) -> None:
        due, self._due = [each for each in self._due.copy() if each.searches], {}
        for shape in due:  # searches may have gained less than was hoped when it became due
            shape.due_calls = self._calls_to_repay(shape)
        if not (due := [each for each in due if each.calls >= each.due_calls]):
            return
        shape = max(due, key=lambda each: each.worth_us)
        ordinal, key = search = shape.searches[0]
        if free_bytes(ordinal) < _ROOM_BYTES + _ROOM_TENSORS * key.problem.traffic_bytes:
            shape.calls //= 2
            self._rest()
            return
        rest_s = pacing.LONGEST_PAUSE_S * _ranks() / pacing.PAUSES_SHARE
        if self._background is None:
            self._background = BackgroundSearch(_IDLE_S + 2 * rest_s)
            # New settings end this scheduler, and its search would keep its memory and its problem.
            finalize(self, self._background.stop).atexit = False
        in_force = replace(_for_searches(), limits=key.limits)
        self._background.begin(ordinal, Item(describe(key.problem), key.problem), in_force)
        self._searching, self._paused_s = (shape, search), 0.0

    def _go_on(self, background: BackgroundSearch, shape: _Shape, search: Search, report: Report) -> None:
        ordinal, _ = search
        # What outlasted the latest pause took its time from the program all the same.
        if (overrun_s := report.busy_s - self._paused_s) > 0:
            self._paused_s = inf
            self._pauses.spend(now_s(), overrun_s, _ranks())
        elif report.state != "paused":
            self._searching = None
            self._settle(shape, search, report)
        elif free_bytes(ordinal) < _LEAST_ROOM_BYTES:
            self._stop()
            self._rest()
        elif self._drained(torch.device("cuda", ordinal)):
            began_s = now_s()
            try:
                background.give_turn(pacing.TURN_S, pacing.LONGEST_PAUSE_S)
            finally:
                self._paused_s, self._wants_comparing = now_s() - began_s, False
                self._pauses.spend(began_s, self._paused_s, _ranks())

    def _settle(self, shape: _Shape, search: Search, report: Report) -> None:
        problem = search[1].problem
        _log.info("background search for %s: %s %s", describe(problem), report.state, report.reason)
        if report.state == "failed":
            decisions.note_failure(search[1], NoCandidateError(report.reason))
        elif report.state == "claimed":  # other shapes go first
            shape.calls -= shape.calls // 4
        if report.state != "dropped" and shape.state is _State.UNTUNED:
            shape.searches = [each for each in shape.searches if each != search]
            shape.was_searched = True
            if not shape.searches:
                shape.look_calls = shape.next_calls = 0

    def _drained(self, device: torch.device) -> bool:
        """The program's queued work would spoil a timing. The wait for it is no loss, as the GPU is busy."""
        if not (is_idle := becomes_idle(device)):
            self._pauses.spend(now_s(), _LONGEST_DRAIN_S, _ranks())
        return is_idle

    def _rest(self) -> None:
        self._pauses.spend(now_s(), pacing.LONGEST_PAUSE_S, _ranks())

    def _stop(self) -> None:
        if self._background:
            self._background.stop()
        self._background = self._searching = None

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            reason = f"{type(error).__name__}: {error}"
            warnings.warn(f"new shapes are left to PyTorch, as tuning failed: {reason}", RuntimeWarning, 2)


_schedulers = memo.Memo(1)  # until the settings change


def is_ready(
    key: Hashable, needs: Asking, at_once: bool = False, name: _Name = None, step: Step | None = None
) -> bool:
    """Count a call of a shape, and say whether it can be decided with no wait. If not, run it in PyTorch.

    `at_once` waits for comparisons, but for no search.
    `name` gives what `deferred` knows the shape by, if not by its key.
    """
    if (scheduler := _schedulers.get(None)) is None:
        _schedulers.keep(None, scheduler := _Scheduler(), memo.now())
    return scheduler.is_ready(key, needs, at_once, name, step or _ALONE)


def needs_pauses() -> bool:
    """Whether a search or a comparison is held up until a shape is counted again."""
    return (scheduler := _schedulers.get(None)) is not None and scheduler.needs_pauses


def becomes_idle(device: torch.device) -> bool:
    """Polled, and for this stream alone: a collective may be waiting for a rank that waits for us."""
    stream, until_s = torch.cuda.current_stream(device), now_s() + _LONGEST_DRAIN_S
    while not stream.query():
        if now_s() > until_s:
            return False
        sleep(0.0002)
    return True


def free_bytes(ordinal: int) -> int:
    return torch.cuda.mem_get_info(ordinal)[0]


def _for_searches() -> settings.Settings:
    in_force = settings.current()
    return in_force if in_force.budget_chosen else replace(in_force, budget_s=pacing.SEARCH_S)


def _ranks() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
