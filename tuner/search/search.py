"""The loop of a search: ask, screen, run and tell, until the budget ends. Then come the final rounds."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from math import inf
from random import Random
from statistics import median

import optuna
from msgspec.structs import replace
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from tuner.knob_spaces.ladders import check_belongs, configs_of
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Trial
from tuner.measure.replay import NOT_RECORDED
from tuner.search import policy
from tuner.search.baseline import Baseline
from tuner.search.budget import Budget
from tuner.search.finals import Finalists, decide
from tuner.search.formulation_queue import FormulationQueue
from tuner.search.priors import Priors
from tuner.search.sampler import NothingToDrawError, PolicySampler
from tuner.search.state import SearchState
from tuner.search.study import TRIAL_ATTRIBUTE, encoded, enqueue, new_study, suggest
from tuner.search.trial_log import TrialLog


def search(
    log: TrialLog,
    budget: Budget,
    seed: int = 0,
    within: KnobSpace | None = None,
    *,
    sampler: BaseSampler | None = None,
    hints: Sequence[Candidate] = (),
    priors: Priors | None = None,
    path: Sequence[Candidate] = (),
    allot_s: Callable[[float], float] | None = None,
    prepared: Sequence[Candidate] = (),
) -> Finalists:
    """`hints` are candidates of similar problems, and `path` is tried before the sampler is asked.

    `allot_s` gives the budget's seconds anew, from the best time once the baseline is known. The `prepared`
    candidates go before the first heuristic entries, since the shortest search gains most by them.
    """
    if within:
        check_belongs(within, log.spaces(log.as_given)[0])
    state = SearchState(log, budget, Random(seed), within, hints, priors)
    _Loop(state, sampler, deque(filter(state.eligible, path)), allot_s, prepared).run()
    if within and state.best_us == inf:
        for engine in within.engines:  # denied engines were never drawn, yet they explain the failure
            log.deny(Candidate(log.as_given, (next(configs_of(engine)),)))
    return decide(log, seed, state.eligible, state.budget.seconds, sampler)


class _Loop:
    def __init__(
        self,
        state: SearchState,
        sampler: BaseSampler | None,
        path: deque[Candidate],
        allot_s: Callable[[float], float] | None,
        prepared: Sequence[Candidate],
    ):
        self._state, self._path, self._allot_s = state, path, allot_s
        if state.budget.brief and (brief_s := state.budget.seconds) > policy.LEAST_BRIEF_S:
            self._allot_s = lambda _: state.log.elapsed_s + brief_s
        self._log = log = state.log
        self._baseline, self._queue = Baseline(log), FormulationQueue(state)
        self._policy = PolicySampler(state, self._queue)  # idle if there is another sampler
        self._study = new_study(log, sampler or self._policy)
        (stage,) = state.formulation(log.as_given).stages
        entries = (
            Candidate(log.as_given, (c,)) for c in stage.space.heuristics if not stage.compiler(c.engine)
        )
        self._first_entries = deque(islice(filter(log.admit, entries), policy.FIRST_ENTRIES))
        self._first_entries.extendleft(filter(state.eligible, reversed(prepared)))
        self._compiling: dict[Candidate, optuna.Trial | None] = {}
        self._costs_s: deque[float] = deque(maxlen=policy.COST_SAMPLES)
        self._slowest_us = 1.0
        self._fruitless = 0  # draws in a row that led to no run
        self._unrecorded = 0  # these take none of a replay's time, so a run does not make up for them

    def run(self) -> None:
        log, state = self._log, self._state
        with log.off_the_clock():
            for earlier in log.ran:  # a stored study goes on from its trials
                self._tell(self._enqueue(earlier), log.trials[earlier])
        log.runner.ready([trial.candidate for trial in log.timed()[: policy.FINALISTS]])
        ready: list[Candidate] = []
        polls = cycle(range(policy.POLL_EVERY))
        while self._goes_on(first := self._baseline.waiting()):
            if first and first not in self._compiling:
                self._start(self._enqueue(first), first)
            elif ready:
                self._run(self._compiling.pop(ready[0]), self._policy.compiled(ready.pop(0)))
            # While the baseline compiles others are timed, unless each trial counts against the budget.
            elif not (first and state.budget.trials < inf) and self._ask():
                ready = [] if next(polls) else log.runner.ready(list(self._compiling))
            elif self._compiling:
                wait_s = (
                    policy.WAIT_S if first else min(policy.WAIT_S, max(state.left_s, policy.LEAST_WAIT_S))
                )
                ready = log.runner.ready(list(self._compiling), wait_s)
            else:
                break
        for candidate in log.runner.ready(list(self._compiling))[: policy.LAST_RUNS]:
            if log.elapsed_s < state.budget.most_s and log.runs < state.budget.trials:
                self._run(self._compiling.pop(candidate), self._policy.compiled(candidate))

    def _goes_on(self, first: Candidate | None) -> bool:
        state = self._state
        if self._allot_s and not first and state.best_us < inf:
            state.budget = replace(state.budget, seconds=self._allot_s(state.best_us))
            self._allot_s = None
        seconds = state.budget.seconds
        finals_s = min(
            median(self._costs_s or [0.0]) * policy.FINALS_TRIALS, seconds * policy.MOST_FOR_FINALS
        )
        most_s = state.budget.most_s
        state.may_compile = not state.budget.brief or (not first and state.best_us == inf)
        owes_rival = self._study.sampler is self._policy and self._queue.owes_rival
        state.until_s = (most_s if owes_rival else seconds) - finals_s
        owes_entries = bool(self._first_entries) and self._log.elapsed_s < most_s
        has_time = owes_entries or (state.left_s > 0 and not self._queue.near_floor)
        return bool(first) or state.best_us == inf or (has_time and self._log.runs < state.budget.trials)

    def _ask(self) -> bool:
        """False if there is nothing to ask for until a compile ends."""
        state, waiting = self._state, self._first_entries or self._path
        state.compiles_only = bool(waiting)
        if self._study.sampler is self._policy:
            may_draw = not waiting or (policy.COMPILES_FIRST and state.best_us < inf and not self._path)
        else:  # it knows nothing of slots
            may_draw = not waiting and len(self._compiling) <= 2 * self._log.runner.compile_slots
        if may_draw and self._fruitless < policy.FRUITLESS_DRAWS and self._draw():
            return True
        if not waiting:
            return False
        if self._is_new(candidate := waiting.popleft()):
            self._start(self._enqueue(candidate), candidate)
        return True

    def _draw(self) -> bool:
        asked = self._study.ask()
        try:
            drawn = suggest(asked, self._state)
        except NothingToDrawError:
            self._study.tell(asked, state=TrialState.FAIL)
            return False
        if drawn and self._is_new(drawn):
            self._fruitless = self._unrecorded
            self._start(asked, drawn)
        else:
            self._fruitless += 1
            self._unrecorded += drawn in self._log.trials and self._log.trials[drawn].reason == NOT_RECORDED
            self._tell(asked, None)
        return True

    def _is_new(self, candidate: Candidate) -> bool:
        return candidate not in self._compiling and self._log.admit(candidate)

    def _enqueue(self, candidate: Candidate) -> optuna.Trial | None:
        """A baseline that may not win is kept from the sampler."""
        return enqueue(self._study, self._state, candidate) if self._state.eligible(candidate) else None

    def _start(self, asked: optuna.Trial | None, candidate: Candidate) -> None:
        if self._log.runner.ready([candidate]):
            self._run(asked, self._policy.compiled(candidate))  # it may have compiled since it was drawn
        else:
            self._compiling[candidate] = asked

    def _run(self, asked: optuna.Trial | None, candidate: Candidate) -> None:
        cutoff_us = inf if candidate == self._baseline.waiting() else self._state.best_us
        trial = self._log.run(candidate, cutoff_us)
        if trial.time_us and not trial.dropped and self._log.runs > 1:
            self._costs_s.append(trial.cost_s)  # the first run also pays for the reference
        self._tell(asked, trial)

    def _tell(self, asked: optuna.Trial | None, trial: Trial | None) -> None:
        """Samplers learn nothing from a failed trial, so a draw with no time breaks a constraint instead."""
        if not asked:
            return
        if trial and trial.time_us:
            asked.set_user_attr(TRIAL_ATTRIBUTE, encoded(trial))
            self._state.best_us = min(self._state.best_us, trial.time_us)
            self._slowest_us = max(self._slowest_us, trial.time_us)
        asked.set_constraint("untimed", not (trial and trial.time_us))
        try:
            self._study.tell(asked, (trial and trial.time_us) or self._slowest_us)
        except RuntimeError as error:
            if "Study.stop" not in str(error):  # how optuna's grid samplers say that they have no point left
                raise
            self._fruitless = policy.FRUITLESS_DRAWS
