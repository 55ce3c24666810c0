"""The default sampler: proposers compete for each trial, and the one with the most patience left draws."""

from collections import Counter
from math import inf
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from tuner.knob_spaces.trials import Candidate
from tuner.result import time_of
from tuner.search import policy
from tuner.search.formulation_queue import FormulationQueue
from tuner.search.proposers import Opening, Proposer, engine_proposers, predicted_proposers
from tuner.search.state import FormulationState, SearchState
from tuner.search.study import params_of, trial_of


class NothingToDrawError(Exception):
    """The sampler has no candidate for now."""


def _full(used: Counter[str | None], slots: int) -> set[str | None]:
    """The providers that may start no compile. They share the cores, but none can shut out another."""
    most = slots if used.total() < slots else min(slots, policy.SURE_SLOTS)
    return {provider for provider, count in used.items() if count >= most}


class PolicySampler(optuna.samplers.BaseSampler):
    """Learns its times from the study's trials, whoever drew them, and draws only what passes the screen."""

    def __init__(self, state: SearchState, queue: FormulationQueue) -> None:
        self._state, self._queue = state, queue
        given = state.formulation(state.log.as_given)
        self._proposers: dict[FormulationState, list[Proposer]] = {given: [*engine_proposers(state, given)]}
        self._active = dict.fromkeys(self._proposers[given])  # patience grows only with a proposer's own news
        stages = (stage for each in state.log.formulations.values() for stage in each.stages)
        self._providers: set[str | None] = {stage.traits.provider for stage in stages}
        self._drawn_by: dict[Candidate, Proposer] = {}
        self._compiling: dict[Candidate, Proposer] = {}
        self._params: dict[str, Any] = {}
        self._read = 0
        self._unfinished: list[int] = []

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}  # which parameters there are depends on the choice

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        """Reads the trials that have ended since the last call, and chooses a whole candidate."""
        trials = study.get_trials(deepcopy=False)
        unread = [trials[number] for number in self._unfinished] + trials[self._read :]
        self._read, self._unfinished = len(trials), [t.number for t in unread if not t.state.is_finished()]
        for ended in filter(None, map(trial_of, unread)):
            self._observe(ended.candidate, time_of(ended))
        self._params = params_of(self._propose())
        return {}

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, name: str, values: Any) -> Any:
        return self._params.get(name)

    def compiled(self, candidate: Candidate) -> Candidate:
        """What to run now that a candidate has compiled: its other stages may have improved meanwhile."""
        if proposer := self._compiling.pop(candidate, None):
            proposer.compiling -= 1
            self._active[proposer] = None
            self._drawn_by[candidate := proposer.refreshed(candidate)] = proposer
        return candidate

    def _observe(self, candidate: Candidate, time_us: float) -> None:
        state, formulation = self._state, self._state.formulation(candidate.formulation)
        if proposer := self._drawn_by.pop(candidate, None):
            self._active[proposer] = None
            if time_us < proposer.record_us * policy.GAIN:
                proposer.stale = 0
        first = not formulation.best
        formulation.observe(candidate, time_us)
        if first and formulation.name != state.log.as_given:
            self._queue.settled.add(formulation.name)
            self._proposers[formulation] = [*engine_proposers(state, formulation)]
        if first:
            self._proposers[formulation] += predicted_proposers(state, formulation)
        if formulation.best == candidate or not proposer:
            self._active.update(dict.fromkeys(self._proposers[formulation]))

    def _propose(self) -> Candidate:
        state, log = self._state, self._state.log
        while state.left_s > 0:
            used = Counter(each.compiler for each in self._compiling.values())
            full = _full(used, log.runner.compile_slots) if state.may_compile else self._providers
            proposer = self._most_urgent(full)
            yields = not proposer or (self._queue.within_share and not proposer.opens)
            # A formulation that is all compiled opens before other compiles can take its slots.
            compiled_only = state.compiles_only or bool(proposer and proposer.compiler and proposer.listed)
            if yields and (formulation := self._queue.open_next(full, compiled_only)):
                self._proposers[formulation] = [opening := Opening(state, formulation)]
                self._active[opening] = None
                continue
            # Where only trials are counted, waiting is free, and what is compiling may use them better.
            patient = used and state.budget.seconds == inf
            if not proposer or (patient and not (proposer.compiler or proposer.listed)):
                break
            proposer.stale += 1
            if not (candidate := proposer.draw()):
                if proposer.opens:
                    self._queue.settled.add(proposer.formulation.name)
            elif candidate not in self._compiling:
                if proposer.compiler and not log.runner.ready([candidate]):
                    proposer.compiling += 1
                    self._compiling[candidate] = proposer
                else:
                    self._drawn_by[candidate] = proposer
                return candidate
        raise NothingToDrawError

    def _most_urgent(self, full: set[str | None]) -> Proposer | None:
        """Openings, then compiles, which take no GPU time until they are done, then lists, then the rest."""
        state, urgency = self._state, {}
        for each in list(self._active):
            if each.compiler in full or (state.compiles_only and not (each.compiler and each.listed)):
                continue
            if each.compiler and not each.listed and state.left_s < policy.LAST_COMPILE_S:
                continue
            hopeless = each.engine_key in state.log.fatal or not self._queue.could_win(each.formulation)
            if hopeless or each.stale == inf or (patience := each.patience()) < each.stale + 1:
                del self._active[each]
                continue
            listed = each.listed and each.formulation.time_us <= state.best_us * policy.CONTENDER
            urgency[each] = (not each.opens, not each.compiler, not listed, (each.stale + 1) / patience)
        return min(urgency, key=urgency.__getitem__, default=None)
