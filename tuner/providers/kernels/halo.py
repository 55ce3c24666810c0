"""The provider of the halo kernels, whose configs depend on a device's shared memory and size."""

from collections.abc import Iterable
from functools import lru_cache
from heapq import nsmallest

from tuner.graphs.problem import Problem
from tuner.graphs.stages import Halo
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.shortlists import engines_of, varied_guesses
from tuner.knob_spaces.space import KnobSpace
from tuner.program import WORKSPACE, Argument
from tuner.providers.kernels.halo_conv import ConvDivision, ConvLayer
from tuner.providers.kernels.halo_wgrad import WgradDivision, WgradLayer
from tuner.providers.kernels.sequences import SequenceProvider

Division = ConvDivision | WgradDivision

_ENGINE = 0
_KEPT = 256  # of the configs, by their estimated time
_MMA_SINCE = 80


class HaloProvider(SequenceProvider):
    def space(self, stage: Halo, leaders: int | None = None) -> KnobSpace:
        return _space(stage.problem, self.platform.device)

    def ranked(self, stage: Halo) -> dict[EngineConfig, Division]:
        return divisions(stage.problem, self.platform.device)

    def arguments(self, stage: Halo, division: Division) -> list[tuple[Argument, ...]]:
        return kernel_arguments(stage)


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
    fitting: Iterable[Division] = (each for each in layer.divisions() if each.fits)
    return {
        EngineConfig.of(_ENGINE, each.knobs): each for each in nsmallest(_KEPT, fitting, lambda d: d.cycles)
    }


@lru_cache(maxsize=32)
def _space(problem: Problem, device: Device) -> KnobSpace:
    ranked = divisions(problem, device)
    cycles = {config: each.cycles for config, each in ranked.items()}
    guesses = varied_guesses(cycles, lambda _, differing: 1 + 0.12 / differing)
    return KnobSpace(1, engines_of(ranked, ("TENSOR_CORE",)), guesses)
