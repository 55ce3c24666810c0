"""Searching many problems: in turn from one pool of seconds, or by visits if a total is too short for that.

Under a total budget the costliest go first, so that their winners are hints for those that get less.
"""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from math import ceil, inf
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from tuner.cache import Cache, Entry, Key, open_cache
from tuner.cache.format import DamagedEntryError
from tuner.cache.vetting import CUT_SHORT, flaws, is_cut_short
from tuner.errors import TunerError, UnavailableError
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.trials import Trial
from tuner.measure.recording import Recording, Tape
from tuner.measure.replay import ReplayRunner
from tuner.result import TuneFailure, TuneResult
from tuner.search import policy
from tuner.search.budget import Budget
from tuner.search.request import Request, run_search
from tuner.search.trial_log import LASTING
from tuner.settings import Settings
from tuner.tuning import ahead, live, progress
from tuner.tuning.pool import BudgetPool
from tuner.tuning.sites import LiveSite, RecordedSite
from tuner.tuning.visits import Standing, Visits

Outcomes = Generator[TuneResult | TuneFailure, None, None]

_MOST_LOCKS = 200  # at a time, as each holds a file open
_clock = time.perf_counter


def search_all(
    items: list[Item],
    settings: Settings,
    request: Request,
    ordinal: int,
    which: Literal["missing", "flawed", "all"],
    tape: Tape | None = None,
) -> Outcomes:
    """`which` are searched: those with no entry, those with a flawed one too, or all. Winners are stored."""
    platform, cache = live.platform_of(ordinal), open_cache(settings)

    def cached(item: Item) -> TuneResult | None:
        if which == "missing":
            entry = cache.get(Key(item.problem, platform, settings.limits))
            return entry.result_for(item) if entry else None
        return cached_result(cache, item, platform, settings.limits) if which == "flawed" else None

    def unfinished(key: Key) -> tuple[tuple[Trial, ...], float]:
        return _unfinished(cache.get(key) if which == "flawed" else None)

    known = {item: result for item in items if (result := cached(item))}
    searched = [item for item in items if item not in known]
    if _takes_visits(searched, settings, request) and not tape:
        return _visit_all(searched, known.values(), settings, request, ordinal, cached, unfinished)
    pool = pool_for(searched, settings, platform, _clock)
    # Other searches have the time to compile for themselves, or ask for other things.
    hurried = which == "missing" or settings.total_budget_s is not None
    is_foreseen = hurried and not (tape or request.sampler or request.exhaustive)

    def tune_item(item: Item) -> TuneResult:
        if item in known:
            return known[item]
        key, spent_s = Key(item.problem, platform, settings.limits), None
        try:
            with live.claimed(cache, key, settings, item.name):
                if result := cached(item):  # another process has tuned it meanwhile
                    return result
                earlier, earlier_s = unfinished(key)
                pooled = ahead.informed(ordinal, item.problem, request) if is_foreseen else request
                pooled = replace(pooled, allot_s=partial(pool.allot_s, item), earlier=earlier)
                result, entry = live.measure(ordinal, item, request if tape else pooled, cache, tape)
                result = _marked(result, pool, settings, earlier_s)
                live.store(cache, replace(entry, winner=result.winner, elapsed_s=earlier_s + entry.elapsed_s))
                progress.count(result)
            spent_s = result.elapsed_s
            return result
        finally:
            pool.settle(item, spent_s)
            ahead.drop(ordinal, [item.problem])

    def outcomes() -> Outcomes:
        ordered = in_order(items, pool, settings)
        try:
            if is_foreseen:
                ahead.start([item for item in ordered if item not in known][1:], settings, ordinal)
            yield from _each(ordered, tune_item)
        finally:
            ahead.drop(ordinal, [item.problem for item in searched])

    return outcomes()


def _visit_all(
    items: list[Item],
    known: Iterable[TuneResult],
    settings: Settings,
    request: Request,
    ordinal: int,
    cached: Callable[[Item], TuneResult | None],
    unfinished: Callable[[Key], tuple[tuple[Trial, ...], float]],
) -> Outcomes:
    """A batch's keys are locked together, in one order in every process."""
    platform, cache = live.platform_of(ordinal), open_cache(settings)
    site, deadline_s = LiveSite(ordinal, cache, settings, _clock), _clock() + (settings.total_budget_s or 0.0)
    keys = {item.problem: Key(item.problem, platform, settings.limits) for item in items}
    batches = ceil(len(items) / _MOST_LOCKS)

    def visited(batch: list[Item], until_s: float) -> Outcomes:
        standings: dict[AnyProblem, Standing] = {}
        for item in batch:
            if result := cached(item):  # another process has tuned it meanwhile
                site.drop(item.problem)
                yield result
            else:
                standings[item.problem] = Standing(item, *unfinished(keys[item.problem]))
        for outcome in Visits(site, platform.device, request, until_s).outcomes(standings.values()):
            if isinstance(outcome, TuneResult):
                site.store(outcome, standings[outcome.problem].earlier_s)
            site.drop(outcome.problem)
            yield outcome

    yield from known
    try:
        for number in range(batches):
            batch = items[number::batches]
            ahead.start(batch, settings, ordinal, lambda item: unfinished(keys[item.problem])[0])
            with ExitStack() as locks:
                with progress.step(settings, "waiting for another process or thread to tune"):
                    for key in sorted((keys[item.problem] for item in batch), key=attrgetter("digest")):
                        locks.enter_context(cache.lock(key))
                locks.callback(site.store_the_rest)
                yield from visited(batch, _clock() + (deadline_s - _clock()) / (batches - number))
    finally:
        site.drop(*keys)


