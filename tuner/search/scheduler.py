"""Deciding which lead supplies the next candidate, while others compile in the background."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import inf
from random import Random
from typing import NamedTuple

from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.result import time_of
from tuner.search.agenda import Agenda
from tuner.search.budget import Budget
from tuner.search.experience import Experience
from tuner.search.lead import Compiler, Lead, Outlook, Tier
from tuner.search.ledger import Ledger
from tuner.search.roster import Roster
from tuner.search.standings import Standings

_GAIN = 0.995  # a smaller step is timing noise
_STALE_TRIALS = 200
_NEAR_FLOOR = (0.95, 1.03)  # a time further below the floor shows that the floor does not hold
_POLL_EVERY = 3  # proposals, as asking after every compile costs a tenth of a trial
_COMPILE_TURN = Tier.OPENINGS + 0.5
_FAVOURED_WITHIN = 1.1
_FAR_ABOVE_FLOOR = 3.0
_OWED_RIVALS = 2


class _Compile(NamedTuple):
    lead: Lead
    candidate: Candidate
    started_s: float
    started_warm: bool
    early: bool  # it came before the contest


class Scheduler:
    """`within` restricts the search to that space of the graph as given."""

    def __init__(
        self,
        ledger: Ledger,
        budget: Budget,
        seed: int,
        within: KnobSpace | None = None,
        hints: Sequence[Candidate] = (),
        experience: Experience | None = None,
    ) -> None:
        self.outlook = Outlook(ledger, Random(seed), budget.effort, experience or Experience(), hints)
        self._ledger = ledger
        self._within = within
        self._waiting_is_free = budget.seconds == inf
        names = [ledger.as_given] if within else list(ledger.formulations)
        self._agenda = Agenda(ledger, budget, names, {hint.formulation for hint in hints})
        self._rosters: dict[str, Roster] = {}
        self._compiling: list[_Compile] = []
        self._compiled: list[_Compile] = []
        self._engines_compiled: set[tuple[Hashable, int]] = set()
        self._proposer: Lead | None = None
        self._stale = self._unpolled = 0
        self._open(ledger.as_given)
        leads = self._rosters[ledger.as_given].leads
        self._first_entries = [
            lead for lead in leads if lead.tier is Tier.FIRST_ENTRIES and not lead.compiler
        ]

    def eligible(self, candidate: Candidate) -> bool:
        """Whether a candidate may win. The baseline is timed even where it may not."""
        if not self._within:
            return True
        return candidate.formulation == self._ledger.as_given and self._within.allows(candidate.configs[0])

    @property
    def owes_first_entries(self) -> bool:
        """Whether some of the entries that PyTorch would time are still untried."""
        return any(not lead.spent and lead.tier is Tier.FIRST_ENTRIES for lead in self._first_entries)

    @property
    def owes_rival(self) -> bool:
        """Whether one of the most promising other formulations is still to be timed, with much to gain."""
        for name in self._agenda.rivals[:_OWED_RIVALS]:
            if self.outlook.best_us > _FAR_ABOVE_FLOOR * self._agenda.floors_us[name]:
                roster = self._rosters.get(name)
                if not roster or not (roster.standings.leader or all(lead.spent for lead in roster.leads)):
                    return True
        return False

    @property
    def near_floor(self) -> bool:
        least_us = min(self._agenda.trusted_us.values())
        return least_us * _NEAR_FLOOR[0] <= self.outlook.best_us <= least_us * _NEAR_FLOOR[1]

    @property
    def worth_waiting(self) -> bool:
        """Whether a candidate that is still compiling deserves the wait."""
        return any(each.lead.awaited and self._can_win(each.lead.standings) for each in self._compiling)

    def propose(self, until_s: float, compile_until_s: float) -> Candidate | None:
        """A candidate that has passed the screen and needs no compiling, if one turns up in time.

        No compile is started that is expected to end after `compile_until_s`.
        """
        outlook = self.outlook
        while (now_s := self._ledger.elapsed_s) < until_s:
            left_s = compile_until_s - now_s
            free = self._free_compilers()
            kernels = Compiler.OURS in free and outlook.experience.compile_s(None, 0) <= left_s
            upcoming = self._agenda.upcoming(outlook.best_us, kernels)
            pressing = upcoming is not None and self._agenda.within_share
            outlook.polishing |= not pressing and all(c.lead.standings.leader for c in self._compiling)
            lead, turn = self._most_urgent(free, left_s)
            # Compiles start before anything is timed, as they take no GPU time until they are done.
            if turn > _COMPILE_TURN:
                if compiled := self._collect(idle=lead is None or pressing):
                    return compiled
                if upcoming and (pressing or lead is None or lead.tier is Tier.FALLBACKS):
                    self._open(upcoming)
                    continue
            if lead is None or (self._waiting_is_free and turn >= Tier.CONTEST and self._better_ahead()):
                return None
            early = lead.tier < Tier.CONTEST
            if candidate := lead.draw():
                lead.stale += 1
                if not lead.compiler or self._ledger.runner.ready([candidate]):
                    self._proposer = lead
                    return candidate
                lead.in_flight += 1
                self._compiling.append(_Compile(lead, candidate, now_s, outlook.experience.warm, early))
        return None

    def wait(self, wait_s: float, also: Candidate | None) -> None:
        """Sleep until one of the candidates in flight, or `also`, has compiled."""
        waiting = [each.candidate for each in self._compiling]
        self._ledger.runner.ready([also, *waiting] if also else waiting, wait_s)

    def observe(self, trial: Trial) -> None:
        proposer, self._proposer = self._proposer, None
        if not self.eligible(trial.candidate):
            return
        if trial.candidate.formulation not in self._rosters:
            self._open(trial.candidate.formulation)
        roster = self._rosters[trial.candidate.formulation]
        standings = roster.standings
        time_us = time_of(trial) if trial.outcome is Outcome.TIMED else inf
        if proposer and time_us < proposer.record_us() * _GAIN:
            proposer.stale = 0
        if trial.candidate not in self._ledger.restored:
            self._stale = 0 if time_us < self.outlook.best_us * _GAIN else self._stale + 1
        self.outlook.best_us = min(self.outlook.best_us, time_us)
        had_leader = standings.leader is not None
        standings.observe(trial)
        if had_leader and standings.leader == trial.candidate:
            self.outlook.stage_bests.update(
                (stage.key, standings.leading(stage)) for stage in standings.stages
            )
        roster.update()

    def finish(self) -> None:
        """Leave what this search has learnt in the experience."""
        experience = self.outlook.experience
        experience.fade()
        oldest = {
            c.lead.engine_key: c for c in reversed(self._compiling) if c.lead.compiler is Compiler.CUDNN
        }
        for key, each in oldest.items():
            if each.started_warm and key not in self._engines_compiled:
                experience.abandoned(*key, self._ledger.elapsed_s - each.started_s)
        limit_us = self.outlook.best_us * _FAVOURED_WITHIN
        for roster in self._rosters.values():
            standings = roster.standings
            for stage in (stage for stage in standings.stages if stage.kind):
                best = (c for e in stage.timed_engines if stage.compiles(e) for c in stage.ranked(e)[:2])
                experience.vote(stage.kind, [c for c in best if standings.time_with(stage, c) <= limit_us])

    def _open(self, name: str) -> None:
        start_s = self._ledger.elapsed_s
        standings = Standings(self._ledger, name, self._agenda.trusted_us[name], self._within)
        self._rosters[name] = Roster(self.outlook, standings)
        # The first spaces of a process also load cuDNN's libraries, which is no cost of an opening.
        self._agenda.opened(name, 0.0 if name == self._ledger.as_given else self._ledger.elapsed_s - start_s)

    def _can_win(self, standings: Standings) -> bool:
        if standings.name == self._ledger.as_given or standings.time_us <= self.outlook.best_us:
            return True
        return standings.floor_us < self.outlook.best_us

    def _better_ahead(self) -> bool:
        """Whether a compile in flight has a better claim to the remaining trials than the contest."""
        ahead = (c for c in self._compiling if c.early or c.lead.record_us() <= self.outlook.best_us)
        return any(each.lead.awaited and self._can_win(each.lead.standings) for each in ahead)

    def _free_compilers(self) -> set[Compiler]:
        used = Counter(each.lead.compiler for each in self._compiling)
        return {each for each in Compiler if used[each] < max(self._ledger.runner.compile_slots, 1)}

    def _most_urgent(self, free: set[Compiler], left_s: float) -> tuple[Lead | None, float]:
        outlook = self.outlook
        settled = outlook.best_us < inf and self._stale >= _STALE_TRIALS * outlook.effort
        chosen, least = None, (inf, inf, inf)
        for roster in self._rosters.values():
            for lead in roster.leads if self._can_win(roster.standings) else ():
                if lead.spent or (lead.compiler and lead.compiler not in free):
                    continue
                if (patience := lead.patience()) < lead.stale + 1:
                    continue
                if lead.compiler and outlook.experience.compile_s(*lead.engine_key) > left_s:
                    continue
                tier = lead.tier
                if settled and tier is Tier.CONTEST and not lead.compiler:
                    continue
                turn = _COMPILE_TURN if lead.compiler and Tier.OPENINGS < tier < Tier.FALLBACKS else tier
                if (urgency := (turn, tier, (lead.stale + 1) / patience)) < least:
                    chosen, least = lead, urgency
        return chosen, least[0]

    def _collect(self, idle: bool) -> Candidate | None:
        """A candidate that has finished compiling."""
        self._unpolled += 1
        while True:
            if not self._compiled and self._compiling and (idle or self._unpolled >= _POLL_EVERY):
                self._poll()
            if not self._compiled:
                return None
            lead, candidate, *_ = self._compiled.pop(0)
            lead.in_flight -= 1
            candidate = lead.refreshed(candidate)
            if self._can_win(lead.standings) and self._ledger.admit(candidate):
                self._proposer = lead
                return candidate

    def _poll(self) -> None:
        self._unpolled = 0
        ready = set(self._ledger.runner.ready([each.candidate for each in self._compiling]))
        self._compiled = [each for each in self._compiling if each.candidate in ready]
        self._compiling = [each for each in self._compiling if each.candidate not in ready]
        for each in self._compiled:
            if each.lead.compiler is Compiler.CUDNN:
                self._engines_compiled.add(each.lead.engine_key)
                seconds = self._ledger.elapsed_s - each.started_s
                self.outlook.experience.compiled(*each.lead.engine_key, seconds, each.started_warm)
