"""Handing problems to a fleet, and storing what comes back."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from math import inf

from msgspec.structs import replace

from tuner.cache import Cache, Key, open_cache
from tuner.errors import TunerError, WorkerError
from tuner.fleet.agent import Answer, Job
from tuner.fleet.fleet import Fleet
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.result import TuneFailure, TuneResult
from tuner.settings import Settings
from tuner.tuning import live
from tuner.tuning.hints import hints_for
from tuner.tuning.pool import BudgetPool
from tuner.tuning.workloads import cached_result

_CHECK_S = 2.0

Work = Mapping[Platform, Mapping[Limits, Sequence[Item]]]


def spread(
    fleet: Fleet,
    work: Work,
    settings: Settings,
    *,
    replaying: bool = False,
    trials: int | None = None,
    seed: int = 0,
    sampler: str | None = None,
    force: bool = False,
    exhaustive: bool = False,
) -> Iterator[tuple[Platform, TuneResult | TuneFailure]]:
    """A result or a failure for each item on each kind of GPU, as they finish. Winners are stored first."""
    cache = None if replaying else open_cache(settings)
    waiting: dict[Platform, deque[Job]] = {platform: deque() for platform in work}
    for platform, groups in work.items():
        for limits, items in groups.items():
            missing = []
            for item in items:
                if (
                    cache
                    and not (force or exhaustive)
                    and (known := cached_result(cache, item, platform, limits))
                ):
                    yield platform, known
                else:
                    missing.append(item)
            pool = BudgetPool(missing, settings.budget_s, platform.device, limits)
            for item in missing:
                pooled = not replaying and settings.budget_s < inf
                budget_s = pool.allot_s(item, None) if pooled else settings.budget_s
                waiting[platform].append(
                    Job(item, limits, budget_s, trials, seed, exhaustive, sampler=sampler)
                )

    running: dict[Future[Answer], tuple[Platform, Job]] = {}

    def start_next(platform: Platform) -> None:
        # A job is held back until a GPU is free, so that the winners before it can be its hints.
        if waiting[platform]:
            job = waiting[platform].popleft()
            if cache:
                job = replace(job, hints=hints_for(cache, Key(job.item.problem, platform, job.limits)))
            running[fleet.submit(platform, job)] = (platform, job)

    for platform in work:
        for _ in range(fleet.slots[platform]):
            start_next(platform)
    while running:
        done = wait(running, _CHECK_S, FIRST_COMPLETED).done
        fleet.check()
        for future in done:
            platform, job = running.pop(future)
            outcome: TuneResult | TuneFailure
            try:
                outcome = _received(future.result(), platform, cache)
            except TunerError as error:
                outcome = TuneFailure(job.item.name, job.item.problem, job.item.count, error)
            start_next(platform)
            yield platform, outcome


def _received(answer: Answer, asked: Platform, cache: Cache | None) -> TuneResult:
    result = answer.result
    if cache and answer.program:
        live.store(cache, live.entry_of(result, answer.program))
        live.warn_of_flaws(result)
    if result.platform != asked:
        raise WorkerError(
            f"it was meant for {asked.device.name} but ran on {result.platform.device.name}, and counts only "
            "for that; give each kind of GPU a Ray node of its own"
        )
    return result
