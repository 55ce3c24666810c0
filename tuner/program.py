"""Everything needed to build a plan, as plain data."""

from msgspec import Struct

from tuner.graphs.stages import Formulation
from tuner.knob_spaces.engines import EngineConfig


class SerializedPlan(Struct, frozen=True, tag="cudnn"):
    """A runtime-compiled cuDNN plan. It holds native code."""

    code: bytes


class CompiledKernel(Struct, frozen=True, tag="kernel"):
    """One of our kernels as a cubin, with its launch. Its arguments are the pointers of its stage's refs."""

    code: bytes
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_memory_bytes: int = 0  # dynamic


Binary = SerializedPlan | CompiledKernel


class Program(Struct, frozen=True):
    """A formulation with a config for each stage. A stage without a binary is built from its config."""

    formulation: Formulation
    configs: tuple[EngineConfig, ...]
    binaries: tuple[Binary | None, ...]
