"""Finding the provider of a stage. None is imported before it is needed, which a warm start relies on."""

from functools import cached_property
from pkgutil import resolve_name

from tuner.cuda.launch import load_cubin
from tuner.errors import CudaError, UnsupportedError
from tuner.graphs.formulations import formulations
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation, Stage
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import absent_libraries
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary, Cubin
from tuner.providers.platform import OnDevice
from tuner.providers.protocol import LoadedStage, Provider

PROVIDERS = {
    "cublaslt": "tuner.providers.cublaslt.provider:CublasLtProvider",
    "cudnn": "tuner.providers.cudnn.provider:CudnnProvider",
    "halo": "tuner.providers.kernels.halo:HaloProvider",
    "kernels": "tuner.providers.kernels:KernelProvider",
    "norms": "tuner.providers.kernels.norm:NormProvider",
    "triton": "tuner.providers.triton.provider:TritonProvider",
}


def is_installed(stage: Stage) -> bool:
    return not absent_libraries([stage])


def offered(problem: AnyProblem) -> tuple[Formulation, ...]:
    """The formulations that can be built here, the graph as given first."""
    return tuple(each for each in formulations(problem) if all(map(is_installed, each.stages)))


class Providers(OnDevice):
    """The providers for one device. With an ordinal, use it from one thread."""

    @cached_property
    def _made(self) -> dict[str, Provider]:
        return {}

    def provider_for(self, stage: Stage) -> Provider:
        name = stage.traits.provider
        if name not in self._made:
            if name not in PROVIDERS:
                raise TypeError(f"{type(stage).__name__} names the provider {name!r}; add that to PROVIDERS")
            if not is_installed(stage):
                raise UnsupportedError("building a stage", f"{stage.traits.library} is not installed")
            self._made[name] = resolve_name(PROVIDERS[name])(self.platform, self.ordinal, self.profile)
        return self._made[name]

    def space(self, stage: Stage, leaders: int | None = None) -> KnobSpace:
        return self.provider_for(stage).space(stage, leaders)

    def screen(self, stage: Stage, config: EngineConfig) -> int | str:
        """The bytes of workspace that a config needs, or why it is declined."""
        try:
            return self.provider_for(stage).screen(stage, config)
        except CudaError as error:
            return error.status

    def load(self, stage: Stage, config: EngineConfig, binary: Binary | None) -> LoadedStage:
        """A cubin needs no provider, so it runs where the library that made it is not installed."""
        if isinstance(binary, Cubin) and self.ordinal is not None:
            return load_cubin(binary, len(stage.refs), self.ordinal)
        return self.provider_for(stage).load(stage, config, binary)
