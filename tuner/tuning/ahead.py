"""Compiling for many problems before their searches begin, while the caller does something else.

A process of its own works out what each search will ask for first, as that needs the device and would
hold the caller's GIL. Here a thread only passes its answers on to the runner's backlog. Every problem's
baseline is asked for before the rest of any, since no search ends without it.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from tuner.cache import Key, open_cache
from tuner.errors import WorkerError
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Stage
from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.search.importing import import_optuna
from tuner.search.request import Request
from tuner.settings import Settings
from tuner.thread_pool import ThreadPool
from tuner.tuning import live
from tuner.tuning.hints import hints_for

if TYPE_CHECKING:
    from tuner.measure.backlog import Backlog
    from tuner.measure.worker import Worker
    from tuner.search.likely import Forecast

_FORECASTER = "tuner.tuning.forecaster:Forecaster"
_TIMEOUT_S = 60.0
_IDLE_S = 60.0
_KEPT_S = 900.0  # for a search that never comes; a large model can take minutes to compile

_log = logging.getLogger("tuner")


class _Wish(NamedTuple):
    stake_us: float
    settings: Settings
    earlier: tuple[Trial, ...]  # that its search goes on from
    whole: bool = False  # whether the baseline has been asked for already


class Ahead:
    """One GPU's. Its thread lives while anything is held for a search."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._changed = threading.Condition()
        self._waiting: dict[AnyProblem, _Wish] = {}
        self._kept_until_s: dict[AnyProblem, float] = {}
        self._forecasts: dict[AnyProblem, Forecast] = {}
        self._thread: threading.Thread | None = None
        self._is_answering = False  # a forecaster takes seconds to start, which no search should wait for
        self._backlog: Backlog[Any] | None = None

    def add(self, wishes: dict[AnyProblem, _Wish]) -> None:
        with self._changed:
            self._waiting |= {p: wish for p, wish in wishes.items() if p not in self._kept_until_s}
            self._kept_until_s |= dict.fromkeys(wishes, time.monotonic() + _KEPT_S)
            self._changed.notify()
            if not self._thread:
                thread = threading.Thread(target=self._serve, name="cudnn-tuner-ahead", daemon=True)
                with suppress(RuntimeError):  # no thread starts while the interpreter exits
                    thread.start()
                    self._thread = thread

    def drop(self, problems: Iterable[AnyProblem] | None) -> None:
        with self._changed:
            dropped = [
                p for p in (self._kept_until_s if problems is None else problems) if p in self._kept_until_s
            ]
            for problem in dropped:
                self._kept_until_s.pop(problem, None)
                self._waiting.pop(problem, None)
                self._forecasts.pop(problem, None)
            if dropped and self._backlog:
                self._backlog.drop(*dropped)
            self._changed.notify()

    def informed(self, problem: AnyProblem, request: Request) -> Request:
        if not (self._backlog and (found := self._forecasts.get(problem))):
            return request
        return replace(request, prepared=found.prepared(self._backlog.has), spaces=self.spaces(problem))

    def spaces(self, problem: AnyProblem) -> tuple[tuple[Stage, KnobSpace], ...]:
        return tuple(found.spaces) if (found := self._forecasts.get(problem)) else ()

    def prepared_for(self, problem: AnyProblem) -> dict[Candidate, float] | None:
        """None while its baseline is still to be foreseen or compiled."""
        with self._changed:
            found, is_coming = self._forecasts.get(problem), self._is_answering and problem in self._waiting
        if not (found and self._backlog):
            return None if is_coming else {}
        return None if found.awaits_baseline(self._backlog.is_pending) else found.ready(self._backlog.has)

    def weigh(self, problem: AnyProblem, stake_us: float) -> None:
        with self._changed:
            if problem in self._waiting:
                self._waiting[problem] = self._waiting[problem]._replace(stake_us=stake_us, whole=True)
            if problem in self._kept_until_s and self._backlog:
                self._backlog.weigh(problem, stake_us)

    def next_compile_us(self) -> float:
        with self._changed:
            stakes_us = [wish.stake_us for wish in self._waiting.values()]
        return max(*stakes_us, self._backlog.next_value if self._backlog else 0.0, 0.0)

    def is_working(self) -> bool:
        with self._changed:
            is_foreseeing = bool(self._thread and self._waiting)
        return is_foreseeing or bool(self._backlog and self._backlog.running)

    def finish(self) -> None:
        self.drop(None)
        if self._backlog:
            self._backlog.cancel()

    def _serve(self) -> None:
        forecaster = None
        while turn := self._next(forecaster):
            try:
                forecaster = forecaster or self._started()
                self._is_answering = forecaster.alive
                self._forecast(forecaster, *turn)
            except Exception as error:  # the searches compile for themselves, and report what is wrong
                _log.debug("nothing is compiled ahead for %s: %r", describe(turn[0]), error)
                with self._changed:
                    self._waiting.pop(turn[0], None)
                if not forecaster:
                    self.drop(None)

    def _next(self, forecaster: "Worker | None") -> tuple[AnyProblem, _Wish] | None:
        """The waiting problem with the most at stake, or None once nothing is held any more."""
        idle_at_s = time.monotonic() + _IDLE_S
        while True:
            with self._changed:
                self.drop([p for p, until_s in self._kept_until_s.items() if until_s < time.monotonic()])
                if self._waiting:
                    return max(self._waiting.items(), key=lambda each: (not each[1].whole, each[1].stake_us))
                if self._kept_until_s:
                    self._changed.wait(_IDLE_S)
                if ended := not self._kept_until_s:
                    self._thread, self._is_answering = None, False
            if forecaster and (ended or time.monotonic() >= idle_at_s):
                forecaster.stop()  # its context takes GPU memory
            if ended:
                return None

    def _started(self) -> "Worker":
        from tuner.cuda.driver import why_not_shared
        from tuner.measure.gpu_runner import shared_backlog
        from tuner.measure.worker import Worker
        from tuner.providers.platform import live_platform

        if obstacle := why_not_shared(self._ordinal):
            raise WorkerError(obstacle)
        forecaster = Worker(_FORECASTER, live_platform(self._ordinal), self._ordinal)
        try:
            with ThreadPool(2) as meanwhile:
                started = meanwhile.submit(forecaster.start)
                meanwhile.submit(import_optuna)
                self._backlog = shared_backlog(self._ordinal)
            started.result()
        except BaseException:
            forecaster.stop()
            raise
        return forecaster

    def _forecast(self, forecaster: "Worker", problem: AnyProblem, wish: _Wish) -> None:
        from tuner.measure.gpu_runner import shared_backlog
        from tuner.search.likely import Forecast

        key = Key(problem, live.platform_of(self._ordinal), wish.settings.limits)
        hints = hints_for(open_cache(wish.settings), key)
        asked = problem, key.limits, hints, wish.whole, wish.earlier
        found = forecaster.call("forecast", *asked, returns=Forecast, timeout_s=_TIMEOUT_S)
        backlog = shared_backlog(self._ordinal)
        with self._changed:
            if latest := self._waiting.pop(problem, None):  # its stake may have been measured meanwhile
                if not wish.whole:
                    self._waiting[problem] = latest._replace(whole=True)
                self._forecasts[problem] = found
                backlog.weigh(problem, latest.stake_us)
                backlog.add(problem, ((each.worth, each.stage, each.config) for each in found.compiles))


