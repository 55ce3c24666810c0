"""Tuning what a model lacks, under one budget."""

import sys
from collections.abc import Mapping
from contextlib import closing, suppress

from msgspec.structs import replace

from tuner.cache import Key, open_cache
from tuner.errors import TunerError
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.providers.platform import live_platform
from tuner.result import TuneFailure
from tuner.settings import Settings

_DEFAULT_TOTAL_S = 25.0
_KEPT_COMPILERS = 2  # so that the next graph's first choices do not wait for a process to start


def with_default_total(settings: Settings) -> Settings:
    if settings.total_budget_s is not None or settings.budget_chosen:
        return settings
    # The usual budget holds too, so that a small model does not wait for the whole total.
    return replace(settings, total_budget_s=_DEFAULT_TOTAL_S, budget_chosen=True)


def compile_ahead(counts: Mapping[AnyProblem, int], settings: Settings, ordinal: int) -> None:
    """Start compiling what the searches of `tune_missing` are likely to ask for, and return at once.

    Calls add up. Whatever fails is left for those searches to report.
    """
    with suppress(TunerError):
        if missing := _missing(counts, settings, ordinal):
            from tuner.tuning import ahead

            ahead.start(missing, settings, ordinal)


def stop_compiling_ahead(ordinal: int) -> None:
    """Start no more compiles for later searches, and free the results."""
    if ahead := sys.modules.get("tuner.tuning.ahead"):
        ahead.drop(ordinal)


def make_way(more_may_follow: bool) -> None:
    """Before a model runs: it may need all of the GPU's memory, well within our compilers' idle minute."""
    if runners := sys.modules.get("tuner.measure.gpu_runner"):
        runners.release_compilers(_KEPT_COMPILERS * more_may_follow)


def tune_missing(counts: Mapping[AnyProblem, int], settings: Settings, ordinal: int) -> list[TuneFailure]:
    """Store a plan for each problem that has none, so that `find` searches for none but the failures.

    `counts` says how often the model runs each. Nothing is done where `on_miss` rules out a search.
    A worker that cannot start raises its error, as each further try would take seconds to fail.
    """
    if not (missing := _missing(counts, settings, ordinal)):
        return []
    # A warm start does without these.
    from tuner.measure.worker import WorkerStartError
    from tuner.search.budget import Budget
    from tuner.search.request import Request
    from tuner.tuning import progress
    from tuner.tuning.workloads import search_all

    settings, failures = with_default_total(settings), []
    request = Request(settings.limits, Budget(settings.budget_s))
    outcomes = search_all(missing, settings, request, ordinal, "missing")
    with progress.step(settings, problems=len(missing), last=True), closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, TuneFailure):
                if isinstance(outcome.error, WorkerStartError):
                    raise outcome.error
                failures.append(outcome)
    return failures


def _missing(counts: Mapping[AnyProblem, int], settings: Settings, ordinal: int) -> list[Item]:
    if settings.on_miss in ("error", "heuristic") or not counts:
        return []
    cache, platform = open_cache(settings), live_platform(ordinal)
    return [
        Item(describe(problem), problem, count)
        for problem, count in counts.items()
        if not cache.get(Key(problem, platform, settings.limits))
    ]