def replay_all(recording: Recording, items: list[Item], settings: Settings, request: Request) -> Outcomes:
    """Only a total budget is pooled. It is kept by the recorded costs."""
    if settings.total_budget_s is None:
        return _each(items, lambda item: replay_one(recording, item, settings, request))
    runner = ReplayRunner(recording)
    if _takes_visits(items, settings, request):
        visits = Visits(RecordedSite(runner), recording.platform.device, request, settings.total_budget_s)
        return _counted(visits.outcomes(map(Standing, items)))
    pool = pool_for(items, settings, recording.platform, runner.now_s)

    def replay_item(item: Item) -> TuneResult:
        spent_s = None
        try:
            with progress.step(settings, item.name):
                pooled = replace(request, allot_s=partial(pool.allot_s, item))
                result = _marked(run_search(runner, item, pooled, "replayed"), pool, settings)
                progress.count(result)
            spent_s = result.elapsed_s
            return result
        finally:
            pool.settle(item, spent_s)

    return _each(in_order(items, pool, settings), replay_item)


def replay_one(recording: Recording, item: Item, settings: Settings, request: Request) -> TuneResult:
    with progress.step(settings, item.name), closing(ReplayRunner(recording)) as runner:
        progress.count(result := run_search(runner, item, request, "replayed"))
    return result


def cached_result(cache: Cache, item: Item, platform: Platform, limits: Limits) -> TuneResult | None:
    """None if the item is still to be tuned, as one is whose entry has a flaw or is unfit to run."""
    entry = cache.get(Key(item.problem, platform, limits))
    if entry is None or any(flaws(entry)) or cache.is_unbuildable(entry.key):
        return None
    return entry.result_for(item)


def pool_for(
    items: list[Item], settings: Settings, platform: Platform, clock: Callable[[], float] = time.perf_counter
) -> BudgetPool:
    """A total that was given without a budget for each problem is there to be spent."""
    budget_s, total_s = settings.budget_s, settings.total_budget_s
    if total_s is not None and items and not settings.budget_chosen:
        budget_s = max(budget_s, total_s / len(items))
    total_s = inf if total_s is None else total_s
    return BudgetPool(items, budget_s, platform.device, settings.limits, total_s, clock)


def in_order(items: list[Item], pool: BudgetPool, settings: Settings) -> list[Item]:
    return items if settings.total_budget_s is None else sorted(items, key=pool.floor_us, reverse=True)


def _takes_visits(items: list[Item], settings: Settings, request: Request) -> bool:
    """Whether a total is too short for these to be searched in turn, and their searches can be taken up."""
    if request.exhaustive or request.storage or request.sampler:
        return False
    total_s, each_s = settings.total_budget_s, min(settings.budget_s, policy.USUAL_SECONDS)
    is_distinct = len({item.problem for item in items}) == len(items)
    return total_s is not None and len(items) > 1 and is_distinct and total_s < each_s * len(items)


def _marked(result: TuneResult, pool: BudgetPool, settings: Settings, earlier_s: float = 0.0) -> TuneResult:
    """A search is not cut short if it ended by itself, or has by now had what it would without a total."""
    short = earlier_s + pool.allotted_s < min(pool.usual_s, settings.budget_s)
    if short and Budget(pool.allotted_s).is_used_up(result.elapsed_s) and not result.winner.reason:
        return replace(result, winner=replace(result.winner, reason=CUT_SHORT))
    return result


def _unfinished(entry: Entry | None) -> tuple[tuple[Trial, ...], float]:
    """The trials to go on from, and the seconds that they took. Only sound ones of our own will do."""
    if entry and is_cut_short(entry.winner) and sum(flaws(entry)) == 1 and not entry.needs_rebuild:
        with suppress(DamagedEntryError):
            return tuple(trial for trial in entry.trials if trial.outcome in LASTING), entry.elapsed_s
    return (), 0.0


def _counted(outcomes: Outcomes) -> Outcomes:
    for outcome in outcomes:
        if isinstance(outcome, TuneResult):
            progress.count(outcome)
        yield outcome


def _each(items: Iterable[Item], tune_item: Callable[[Item], TuneResult]) -> Outcomes:
    for item in items:
        try:
            yield tune_item(item)
        except UnavailableError:
            raise
        except TunerError as error:
            yield TuneFailure(item.name, item.problem, item.count, error)