_by_ordinal: dict[int, Ahead] = {}
os.register_at_fork(after_in_child=_by_ordinal.clear)


def of(ordinal: int) -> Ahead:
    return _by_ordinal.setdefault(ordinal, Ahead(ordinal))


def start(
    items: Sequence[Item],
    settings: Settings,
    ordinal: int,
    earlier: Callable[[Item], tuple[Trial, ...]] = lambda item: (),
) -> None:
    """Returns at once. A problem that has been given already is only kept for longer."""
    if items:
        device, tf32 = live.platform_of(ordinal).device, settings.limits.allow_tf32
        wishes = {
            i.problem: _Wish(i.count * floor_us(i.problem, device, tf32), settings, earlier(i)) for i in items
        }
        of(ordinal).add(wishes)


def informed(ordinal: int, problem: AnyProblem, request: Request) -> Request:
    """With whatever is ready by now for this problem's search."""
    ahead = _by_ordinal.get(ordinal)
    return ahead.informed(problem, request) if ahead else request


def drop(ordinal: int, problems: Iterable[AnyProblem] | None = None) -> None:
    """Give up compiling for these problems, by default all, and free their results."""
    if ahead := _by_ordinal.get(ordinal):
        ahead.drop(problems)


@atexit.register
def _finish() -> None:
    for ahead in list(_by_ordinal.values()):
        ahead.finish()
