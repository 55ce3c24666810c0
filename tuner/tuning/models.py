"""Tuning what a model lacks, under one budget."""

from collections.abc import Mapping

from msgspec.structs import replace

from tuner.cache import Key, open_cache
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.providers.platform import live_platform
from tuner.result import TuneFailure
from tuner.settings import Settings

_DEFAULT_TOTAL_S = 25.0


def tune_missing(counts: Mapping[AnyProblem, int], settings: Settings, ordinal: int) -> list[TuneFailure]:
    """Store a plan for each problem that has none, so that `find` searches for none but the failures.

    `counts` says how often the model runs each. Nothing is done where `on_miss` rules out a search.
    """
    if settings.on_miss in ("error", "heuristic") or not counts:
        return []
    cache, platform = open_cache(settings), live_platform(ordinal)
    missing = [
        Item(describe(problem), problem, count)
        for problem, count in counts.items()
        if not cache.get(Key(problem, platform, settings.limits))
    ]
    if not missing:
        return []
    # A warm start does without these.
    from tuner.search.budget import Budget
    from tuner.search.request import Request
    from tuner.tuning import progress
    from tuner.tuning.workloads import search_all

    if settings.total_budget_s is None and not settings.budget_chosen:
        # The usual budget holds too, so that a small model does not wait for the whole total.
        settings = replace(settings, total_budget_s=_DEFAULT_TOTAL_S, budget_chosen=True)
    request = Request(settings.limits, Budget(settings.budget_s))
    with progress.step(settings, problems=len(missing), last=True):
        outcomes = search_all(missing, settings, request, ordinal, "missing")
        return [outcome for outcome in outcomes if isinstance(outcome, TuneFailure)]
