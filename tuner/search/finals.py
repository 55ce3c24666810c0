"""The final rounds, and the two ways to them that need no sampler."""

from collections import deque
from collections.abc import Callable
from math import inf

from msgspec import Struct
from optuna import Study
from optuna.samplers import BaseSampler

from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.ladders import configs_of, core
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.result import time_of
from tuner.search import policy
from tuner.search.baseline import Baseline
from tuner.search.study import finished_study
from tuner.search.trial_log import TrialLog


class Finalists(Struct, frozen=True):
    winner: Trial
    baseline: Trial
    study: Study


def decide(
    log: TrialLog,
    seed: int,
    eligible: Callable[[Candidate], bool],
    seconds: float = inf,
    sampler: BaseSampler | None = None,
) -> Finalists:
    """Hold final rounds until a winner and the baseline have both come through the same ones."""
    baseline, study = Baseline(log), None
    while True:
        timed = [trial for trial in log.timed() if eligible(trial.candidate)]
        if (first := baseline.waiting()) and (timed or eligible(first)):
            log.run(first)
            continue
        if not timed:
            raise log.failure([trial for trial in log.trials.values() if eligible(trial.candidate)])
        study = study or finished_study(log, sampler)  # before a final round replaces any trial
        # With no heuristic entry that works, the first candidate that did stands in for one.
        reference = baseline.candidate() or next(
            c for c, t in log.trials.items() if t.outcome is Outcome.TIMED
        )
        margin_us = time_of(timed[0]) * policy.FINALIST_MARGIN
        most = int(min(policy.FINALISTS, 1 + seconds * 1e6 / (policy.FINAL_RUNS * margin_us)))
        finalists, given = log.entrants(timed, most)
        entrants = list(dict.fromkeys([*finalists, *given, reference]))
        fresh = {trial.candidate: trial for trial in log.finals(entrants, seed)}
        if all(c in fresh for c in (reference, *given)) and any(c in fresh for c in finalists):
            contenders = [trial for trial in fresh.values() if eligible(trial.candidate)]
            return Finalists(_winner(contenders, fresh[reference]), fresh[reference], study)


def _winner(contenders: list[Trial], baseline: Trial) -> Trial:
    """The fastest, unless a close rival is much faster with L2 emptied, as other layers may leave it."""
    fastest = min(contenders, key=time_of)
    most_us = min(time_of(fastest) * policy.COLD_RIVAL, time_of(baseline))
    close = [(trial, trial.cold_us) for trial in contenders if trial.cold_us and time_of(trial) <= most_us]
    if not (close and fastest.cold_us):
        return fastest
    limit_us = min(cold_us for _, cold_us in close) * policy.COLD_LOSS
    return min((trial for trial, cold_us in close if cold_us <= limit_us), key=time_of)


def run_config(log: TrialLog, config: EngineConfig, seed: int = 0) -> Finalists:
    """Time one config of the graph as given against the baseline."""
    space = log.spaces(log.as_given)[0]
    log.run(chosen := Candidate(log.as_given, (space.config(config.engine, **dict(config.knobs)),)))
    return decide(log, seed, chosen.__eq__)


def exhaustive_search(log: TrialLog, seed: int = 0) -> Finalists:
    """Time every config in the core of the graph as given, with no budget."""
    space, denied = core(log.spaces(log.as_given)[0]), log.denials(log.as_given)[0].engines
    unlisted = (
        config for engine in space.engines if engine.id not in denied for config in configs_of(engine)
    )
    configs = dict.fromkeys([*space.heuristics, *unlisted, *space.fallbacks])
    compiled = {engine.id for engine in space.engines if engine.runtime_compiled}
    direct, to_compile = deque[Candidate](), deque[Candidate]()
    for candidate in filter(log.admit, (Candidate(log.as_given, (config,)) for config in configs)):
        (to_compile if candidate.configs[0].engine in compiled else direct).append(candidate)
    compiling: list[Candidate] = []
    best_us = inf
    while direct or to_compile or compiling:
        while to_compile and len(compiling) < max(log.runner.compile_slots, 1):
            compiling.append(to_compile.popleft())
        if compiling and (ready := log.runner.ready(compiling, 0.0 if direct else policy.WAIT_S)):
            compiling.remove(candidate := ready[0])
        elif direct:
            candidate = direct.popleft()
        else:
            continue
        best_us = min(best_us, log.run(candidate, best_us).time_us or inf)
    return decide(log, seed, lambda candidate: candidate.formulation == log.as_given)
