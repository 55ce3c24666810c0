"""Deciding which lead supplies the next candidate, while others compile in the background."""

from math import inf
from random import Random

from knob_spaces.space import KnobSpace
from knob_spaces.trials import Candidate, Outcome, Trial
from tuner.result import time_of
from tuner.search.leads import Lead, Opening, Outlook, Tier, stage_leads
from tuner.search.ledger import Ledger
from tuner.search.standings import Standings

_GAIN = 0.995  # a smaller step is timing noise
_STALE_TRIALS = 200


class Scheduler:
    """`within` restricts the search to that space of the graph as given."""

    def __init__(self, ledger: Ledger, seed: int, effort: float, within: KnobSpace | None = None) -> None:
        self.outlook = Outlook(ledger, Random(seed), effort)
        self._ledger = ledger
        self._within = within
        self._unopened = [] if within else list(ledger.formulations)[1:]
        self._standings: dict[str, Standings] = {}
        self._leads: list[Lead] = []
        self._compiling: list[tuple[Lead, Candidate]] = []
        self._proposer: Lead | None = None
        self._stale = 0
        self._open(ledger.as_given)

    def eligible(self, candidate: Candidate) -> bool:
        """Whether a candidate may win. The baseline is timed even where it may not."""
        if not self._within:
            return True
        return candidate.formulation == self._ledger.as_given and self._within.allows(candidate.configs[0])

    @property
    def worth_waiting(self) -> bool:
        """Whether a candidate that is still compiling deserves the wait."""
        return any(lead.awaited or self.outlook.best_us == inf for lead, _ in self._compiling)

    def propose(self, may_compile: bool, until_s: float) -> Candidate | None:
        """A candidate that has passed the screen and needs no compiling, if one turns up in time."""
        while self._ledger.elapsed_s < until_s:
            lead = self._most_urgent(may_compile)
            if self._unopened and (lead is None or lead.tier > Tier.OPENINGS):
                self._open(self._unopened[0])
                continue
            # Compiles start before anything is timed, as they take no GPU time until they are done.
            if (lead is None or not lead.compiles) and (compiled := self._collect()):
                return compiled
            if lead is None:
                return None
            if candidate := lead.draw():
                lead.stale += 1
                if not lead.compiles or self._ledger.runner.ready([candidate]):
                    self._proposer = lead
                    return candidate
                lead.in_flight += 1
                self._compiling.append((lead, candidate))
        return None

    def wait(self, wait_s: float, also: Candidate | None) -> None:
        """Sleep until one of the candidates in flight, or `also`, has compiled."""
        waiting = [candidate for _, candidate in self._compiling]
        self._ledger.runner.ready([also, *waiting] if also else waiting, wait_s)

    def observe(self, trial: Trial) -> None:
        proposer, self._proposer = self._proposer, None
        if not self.eligible(trial.candidate):
            return
        if trial.candidate.formulation not in self._standings:
            self._open(trial.candidate.formulation)
        standings = self._standings[trial.candidate.formulation]
        time_us = time_of(trial) if trial.outcome is Outcome.TIMED else inf
        if proposer and time_us < proposer.record_us() * _GAIN:
            proposer.stale = 0
        self._stale = 0 if time_us < self.outlook.best_us * _GAIN else self._stale + 1
        self.outlook.best_us = min(self.outlook.best_us, time_us)
        had_leader = standings.leader is not None
        standings.observe(trial)
        if standings.leader == trial.candidate:
            if had_leader:
                self.outlook.hints.update((stage.key, standings.leading(stage)) for stage in standings.stages)
            elif len(standings.stages) > 1:
                self._leads += stage_leads(self.outlook, standings)

    def _open(self, name: str) -> None:
        if name in self._unopened:
            self._unopened.remove(name)
        standings = self._standings[name] = Standings(self._ledger, name, self._within)
        if len(standings.stages) > 1:
            self._leads.append(Opening(self.outlook, standings))
        else:
            self._leads += stage_leads(self.outlook, standings)

    def _most_urgent(self, may_compile: bool) -> Lead | None:
        slots = max(self._ledger.runner.compile_slots, 1) if may_compile else 0
        used = len(self._compiling)
        settled = self.outlook.best_us < inf and self._stale >= _STALE_TRIALS * self.outlook.effort
        chosen, least = None, (inf, inf, inf)
        for lead in self._leads:
            if lead.compiles and used >= (slots if lead.awaited else (slots + 1) // 2):
                continue
            if (patience := lead.patience()) < lead.stale + 1:
                continue
            tier = lead.tier
            if settled and tier is Tier.CONTEST and not (lead.compiles and lead.awaited):
                continue
            turn = Tier.OPENINGS + 0.5 if lead.compiles and Tier.OPENINGS < tier < Tier.FALLBACKS else tier
            if (urgency := (turn, tier, (lead.stale + 1) / patience)) < least:
                chosen, least = lead, urgency
        return chosen

    def _collect(self) -> Candidate | None:
        """A candidate that has finished compiling."""
        while self._compiling:
            ready = self._ledger.runner.ready([candidate for _, candidate in self._compiling])
            if not ready:
                break
            lead, candidate = next(pair for pair in self._compiling if pair[1] == ready[0])
            self._compiling.remove((lead, candidate))
            lead.in_flight -= 1
            candidate = lead.refreshed(candidate)
            if self._ledger.admit(candidate):
                self._proposer = lead
                return candidate
        return None
