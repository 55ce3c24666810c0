"""The provider of Triton stages."""

from tuner.errors import UnsupportedError
from tuner.graphs.stages import TritonStage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.program import DEPENDENT_LAUNCH_SINCE, NULL, WORKSPACE, Argument, KernelSequence, Launch
from tuner.providers.protocol import Provider
from tuner.providers.triton.compiler import compile_kernel
from tuner.providers.triton.shortlist import tiling_for, triton_space
from tuner.providers.triton.source import sources
from tuner.providers.triton.tiling import Tiling

_SCRATCH = (Argument(NULL), Argument(NULL))  # Triton appends these to every kernel, and ours use neither


class TritonProvider(Provider):
    def space(self, stage: TritonStage, leaders: int | None = None) -> KnobSpace:
        return triton_space(stage.problem, self.platform.device)

    def screen(self, stage: TritonStage, config: EngineConfig) -> int:
        return self._tiling(stage, config).workspace_bytes

    def compile(self, stage: TritonStage, config: EngineConfig) -> KernelSequence:
        tiling, device = self._tiling(stage, config), self.platform.device
        dependent = device.architecture >= DEPENDENT_LAUNCH_SINCE
        parts = Argument(WORKSPACE if tiling.workspace_bytes else NULL)
        arguments = (*map(Argument, range(len(stage.refs))), parts, *_SCRATCH)
        kernels = (
            compile_kernel(each, device) for each in sources(tiling, stage.problem.epilogue, dependent)
        )
        return KernelSequence(tuple(Launch(each, arguments) for each in kernels), tiling.workspace_bytes)

    def _tiling(self, stage: TritonStage, config: EngineConfig) -> Tiling:
        tiling = tiling_for(stage.problem, self.platform.device, config)
        if isinstance(tiling, str):
            raise UnsupportedError("compiling a Triton kernel", tiling)
        return tiling
