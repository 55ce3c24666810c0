"""cuDNN as a provider."""

from tuner.graphs.stages import CudnnStage
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary, SerializedPlan
from tuner.providers.cudnn.planner import CudnnPlan, Planner
from tuner.providers.protocol import Provider


class CudnnProvider(Provider):
    """It compiles only with a device: from a profile, the engines that use clusters do not build."""

    def __init__(self, platform: Platform, ordinal: int | None, profile: str | None) -> None:
        super().__init__(platform, ordinal, profile)
        self._planner = Planner(platform, ordinal, profile)

    def space(self, stage: CudnnStage, leaders: int | None = None) -> KnobSpace:
        return self._planner.space(stage.problem, leaders)

    def engine(self, stage: CudnnStage, number: int) -> Engine | None:
        return self._planner.engine(stage.problem, number)

    def screen(self, stage: CudnnStage, config: EngineConfig) -> int:
        return self._planner.screen(stage.problem, config)

    def compile(self, stage: CudnnStage, config: EngineConfig) -> SerializedPlan:
        return SerializedPlan(self._planner.build(stage.problem, config).serialize())

    def load(self, stage: CudnnStage, config: EngineConfig, binary: Binary | None) -> CudnnPlan:
        if binary:
            return self._planner.restore(stage.problem, binary.code)
        return self._planner.build(stage.problem, config)
