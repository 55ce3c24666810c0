"""A search from start to finish: the baseline, the candidates, and the final rounds."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from math import inf
from statistics import median

from msgspec import Struct
from msgspec.structs import replace
from optuna import Study

from tuner.errors import InputError
from tuner.knob_spaces.deny import held_knobs
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.ladders import configs_of, core
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.result import time_of
from tuner.search.baseline import Baseline
from tuner.search.budget import Budget
from tuner.search.experience import Experience
from tuner.search.ledger import Ledger
from tuner.search.scheduler import Scheduler
from tuner.search.study import CandidateStudy

_FINALISTS = 5
_FINALIST_MARGIN = 1.10
_TRIALS_PER_FINALIST = 2.5  # what the final rounds are expected to cost
_MOST_FOR_FINALS = 0.4  # of the budget
_LONGEST_RISK_S = 0.1  # what one run of an engine that no heuristic names may take, at the usual effort
_WAIT_S = 0.25
_MOST_BUDGETS = 2  # before the final rounds, which get one more
_FINAL_RUNS = 10  # what checking and timing one finalist takes at the least


class Verdict(Struct, frozen=True):
    """`as_given` is the fastest finalist of the graph as given, or None if it has no timed candidate."""

    winner: Trial
    baseline: Trial
    study: Study
    as_given: Trial | None


def search(
    ledger: Ledger,
    budget: Budget,
    seed: int = 0,
    within: KnobSpace | None = None,
    *,
    hints: Sequence[Candidate] = (),
    experience: Experience | None = None,
) -> Verdict:
    """Search every formulation, or only the space `within` of the graph as given.

    `hints` are candidates of similar problems. The budget is overrun for as long as there is no baseline
    or no timed candidate that may win. A budget of seconds is at most doubled for the first heuristic
    entries, and for the first timings of the most promising other formulations.
    """
    if within:
        _check_belongs(within, ledger.spaces(ledger.as_given)[0])
    study, baseline = CandidateStudy(ledger, seed), Baseline(ledger)
    scheduler = Scheduler(ledger, budget, seed, within, hints, experience)
    outlook = scheduler.outlook
    for earlier in ledger.ran:
        scheduler.observe(ledger.trials[earlier] if earlier in ledger.restored else study.run(earlier, None))
    if ledger.restored:  # the finalists may be among them, and must be compiled by then
        ledger.runner.ready([trial.candidate for trial in ledger.timed()[:_FINALISTS]])
    costs_s: deque[float] = deque(maxlen=9)
    while True:
        first = baseline.waiting()
        reserve_s = median(costs_s or [0.0]) * (_FINALISTS + 2) * _TRIALS_PER_FINALIST
        until_s = budget.seconds - min(reserve_s, budget.seconds * _MOST_FOR_FINALS)
        if scheduler.owes_rival:  # on a slow host, the first entries alone can take the whole budget
            until_s += budget.seconds
        left_s = until_s - ledger.elapsed_s
        must_go_on = first is not None or outlook.best_us == inf
        owes = scheduler.owes_first_entries and ledger.elapsed_s < _MOST_BUDGETS * budget.seconds
        done = not owes and (left_s <= 0 or scheduler.near_floor)
        if not must_go_on and (done or ledger.runs >= budget.trials):
            break
        outlook.risk_us = min(left_s, _LONGEST_RISK_S * outlook.effort) * 1e6
        # While the baseline compiles others are timed, unless each trial counts against the budget.
        if first and (budget.trials < inf or ledger.runner.ready([first])):
            candidate: Candidate | None = first
        else:
            desperate = outlook.best_us == inf and (within is not None or not first)
            candidate = scheduler.propose(
                inf if must_go_on or owes else until_s, inf if desperate else until_s
            )
        if candidate:
            trial = study.run(candidate, None if candidate == first else _finite(outlook.best_us))
            scheduler.observe(trial)
            if trial.outcome is Outcome.TIMED and not trial.dropped and ledger.runs > 1:
                costs_s.append(trial.cost_s)  # the first run also pays for the reference
        elif first or scheduler.worth_waiting:
            scheduler.wait(_WAIT_S if must_go_on else max(min(_WAIT_S, until_s - ledger.elapsed_s), 0), first)
        else:
            break
    scheduler.finish()
    if within and outlook.best_us == inf:
        for engine in within.engines:  # denied engines were never drawn, yet they explain the failure
            ledger.deny(Candidate(ledger.as_given, (next(configs_of(engine)),)))
    return _decide(ledger, study, baseline, seed, scheduler.eligible, budget.seconds)


def run_config(ledger: Ledger, config: EngineConfig, seed: int = 0) -> Verdict:
    """Time one config of the graph as given against the baseline."""
    space = ledger.spaces(ledger.as_given)[0]
    chosen = Candidate(ledger.as_given, (space.config(config.engine, **dict(config.knobs)),))
    study = CandidateStudy(ledger, seed)
    if ledger.admit(chosen):
        study.run(chosen, None)
    return _decide(ledger, study, Baseline(ledger), seed, chosen.__eq__)


def run_through(ledger: Ledger, seed: int = 0) -> Verdict:
    """Time every config in the core of the graph as given, with no budget."""
    study, runner = CandidateStudy(ledger, seed), ledger.runner
    space = core(ledger.spaces(ledger.as_given)[0])
    compiled = {engine.id for engine in space.engines if engine.runtime_compiled}
    direct: deque[Candidate] = deque()
    to_compile: deque[Candidate] = deque()
    for candidate in filter(ledger.admit, _enumerated(ledger, space)):
        (to_compile if candidate.configs[0].engine in compiled else direct).append(candidate)
    compiling: list[Candidate] = []
    best_us = inf
    while direct or to_compile or compiling:
        while to_compile and len(compiling) < max(runner.compile_slots, 1):
            compiling.append(to_compile.popleft())
        if compiling and (ready := runner.ready(compiling, 0.0 if direct else _WAIT_S)):
            compiling.remove(candidate := ready[0])
        elif direct:
            candidate = direct.popleft()
        else:
            continue
        trial = study.run(candidate, _finite(best_us))
        if trial.outcome is Outcome.TIMED:
            best_us = min(best_us, time_of(trial))
    return _decide(ledger, study, Baseline(ledger), seed, lambda c: c.formulation == ledger.as_given)


def _enumerated(ledger: Ledger, space: KnobSpace) -> Iterator[Candidate]:
    denied = ledger.denials(ledger.as_given)[0].engines
    unlisted = (c for engine in space.engines if engine.id not in denied for c in configs_of(engine))
    for config in dict.fromkeys([*space.heuristics, *unlisted, *space.fallbacks]):
        yield Candidate(ledger.as_given, (config,))


def _decide(
    ledger: Ledger,
    study: CandidateStudy,
    baseline: Baseline,
    seed: int,
    eligible: Callable[[Candidate], bool],
    seconds: float = inf,
) -> Verdict:
    """Hold final rounds until a winner and the baseline have both come through the same ones."""
    while True:
        timed = [trial for trial in ledger.timed() if eligible(trial.candidate)]
        if (first := baseline.waiting()) and (timed or eligible(first)):
            study.run(first, None)
            continue
        if not timed:
            raise ledger.failure([trial for trial in ledger.trials.values() if eligible(trial.candidate)])
        # With no heuristic entry that works, the first candidate that did stands in for one.
        reference = baseline.candidate() or next(
            trial.candidate for trial in ledger.trials.values() if trial.outcome is Outcome.TIMED
        )
        margin_us = time_of(timed[0]) * _FINALIST_MARGIN
        most = int(min(_FINALISTS, 1 + seconds * 1e6 / (_FINAL_RUNS * margin_us)))
        finalists = [trial.candidate for trial in timed[:most] if time_of(trial) <= margin_us]
        given = [t.candidate for t in timed if t.candidate.formulation == ledger.as_given][:1]
        entrants = list(dict.fromkeys([*finalists, *given, reference]))
        fresh = {trial.candidate: trial for trial in ledger.finals(entrants, seed)}
        if all(c in fresh for c in (reference, *given)) and any(c in fresh for c in finalists):
            winner = min((trial for trial in fresh.values() if eligible(trial.candidate)), key=time_of)
            plain = (trial for trial in fresh.values() if trial.candidate.formulation == ledger.as_given)
            return Verdict(winner, fresh[reference], study.study, min(plain, key=time_of, default=None))


def _check_belongs(space: KnobSpace, whole: KnobSpace) -> None:
    ranges = {engine.id: _ranges(engine) for engine in whole.engines}
    for engine in space.engines:
        if space.engine_count != whole.engine_count or ranges.get(engine.id) != _ranges(engine):
            raise InputError(
                f"space has an engine {engine.id} that this graph does not have on this device; "
                "start from tuner.knob_space(graph)"
            )


def _ranges(engine: Engine) -> list[Knob]:
    """As advertised, but for the knobs that the deny rules hold, which a reduced space may lack."""
    return [replace(knob, values=()) for knob in engine.knobs if knob.name not in held_knobs(engine)]


def _finite(time_us: float) -> float | None:
    return time_us if time_us < inf else None
