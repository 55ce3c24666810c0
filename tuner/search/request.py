"""One problem's search as it was asked for, carried out on any runner."""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure.runner import Runner
from tuner.result import Source, TuneResult
from tuner.search.baseline import Baseline
from tuner.search.budget import Budget
from tuner.search.experience import Experience
from tuner.search.importing import import_optuna
from tuner.search.ledger import Ledger

if TYPE_CHECKING:
    from tuner.search.storage import StudyStorage


class Request(Struct, frozen=True):
    """`allot_s` sets the budget's seconds from the microseconds of the heuristics' first choice, if known."""

    limits: Limits
    budget: Budget
    seed: int = 0
    exhaustive: bool = False
    space: KnobSpace | None = None
    config: EngineConfig | None = None
    storage: "StudyStorage | None" = None
    hints: tuple[Candidate, ...] = ()
    experience: Experience | None = None
    allot_s: Callable[[float | None], float] | None = None


def carry_out(
    runner: Runner, item: Item, request: Request, source: Source
) -> tuple[TuneResult, Trial | None]:
    """The result, and the fastest finalist of the graph as given. The caller closes the runner."""
    import_optuna()
    from tuner.search.search import run_config, run_through, search

    ledger = Ledger(runner, item.problem, request.limits)
    if request.storage:
        with ledger.off_the_clock():
            stored = request.storage.restore(ledger, source == "replayed")
    if request.config:
        verdict = run_config(ledger, request.config, request.seed)
    elif request.exhaustive:
        verdict = run_through(ledger, request.seed)
    else:
        budget = request.budget
        if request.allot_s and budget.seconds < inf:
            budget = replace(budget, seconds=request.allot_s(_first_choice_us(ledger)))
        verdict = search(
            ledger, budget, request.seed, request.space, hints=request.hints, experience=request.experience
        )
    elapsed_s = ledger.elapsed_s
    result = TuneResult(
        name=item.name,
        problem=item.problem,
        count=item.count,
        platform=runner.platform,
        limits=ledger.limits,
        winner=verdict.winner,
        baseline=verdict.baseline,
        trials=tuple(ledger.trials.values()),
        study=request.storage.save(verdict.study, stored) if request.storage else verdict.study,
        elapsed_s=elapsed_s,
        source=source,
    )
    return result, verdict.as_given


def _first_choice_us(ledger: Ledger) -> float | None:
    """None where it fails, or would have to be waited for."""
    first = Baseline(ledger).candidate()
    return ledger.run(first).time_us if first and ledger.runner.ready([first]) else None
