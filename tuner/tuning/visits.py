"""Sharing a total that is too short to search each problem in turn.

Such searches would mostly wait for compilers, and a first choice that is tens of times too slow would show
only once the time was spent. So each problem gets a short look first. After that, the GPU visits whichever
promises the most for its time, while the compilers work for those that measured furthest above their floors.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from operator import attrgetter
from statistics import median
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tuner.cache.vetting import CUT_SHORT
from tuner.errors import TunerError, UnavailableError
from tuner.graphs.workload import Item
from tuner.knob_spaces.floor import floor_us
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.result import TuneFailure, TuneResult
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.request import Request
from tuner.tuning.pool import FIRST_CHOICE_S

_LOOK_S = 0.08  # after the first choice has been timed
_LOOKS_SHARE = 0.4  # of what is left of the total, at most
_FIRST_VISIT_S = 0.1  # held back for each problem that has had none
_OVERHEAD_FINALISTS = 5  # a visit's tensors, reference and final rounds, in units of one finalist's cost
_LEAST_COST_S = 0.001
_SEARCH_S = 1.0  # enough to compile and time a round of changes
_BRIEF_SEARCH_S = 0.4
_MOST_BUDGETS = 4  # for one problem
_LEAST_GAP = 0.1  # of a problem's time: the floor is an estimate, and times below it occur
_NEGLIGIBLE = 0.001  # of the model's time; a problem with a smaller gap gets no search after its look
_FIRST_CHANCE, _SEARCH_CHANCE = 0.5, 2.5  # of the heuristics' entries and of a first search; see `_chance`
_COMPILES_OF_A_SEARCH = 12


class Site(Protocol):
    """A GPU and the compilers that work ahead for it."""

    def now_s(self) -> float: ...

    def search(self, item: Item, request: Request) -> TuneResult: ...

    def prepared_for(self, item: Item) -> Mapping[Candidate, float] | None:
        """Its likely candidates that wait for no compile, the most worth first; None if its baseline does."""

    def weigh(self, item: Item, stake_us: float) -> None:
        """Say how much its compiles matter."""

    def next_compile_us(self) -> float:
        """Worth x stake of the next compile that is made ahead, or 0 once all have started."""

    def wait(self) -> bool:
        """Give the compilers a moment. False at once if they have nothing under way."""


@dataclass(eq=False)
class Standing:
    """How far one problem has come. `trials` and `earlier_s` may start as those of an earlier total."""

    item: Item
    trials: tuple[Trial, ...] = ()
    earlier_s: float = 0.0
    result: TuneResult | None = None
    spent_s: float = 0.0
    searched_s: float = 0.0  # of that, in visits that could compile
    overhead_s: float = 0.0  # of a visit
    trial_s: float = 0.0
    gap_us: float = 0.0
    offered: set[Candidate] = field(default_factory=set)
    chance_tried: float = _FIRST_CHANCE
    searches: int = 0
    needs_compiles: bool = False  # a search without them has nothing new to try
    is_finished: bool = False

    @property
    def time_us(self) -> float:
        return self.item.count * self.result.time_us if self.result else 0.0

    @property
    def search_chance(self) -> float:
        return _SEARCH_CHANCE / (1 + self.searches)

    def expected_gain_us(self, chance: float) -> float:
        """The gap, times the odds that new candidates beat all those that have been tried."""
        return self.gap_us * chance / (self.chance_tried + chance)

    def note(self, result: TuneResult, prepared: Mapping[Candidate, float], floor_us: float) -> None:
        if self.result:  # what marred an earlier visit has marred its trials
            now, then = result.winner, self.result.winner
            winner = replace(now, reason=now.reason or then.reason, noisy=now.noisy or then.noisy)
            result = replace(result, winner=winner)
        self.overhead_s = max(_OVERHEAD_FINALISTS * result.winner.cost_s, _LEAST_COST_S)
        self.trial_s = max(median([t.cost_s for t in result.trials if t.time_us] or [0.0]), _LEAST_COST_S)
        self.result, self.trials = result, result.trials
        self.offered.update(trial.candidate for trial in result.trials)
        self.chance_tried += sum(_chance(worth) for each, worth in prepared.items() if each in self.offered)
        self.spent_s += result.elapsed_s
        self.gap_us = max(self.time_us - floor_us, self.time_us * _LEAST_GAP)

    def note_search(self, budget: Budget, elapsed_s: float) -> None:
        self.chance_tried += self.search_chance
        self.searches += 1
        self.needs_compiles = not budget.is_used_up(elapsed_s)
        if not budget.brief:
            self.searched_s += elapsed_s
            self.is_finished = self.needs_compiles


def _chance(worth: float) -> float:
    """Of a forecast's candidate, against the others. Those far down its lists seldom win."""
    return min(worth, 1.0) ** 2


class _Visit(NamedTuple):
    promise: float  # microseconds of the model's time for each second
    standing: Standing
    budget: Budget
    prepared: Mapping[Candidate, float]


