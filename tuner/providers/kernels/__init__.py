"""Our CUDA kernels: their knob spaces, their code and their compiler. None of it needs a GPU."""

from typing import Any

from tuner.errors import UnsupportedError
from tuner.graphs.stages import Depthwise, Gather, Stage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Cubin
from tuner.providers.kernels.compiler import KernelSource, compile_cubin, compile_kernel
from tuner.providers.kernels.depthwise import depthwise_source, depthwise_space
from tuner.providers.kernels.gather import gather_source, gather_space
from tuner.providers.protocol import Provider

__all__ = ["KernelSource", "compile_cubin", "compile_kernel", "kernel_source", "kernel_space"]

# For each kind of stage, the functions that give its space and its source.
_KINDS: dict[type, tuple[Any, Any]] = {
    Gather: (gather_space, gather_source),
    Depthwise: (depthwise_space, depthwise_source),
}


def kernel_space(stage: Stage) -> KnobSpace:
    """The engines and knobs of a stage that is one of our kernels. The first heuristic is the default."""
    return _KINDS[type(stage)][0](stage)


def kernel_source(stage: Stage, config: EngineConfig) -> KernelSource | None:
    """None where the config does not apply. A knob that is left out keeps its default."""
    return _KINDS[type(stage)][1](stage, config)


class KernelProvider(Provider):
    def space(self, stage: Stage, leaders: int | None = None) -> KnobSpace:
        return kernel_space(stage)

    def screen(self, stage: Stage, config: EngineConfig) -> int:
        self._source(stage, config)
        return 0

    def compile(self, stage: Stage, config: EngineConfig) -> Cubin:
        return compile_kernel(self._source(stage, config), self.platform.device.architecture)

    def _source(self, stage: Stage, config: EngineConfig) -> KernelSource:
        if source := kernel_source(stage, config):
            return source
        raise UnsupportedError("compiling a kernel", f"{config} does not apply")
