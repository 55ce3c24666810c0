"""One problem's search as it was asked for, carried out on any runner."""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.stages import Stage
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure.replay import ReplayRunner
from tuner.measure.runner import Runner
from tuner.result import Source, TuneResult
from tuner.search.baseline import Baseline
from tuner.search.budget import Budget
from tuner.search.importing import import_optuna
from tuner.search.priors import Priors
from tuner.search.trial_log import TrialLog

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler

    from tuner.search.storage import StudyStorage


class Request(Struct, frozen=True):
    """`allot_s` sets the budget's seconds from the microseconds of the heuristics' first choice.

    While that is still compiling it is asked with None, and then once more.
    """

    limits: Limits
    budget: Budget
    seed: int = 0
    exhaustive: bool = False
    space: KnobSpace | None = None
    config: EngineConfig | None = None
    storage: "StudyStorage | None" = None
    sampler: "BaseSampler | str | None" = None
    hints: tuple[Candidate, ...] = ()
    priors: Priors | None = None
    allot_s: Callable[[float | None], float] | None = None
    earlier: tuple[Trial, ...] = ()  # the trials of a search that this one goes on from
    prepared: tuple[Candidate, ...] = ()  # likely ones that wait for no compile
    spaces: tuple[tuple[Stage, KnobSpace], ...] = ()  # known already, which spares a GPU's runner the asking


def run_search(runner: Runner, item: Item, request: Request, source: Source) -> TuneResult:
    """The caller closes the runner."""
    import_optuna()
    from tuner.search.finals import exhaustive_search, run_config
    from tuner.search.samplers import sampler_for
    from tuner.search.search import search

    log = TrialLog(runner, item.problem, request.limits)
    if request.storage:
        with log.off_the_clock():
            stored = request.storage.restore(log, source == "replayed")
    for trial in request.earlier:
        log.take_up(trial)
    if request.config:
        finalists = run_config(log, request.config, request.seed)
    elif request.exhaustive:
        finalists = exhaustive_search(log, request.seed)
    else:
        budget, allot_later = request.budget, None
        if request.allot_s and budget.seconds < inf:
            first_us = _first_choice_us(log)
            budget = replace(budget, seconds=request.allot_s(first_us))
            allot_later = None if first_us else request.allot_s
        finalists = search(
            log,
            budget,
            request.seed,
            request.space,
            sampler=sampler_for(request.sampler, request.seed),
            hints=request.hints,
            priors=request.priors,
            path=runner.path if isinstance(runner, ReplayRunner) and request.sampler is None else (),
            allot_s=allot_later,
            prepared=request.prepared,
        )
    elapsed_s = log.elapsed_s
    return TuneResult(
        name=item.name,
        problem=item.problem,
        count=item.count,
        platform=runner.platform,
        limits=log.limits,
        winner=finalists.winner,
        baseline=finalists.baseline,
        trials=tuple(log.trials.values()),
        study=request.storage.save(finalists.study, stored) if request.storage else finalists.study,
        elapsed_s=elapsed_s,
        source=source,
    )


def _first_choice_us(log: TrialLog) -> float | None:
    """None where it fails, or would have to be waited for."""
    first = Baseline(log).candidate()
    return log.run(first).time_us if first and log.runner.ready([first]) else None