class Visits:
    """`request` has the budget that each problem would get without a total."""

    def __init__(self, site: Site, device: Device, request: Request, deadline_s: float) -> None:
        self._site, self._device, self._request, self._deadline_s = site, device, request, deadline_s
        self._open: list[Standing] = []
        self._unseen: list[Standing] = []

    def outcomes(self, standings: Iterable[Standing]) -> Generator[TuneResult | TuneFailure, None, None]:
        """Each as it becomes final. An interruption is raised after the results so far have been given."""
        self._unseen = sorted(standings, key=lambda each: -self._floor_us(each.item))
        try:
            while visit := self._next():
                yield from self._carried_out(visit)
        except (KeyboardInterrupt, UnavailableError):
            yield from map(self._closed, list(self._open))
            raise
        yield from map(self._closed, list(self._open))

    def _next(self) -> _Visit | None:
        """A look goes before all else, unless its first choice is still compiling and there is time."""
        is_compiling = True
        while True:
            left_s = self._deadline_s - self._site.now_s() - _FIRST_VISIT_S * len(self._unseen)
            seen_next = (each for each in self._unseen if self._site.prepared_for(each.item) is not None)
            if standing := next(seen_next, None):
                return self._look(standing, left_s)
            if left_s > _FIRST_VISIT_S and (visit := self._most_promising(left_s)):
                return visit
            if not is_compiling or left_s <= _FIRST_VISIT_S:
                return self._look(self._unseen[0], left_s) if self._unseen else None
            is_compiling = self._site.wait()

    def _look(self, standing: Standing, left_s: float) -> _Visit:
        seconds = max(min(_LOOK_S, _LOOKS_SHARE * left_s / len(self._unseen)), FIRST_CHOICE_S)
        return _Visit(inf, standing, Budget(seconds, brief=True), self._untried(standing))

    def _most_promising(self, left_s: float) -> _Visit | None:
        best, next_compile_us = None, self._site.next_compile_us()
        least_gap_us = _NEGLIGIBLE * sum(each.time_us for each in self._open)
        for standing in sorted(self._open, key=lambda each: -each.gap_us):
            if best and best.promise * standing.overhead_s >= standing.gap_us:
                continue
            untried = dict(islice(self._untried(standing).items(), policy.PREPARED))
            visits = [self._collection(standing, untried, left_s)]
            if standing.gap_us >= least_gap_us:
                visits.append(self._search(standing, untried, left_s, next_compile_us))
            best = max(filter(None, (best, *visits)), key=attrgetter("promise"), default=None)
        return best

    def _collection(
        self, standing: Standing, untried: Mapping[Candidate, float], left_s: float
    ) -> _Visit | None:
        """Times what has been compiled since the last visit."""
        free_s = left_s - standing.overhead_s
        most = int(free_s / standing.trial_s)
        if most < 1 or not (untried := dict(islice(untried.items(), most))):
            return None
        gain_us = standing.expected_gain_us(sum(map(_chance, untried.values())))
        promise = gain_us / (standing.overhead_s + standing.trial_s * len(untried))
        return _Visit(promise, standing, Budget(min(free_s, _SEARCH_S), len(untried), brief=True), untried)

    def _search(
        self, standing: Standing, untried: Mapping[Candidate, float], left_s: float, next_compile_us: float
    ) -> _Visit | None:
        """It compiles for itself only if that is worth more than what the compilers would do otherwise."""
        gain_us, whole_s = standing.expected_gain_us(standing.search_chance), _SEARCH_S + standing.overhead_s
        if left_s > whole_s and gain_us / _COMPILES_OF_A_SEARCH >= next_compile_us:
            budget = Budget(min(whole_s, left_s / policy.MOST_BUDGETS))
        elif not standing.needs_compiles and left_s > _BRIEF_SEARCH_S + standing.overhead_s:
            budget = Budget(_BRIEF_SEARCH_S, brief=True)
        else:
            return None
        return _Visit(gain_us / whole_s, standing, budget, untried)

    def _untried(self, standing: Standing) -> dict[Candidate, float]:
        ready = self._site.prepared_for(standing.item) or {}
        return {each: worth for each, worth in ready.items() if each not in standing.offered}

    def _carried_out(self, visit: _Visit) -> Iterator[TuneResult | TuneFailure]:
        standing, item = visit.standing, visit.standing.item
        if is_look := standing in self._unseen:
            self._unseen.remove(standing)
        request = replace(
            self._request, budget=visit.budget, prepared=tuple(visit.prepared), earlier=standing.trials
        )
        try:
            result = self._site.search(item, request)
        except UnavailableError:
            raise
        except TunerError as error:  # at a later visit, as for lack of memory, the earlier winner stands
            failure = TuneFailure(item.name, item.problem, item.count, error)
            yield failure if is_look else self._closed(standing)
            return
        if is_look:
            self._open.append(standing)
        elif visit.budget.trials < inf:
            if not any(trial.candidate in visit.prepared for trial in result.trials):
                standing.offered.update(visit.prepared)  # or they would be collected for ever
        else:
            standing.note_search(visit.budget, result.elapsed_s)
        standing.note(result, visit.prepared, self._floor_us(item))
        self._site.weigh(item, standing.gap_us)
        if standing.is_finished or standing.searched_s >= _MOST_BUDGETS * self._request.budget.seconds:
            yield self._closed(standing)

    def _closed(self, standing: Standing) -> TuneResult:
        """It is not cut short if a search ended by itself, or it has had what it would without a total."""
        assert standing.result
        self._open.remove(standing)
        winner = standing.result.winner
        so_far_s = standing.searched_s and standing.earlier_s + standing.searched_s
        had_enough = so_far_s >= self._request.budget.seconds
        if not (standing.is_finished or had_enough or winner.reason):
            winner = replace(winner, reason=CUT_SHORT)
        return replace(standing.result, winner=winner, elapsed_s=standing.spent_s)

    def _floor_us(self, item: Item) -> float:
        return item.count * floor_us(item.problem, self._device, self._request.limits.allow_tf32)
