"""The process that says what the searches of later problems are likely to compile."""

import os
import time
from contextlib import suppress
from functools import cache
from typing import cast

from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation, stage_key
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.compiling import NICENESS
from tuner.measure.runner import Runner
from tuner.providers.registry import Providers, offered
from tuner.search.likely import Forecast, forecast
from tuner.search.priors import priors_for
from tuner.search.trial_log import TrialLog


class Forecaster:
    """As much of a runner as lists and screens. It holds no tensors, and runs nothing."""

    now_s = staticmethod(time.perf_counter)

    def __init__(self, platform: Platform, ordinal: int | None) -> None:
        with suppress(OSError):
            os.nice(NICENESS)
        self.platform, self._providers = platform, Providers(platform, ordinal)

    def forecast(
        self,
        problem: AnyProblem,
        limits: Limits,
        hints: tuple[Candidate, ...],
        whole: bool = True,
        earlier: tuple[Trial, ...] = (),
    ) -> Forecast:
        log = TrialLog(cast(Runner, self), problem, limits)
        for trial in earlier:
            log.take_up(trial)
        return forecast(log, hints, priors_for(self.platform), whole)

    def open(self, problem: AnyProblem, limits: Limits) -> tuple[Formulation, ...]:
        self._formulations = {each.name: each for each in offered(problem)}
        self._space, self._screen = cache(self._providers.space), cache(self._providers.screen)
        return tuple(self._formulations.values())

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        return tuple(self._space(stage_key(stage)) for stage in self._formulations[formulation].stages)

    def screen(self, candidate: Candidate) -> Trial | None:
        for stage, config in zip(
            self._formulations[candidate.formulation].stages, candidate.configs, strict=True
        ):
            if isinstance(answer := self._screen(stage_key(stage), config), str):
                return Trial(candidate, Outcome.UNSUPPORTED, answer)
        return None
