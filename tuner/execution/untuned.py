"""The candidate that runs when a problem misses the cache and may not be searched."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tuner.cache import Entry, Key
from tuner.errors import CudaError
from tuner.execution.executable import BuiltStage, build_stage
from tuner.execution.rebuilding import stage_space
from tuner.graphs.describe import describe
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.layout import as_given
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage, Formulation, Stage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.memory_plan import memory_plan
from tuner.program import Program, SerializedPlan
from tuner.providers.cudnn.planner import CudnnPlan, Planner

_UNTUNED = "untuned: the heuristics' choice, neither timed nor verified"
_LEADERS = 3  # of the heuristic list, which nearly always hold the answer


class UntunedChoice(NamedTuple):
    entry: Entry
    plans: tuple[CudnnPlan | None, ...]  # for each stage, what choosing it has already built

    def stages(self, planner: Planner, ordinal: int) -> list[BuiltStage]:
        program = self.entry.program
        parts = zip(self.plans, program.formulation.stages, program.configs, strict=True)
        return [plan or build_stage(stage, config, None, planner, ordinal) for plan, stage, config in parts]


def untuned_choice(
    problem: Problem, limits: Limits, planner: Planner, default_workspace_bytes: Callable[[], int]
) -> UntunedChoice | None:
    """The heuristics' first choice that is allowed, fits and builds, from what compiles the least.

    None where only a worker can answer: a kernel's shared memory is known only once it is launched.
    """
    device_bytes = planner.platform.device.shared_memory_bytes
    if limits.max_shared_memory_bytes is not None and limits.max_shared_memory_bytes < device_bytes:
        return None

    def fits(size_bytes: int) -> bool:
        if limits.max_workspace_bytes is None:
            return size_bytes == 0 or size_bytes <= default_workspace_bytes()
        return size_bytes <= limits.max_workspace_bytes

    chooser = _Chooser(problem, limits, planner, fits)
    return next(filter(None, (chooser.choice(*attempt) for attempt in _attempts(problem))), None)


def _attempts(problem: Problem) -> Iterator[tuple[Formulation, bool]]:
    """Each with whether cuDNN may compile for it. The first spares most problems the listing of the rest."""
    yield (first := as_given(simplified(problem))), False
    offered = sorted(formulations(problem), key=_has_our_kernels)
    yield from ((each, False) for each in offered if each != first)
    yield from ((each, True) for each in offered)


def _has_our_kernels(formulation: Formulation) -> bool:
    return not all(isinstance(stage, CudnnStage) for stage in formulation.stages)


class _Chosen(NamedTuple):
    config: EngineConfig
    binary: SerializedPlan | None = None
    plan: CudnnPlan | None = None


class _Chooser:
    def __init__(
        self, problem: Problem, limits: Limits, planner: Planner, fits: Callable[[int], bool]
    ) -> None:
        self._problem, self._limits, self._planner, self._fits = problem, limits, planner, fits
        self._whole: dict[Problem | Stage, KnobSpace] = {}

    def choice(self, formulation: Formulation, runtime_compiled: bool) -> UntunedChoice | None:
        memory = memory_plan(self._problem, formulation)
        scratch_bytes = memory.scratch_bytes + memory.constant_bytes
        if not self._fits(scratch_bytes):
            return None
        stages = []
        for stage in formulation.stages:
            found = (
                self._first(stage, each, scratch_bytes, runtime_compiled) for each in self._spaces(stage)
            )
            if (chosen := next(filter(None, found), None)) is None:
                return None
            stages.append(chosen)
        configs, binaries, plans = zip(*stages, strict=True)
        trial = Trial(Candidate(formulation.name, configs), Outcome.TIMED, _UNTUNED)
        key, program = (
            Key(self._problem, self._planner.platform, self._limits),
            Program(formulation, configs, binaries),
        )
        return UntunedChoice(
            Entry(key, describe(self._problem), 1, program, trial, trial, tuned=False), plans
        )

    def _spaces(self, stage: Stage) -> Iterator[KnobSpace]:
        subject = stage.problem if isinstance(stage, CudnnStage) else stage
        if subject not in self._whole:
            if isinstance(stage, CudnnStage):
                yield self._planner.leaders(stage.problem, _LEADERS)
            self._whole[subject] = stage_space(stage, self._planner)
        yield self._whole[subject]

    def _first(
        self, stage: Stage, space: KnobSpace, scratch_bytes: int, runtime_compiled: bool
    ) -> _Chosen | None:
        denials = Denials(stage, space, self._planner.platform, self._limits)
        for config in space.heuristics + space.fallbacks:
            if denials.reason(config):
                continue
            if not isinstance(stage, CudnnStage):
                return _Chosen(config)  # compiled once the other stages are known to build
            compiles = space.engine(config.engine).runtime_compiled
            if compiles and not runtime_compiled:
                continue
            with suppress(CudaError):
                if self._fits(scratch_bytes + self._planner.screen(stage.problem, config)):
                    plan = self._planner.build(stage.problem, config)
                    return _Chosen(config, SerializedPlan(plan.serialize()) if compiles else None, plan)
        return None
