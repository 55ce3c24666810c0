"""Our CUDA kernels: their knob spaces, their code and their compiler. None of it needs a GPU."""

from tuner.graphs.stages import Depthwise, Gather, Stage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.kernels.compiler import KernelSource, compile_cubin, compile_kernel
from tuner.providers.kernels.depthwise import depthwise_source, depthwise_space
from tuner.providers.kernels.gather import gather_source, gather_space

__all__ = ["KernelSource", "compile_cubin", "compile_kernel", "kernel_source", "kernel_space"]


def kernel_space(stage: Stage) -> KnobSpace:
    """The engines and knobs of a stage that is one of our kernels. The first heuristic is the default."""
    if isinstance(stage, Gather):
        return gather_space(stage)
    if isinstance(stage, Depthwise):
        return depthwise_space(stage)
    raise TypeError(f"a {type(stage).__name__} stage is not one of our kernels")


def kernel_source(stage: Stage, config: EngineConfig) -> KernelSource | None:
    """None where the config does not apply. A knob that is left out keeps its default."""
    if isinstance(stage, Gather):
        return gather_source(stage, config)
    if isinstance(stage, Depthwise):
        return depthwise_source(stage, config)
    raise TypeError(f"a {type(stage).__name__} stage is not one of our kernels")
