"""cuDNN as a provider."""

from msgspec.structs import replace

from tuner.graphs.stages import CudnnNorm, CudnnStage
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary, SerializedPlan
from tuner.providers.cudnn.planner import CudnnPlan, Planner
from tuner.providers.protocol import Provider

_Stage = CudnnStage | CudnnNorm


class CudnnProvider(Provider):
    """It compiles only with a device: from a profile, the engines that use clusters do not build."""

    def __init__(self, platform: Platform, ordinal: int | None, profile: str | None) -> None:
        super().__init__(platform, ordinal, profile)
        self._planner = Planner(platform, ordinal, profile)

    def space(self, stage: _Stage, leaders: int | None = None) -> KnobSpace:
        space = self._planner.space(stage.problem, leaders)
        if not stage.traits.only_listed:
            return space
        # Without knobs, a search has nothing to propose beyond the lists.
        engines = (replace(each, knobs=()) for each in space.engines if space.listed(each.id))
        return replace(space, engines=tuple(engines))

    def engine(self, stage: _Stage, number: int) -> Engine | None:
        if stage.traits.only_listed:
            return super().engine(stage, number)
        return self._planner.engine(stage.problem, number)

    def screen(self, stage: _Stage, config: EngineConfig) -> int:
        return self._planner.screen(stage.problem, config)

    def compile(self, stage: _Stage, config: EngineConfig) -> SerializedPlan:
        return SerializedPlan(self._planner.build(stage.problem, config).serialize())

    def load(self, stage: _Stage, config: EngineConfig, binary: Binary | None) -> CudnnPlan:
        if binary:
            return self._planner.restore(stage.problem, binary.code)
        return self._planner.build(stage.problem, config)
