"""cuDNN as a provider."""

from functools import cached_property

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.stages import CudnnNorm, CudnnStage
from tuner.knob_spaces.deny import FAST_ACCUMULATION
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary, SerializedPlan
from tuner.providers.cudnn.planner import CudnnPlan, Planner
from tuner.providers.protocol import Provider

_Stage = CudnnStage | CudnnNorm

# An FP8 product is two graphs to cuDNN. The engines of the one that accumulates fast are numbered from here.
FAST_ENGINES = 100


class CudnnProvider(Provider):
    """It compiles only with a device: from a profile, the engines that use clusters do not build."""

    def __init__(self, platform: Platform, ordinal: int | None, profile: str | None) -> None:
        super().__init__(platform, ordinal, profile)
        self._planner = Planner(platform, ordinal, profile)

    def space(self, stage: _Stage, leaders: int | None = None) -> KnobSpace:
        space = self._planner.space(stage.problem, leaders)
        if _is_float8(stage):
            return _joined(space, self._fast_planner.space(stage.problem, leaders))
        if not stage.traits.only_listed:
            return space
        # Without knobs, a search has nothing to propose beyond the lists.
        engines = (replace(each, knobs=()) for each in space.engines if space.listed(each.id))
        return replace(space, engines=tuple(engines))

    def engine(self, stage: _Stage, number: int) -> Engine | None:
        if stage.traits.only_listed:
            return super().engine(stage, number)
        if number >= FAST_ENGINES and _is_float8(stage):
            engine = self._fast_planner.engine(stage.problem, number - FAST_ENGINES)
            return engine and _fast(engine)
        return self._planner.engine(stage.problem, number)

    def screen(self, stage: _Stage, config: EngineConfig) -> int:
        planner, config = self._planner_for(stage, config)
        return planner.screen(stage.problem, config)

    def compile(self, stage: _Stage, config: EngineConfig) -> SerializedPlan:
        return SerializedPlan(self.load(stage, config, None).serialize())

    def load(self, stage: _Stage, config: EngineConfig, binary: Binary | None) -> CudnnPlan:
        planner, config = self._planner_for(stage, config)
        return planner.restore(stage.problem, binary.code) if binary else planner.build(stage.problem, config)

    @cached_property
    def _fast_planner(self) -> Planner:
        return Planner(self.platform, self.ordinal, self.profile, fast_accumulation=True)

    def _planner_for(self, stage: _Stage, config: EngineConfig) -> tuple[Planner, EngineConfig]:
        """With the config as that planner numbers it."""
        if config.engine >= FAST_ENGINES and _is_float8(stage):
            return self._fast_planner, replace(config, engine=config.engine - FAST_ENGINES)
        return self._planner, config


def _is_float8(stage: _Stage) -> bool:
    return DTYPES[stage.problem.dtype].is_float8


def _fast(engine: Engine) -> Engine:
    notes = (*engine.numerical_notes, FAST_ACCUMULATION)
    return replace(engine, id=FAST_ENGINES + engine.id, numerical_notes=notes)


def _joined(precise: KnobSpace, fast: KnobSpace) -> KnobSpace:
    """The fast entries lead, as they are either denied or the better."""

    def renumbered(configs: tuple[EngineConfig, ...]) -> tuple[EngineConfig, ...]:
        return tuple(replace(config, engine=FAST_ENGINES + config.engine) for config in configs)

    return KnobSpace(
        FAST_ENGINES + fast.engine_count if fast.engines else precise.engine_count,
        precise.engines + tuple(map(_fast, fast.engines)),
        renumbered(fast.heuristics) + precise.heuristics,
        renumbered(fast.fallbacks) + precise.fallbacks,
    )
