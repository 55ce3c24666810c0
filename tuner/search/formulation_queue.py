"""Which formulation to open next."""

import re
from collections import Counter

from tuner.knob_spaces.floor import stage_floor_us, trusted_us
from tuner.memory_plan import memory_plan
from tuner.search import policy
from tuner.search.state import FormulationState, SearchState


class FormulationQueue:
    """The other formulations that fit the workspace: those with hints first, then the lowest floor."""

    def __init__(self, state: SearchState) -> None:
        log, self._state = state.log, state
        device, most_bytes = log.runner.platform.device, log.limits.max_workspace_bytes
        self.floors_us: dict[str, float] = {}
        fitting = []
        for name in state.names:
            memory = memory_plan(log.problem, log.formulations[name])
            timed = (
                s for s, once in zip(log.formulations[name].stages, memory.once, strict=True) if not once
            )
            self.floors_us[name] = sum(
                stage_floor_us(stage, device, log.limits.allow_tf32) for stage in timed
            )
            if most_bytes is None or memory.scratch_bytes + memory.constant_bytes <= most_bytes:
                fitting.append(name)
        self.trusted_us = {name: trusted_us(floor_us, device) for name, floor_us in self.floors_us.items()}
        hinted = {hint.formulation for hint in state.hints}
        siblings: Counter[str] = Counter()
        ranks = {}
        for name in sorted(fitting, key=self.floors_us.__getitem__):
            idea = re.sub(r"\d+", "", name)
            ranks[name] = (
                name not in hinted,
                self.floors_us[name] * (1 + policy.SIBLING_HANDICAP * siblings[idea]),
            )
            siblings[idea] += 1
        self.rivals = [name for name in sorted(ranks, key=ranks.__getitem__) if name != log.as_given]
        self._waiting = list(self.rivals)
        self._compilers = {  # for each stage that always compiles
            name: [
                s.traits.compiles
                for s in each.stages
                if not s.traits.precompiled and s.traits.compiles != "nowhere"
            ]
            for name, each in log.formulations.items()
        }
        self.settled: set[str] = set()  # timed, or given up
        self._spent_s = 0.0

    @property
    def within_share(self) -> bool:
        """Whether openings still go before other work. Past their share, they only fill idle time."""
        budget, opened = self._state.budget, len(self.rivals) - len(self._waiting)
        return max(self._spent_s / budget.seconds, opened / budget.trials) < policy.OPENINGS_SHARE

    @property
    def owes_rival(self) -> bool:
        """Whether one of the most promising other formulations is still to be timed, with much to gain."""
        owed = (name for name in self.rivals[: policy.OWED_RIVALS] if name not in self.settled)
        return any(self._state.best_us > policy.FAR_ABOVE_FLOOR * self.floors_us[name] for name in owed)

    @property
    def near_floor(self) -> bool:
        low_us, high_us = (min(self.trusted_us.values()) * factor for factor in policy.NEAR_FLOOR)
        return low_us <= self._state.best_us <= high_us

    def could_win(self, formulation: FormulationState) -> bool:
        best_us, name = self._state.best_us, formulation.name
        return self.trusted_us[name] < best_us or formulation.time_us <= best_us or name not in self.rivals

    def open_next(self, full: set[str | None], compiled_only: bool) -> FormulationState | None:
        """The first whose floor is below the best time, and which needs none of the `full` compilers."""
        state, log = self._state, self._state.log
        for name in self._waiting:
            if name in self.settled or self.trusted_us[name] >= state.best_us:
                continue
            compilers = self._compilers[name]
            if compilers and (full.intersection(compilers) or state.left_s < policy.COMPILE_S):
                continue
            if not compiled_only or len(compilers) == len(log.formulations[name].stages):
                self._waiting.remove(name)
                start_s, formulation = log.elapsed_s, state.formulation(name)
                self._spent_s += log.elapsed_s - start_s
                return formulation
        return None
