"""The provider of the halo kernels, whose configs depend on a device's shared memory and size."""

from functools import lru_cache
from heapq import nsmallest

from tuner.errors import UnsupportedError
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Halo
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.space import KnobSpace
from tuner.program import WORKSPACE, Argument, Cubin, KernelSequence, Launch
from tuner.providers.kernels.compiler import compile_kernel
from tuner.providers.kernels.halo_conv import ConvDivision, ConvLayer
from tuner.providers.kernels.halo_wgrad import WgradDivision, WgradLayer
from tuner.providers.protocol import Provider

Division = ConvDivision | WgradDivision

_ENGINE = 0
_GUESSES = 8
_KEPT = 256  # of the configs, by their estimated time
_MMA_SINCE = 80


class HaloProvider(Provider):
    def space(self, stage: Halo, leaders: int | None = None) -> KnobSpace:
        return _space(stage.problem, self.platform.device)

    def screen(self, stage: Halo, config: EngineConfig) -> int:
        return self._division(stage, config).workspace_bytes

    def compile(self, stage: Halo, config: EngineConfig) -> Cubin:
        division, architecture = self._division(stage, config), self.platform.device.architecture
        launches = (
            Launch(compile_kernel(source, architecture), arguments)
            for source, arguments in zip(division.sources(), kernel_arguments(stage), strict=True)
        )
        return KernelSequence(tuple(launches), division.workspace_bytes)

    def _division(self, stage: Halo, config: EngineConfig) -> Division:
        """A knob that is left out keeps its value in the first guess."""
        ranked = divisions(stage.problem, self.platform.device)
        default = next(iter(ranked), config)
        if division := ranked.get(EngineConfig.of(config.engine, dict(default.knobs + config.knobs))):
            return division
        raise UnsupportedError("compiling a kernel", f"{config} does not apply")


def kernel_arguments(stage: Halo) -> list[tuple[Argument, ...]]:
    """For each kernel of a stage."""
    refs, parts = tuple(Argument(place) for place in range(len(stage.refs))), Argument(WORKSPACE)
    return [(*refs[:2], parts), (parts, *refs[2:])] if stage.problem.op == "conv_wgrad" else [refs]


@lru_cache(maxsize=32)
def divisions(problem: Problem, device: Device) -> dict[EngineConfig, Division]:
    """The most promising of the configs that fit the device, best first."""
    if device.architecture < _MMA_SINCE:
        return {}
    layer = WgradLayer(problem, device) if problem.op == "conv_wgrad" else ConvLayer(problem, device)
    fitting: list[Division] = [each for each in layer.divisions() if each.fits]
    return {
        EngineConfig.of(_ENGINE, each.knobs): each for each in nsmallest(_KEPT, fitting, lambda d: d.cycles)
    }


@lru_cache(maxsize=32)
def _space(problem: Problem, device: Device) -> KnobSpace:
    ranked = divisions(problem, device)
    if not ranked:
        return KnobSpace(1, ())
    names = dict(next(iter(ranked)).knobs)
    offered = {name: sorted({each.knobs[name] for each in ranked.values()}) for name in names}
    knobs = tuple(Knob(name, values[0], values[-1], 1, tuple(values)) for name, values in offered.items())

    cycles = {config: each.cycles for config, each in ranked.items()}
    guesses: list[EngineConfig] = []
    while cycles and len(guesses) < _GUESSES:
        guesses.append(min(cycles, key=cycles.__getitem__))
        del cycles[guesses[-1]]
        # The model is rough, so a guess that differs little from an earlier one is worth less.
        for config in cycles:
            cycles[config] *= 1 + 0.12 / len(set(config.knobs) - set(guesses[-1].knobs))
    return KnobSpace(1, (Engine(_ENGINE, knobs, ("TENSOR_CORE",)),), tuple(guesses))
