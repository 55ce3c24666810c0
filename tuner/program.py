"""Everything needed to build a plan, as plain data."""

from msgspec import Struct

from tuner.graphs.stages import Formulation, Stage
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
    # Its code waits for the kernel before it, so it may start early. Launching it plainly is right too.
    dependent: bool = False


DEPENDENT_LAUNCH_SINCE = 90  # the first architecture that has it
WORKSPACE, NULL = -2, -1


class Argument(Struct, frozen=True, array_like=True):
    """A pointer: `base` is the place of one of the stage's refs, WORKSPACE or NULL."""

    base: int
    offset_bytes: int = 0


class Launch(Struct, frozen=True):
    kernel: CompiledKernel
    arguments: tuple[Argument, ...]


class KernelSequence(Struct, frozen=True, tag="sequence"):
    """Kernels that run one after another, with a workspace of their own that holds anything at first."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0

    @property
    def code(self) -> bytes:
        return b"".join(launch.kernel.code for launch in self.launches)


Cubin = CompiledKernel | KernelSequence
Binary = SerializedPlan | Cubin


class Program(Struct, frozen=True):
    """A formulation with a config for each stage. A stage without a binary is built from its config."""

    formulation: Formulation
    configs: tuple[EngineConfig, ...]
    binaries: tuple[Binary | None, ...]

    @property
    def parts(self) -> list[tuple[Stage, EngineConfig, Binary | None]]:
        return list(zip(self.formulation.stages, self.configs, self.binaries, strict=True))
