"""Which formulation to open next."""

from collections.abc import Sequence
from math import inf

from tuner.graphs.stages import Formulation
from tuner.knob_spaces.floor import stage_floor_us, trusted_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device
from tuner.memory_plan import memory_plan
from tuner.search import policy
from tuner.search.state import FormulationState, SearchState


def formulation_floor_us(
    formulation: Formulation, once: Sequence[bool], device: Device, limits: Limits
) -> float:
    timed = (stage for stage, untimed in zip(formulation.stages, once, strict=True) if not untimed)
    return sum(stage_floor_us(stage, device, limits.allow_tf32) for stage in timed)


class FormulationQueue:
    """The other formulations that fit the workspace: hinted ones first, then by floor and priors."""

    def __init__(self, state: SearchState) -> None:
        log, self._state = state.log, state
        device, limits = log.runner.platform.device, log.limits
        self._floors_us: dict[str, float] = {}
        self._compilers: dict[str, list[str]] = {}  # of each stage that has no precompiled engine
        self.rivals: list[str] = []
        for name in state.names:
            stages, memory = log.formulations[name].stages, memory_plan(log.problem, log.formulations[name])
            self._floors_us[name] = formulation_floor_us(log.formulations[name], memory.once, device, limits)
            ours = (stage.traits for stage in stages if not stage.traits.precompiled)
            self._compilers[name] = [traits.provider for traits in ours if traits.compiles != "nowhere"]
            most_bytes = inf if limits.max_workspace_bytes is None else limits.max_workspace_bytes
            if name != log.as_given and memory.scratch_bytes + memory.constant_bytes <= most_bytes:
                self.rivals.append(name)
        self._trusted_us = {name: trusted_us(us, device) for name, us in self._floors_us.items()}
        self.rivals.sort(key=self._floors_us.__getitem__)
        if state.priors:
            self.rivals = state.priors.ranked(
                log.problem, {name: self._floors_us[name] for name in self.rivals}
            )
        hinted = {hint.formulation for hint in state.hints}
        self.rivals.sort(key=lambda name: name not in hinted)
        self._waiting = list(self.rivals)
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
        return any(self._state.best_us > policy.FAR_ABOVE_FLOOR * self._floors_us[name] for name in owed)

    @property
    def near_floor(self) -> bool:
        low_us, high_us = (min(self._trusted_us.values()) * factor for factor in policy.NEAR_FLOOR)
        return low_us <= self._state.best_us <= high_us

    def could_win(self, formulation: FormulationState) -> bool:
        best_us, name = self._state.best_us, formulation.name
        return self._trusted_us[name] < best_us or formulation.time_us <= best_us or name not in self.rivals

    def open_next(self, full: set[str | None], compiled_only: bool) -> FormulationState | None:
        """The first whose floor is below the best time, and which needs none of the `full` compilers."""
        state, log = self._state, self._state.log
        for name in self._waiting:
            if name in self.settled or self._trusted_us[name] >= state.best_us:
                continue
            compilers = self._compilers[name]
            if full.intersection(compilers):
                continue
            early = compilers and name in self.rivals[: policy.EARLY_RIVALS]
            if not compiled_only or early or len(compilers) == len(log.formulations[name].stages):
                self._waiting.remove(name)
                start_s, formulation = log.elapsed_s, state.formulation(name)
                self._spent_s += log.elapsed_s - start_s
                return formulation
        return None
