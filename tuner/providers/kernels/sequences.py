"""What the providers share whose stages are CUDA C kernels in sequence, fitted to a device."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tuner.errors import UnsupportedError
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.shortlists import completed
from tuner.program import Argument, KernelSequence, Launch
from tuner.providers.kernels.compiler import KernelSource, compile_kernel
from tuner.providers.protocol import Provider


class Division(Protocol):
    """How one config divides a problem among kernels, blocks and threads."""

    @property
    def workspace_bytes(self) -> int: ...

    def sources(self) -> Sequence[KernelSource]: ...


class SequenceProvider(Provider):
    @abstractmethod
    def ranked(self, stage: Any) -> Mapping[EngineConfig, Division]:
        """The configs that apply, best first."""

    @abstractmethod
    def arguments(self, stage: Any, division: Any) -> Sequence[tuple[Argument, ...]]:
        """For each of the division's kernels."""

    def screen(self, stage: Any, config: EngineConfig) -> int:
        return self.division(stage, config).workspace_bytes

    def compile(self, stage: Any, config: EngineConfig) -> KernelSequence:
        division, architecture = self.division(stage, config), self.platform.device.architecture
        kernels = zip(division.sources(), self.arguments(stage, division), strict=True)
        launches = (Launch(compile_kernel(source, architecture), given) for source, given in kernels)
        return KernelSequence(tuple(launches), division.workspace_bytes)

    def division(self, stage: Any, config: EngineConfig) -> Division:
        ranked = self.ranked(stage)
        if division := ranked.get(completed(config, ranked)):
            return division
        raise UnsupportedError("compiling a kernel", f"{config} does not apply")
