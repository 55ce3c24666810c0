"""The knob space of a depthwise stage, with guesses at its best configs."""

from functools import lru_cache
from itertools import product

from tuner.graphs.formulations.depthwise import has_contiguous_channels
from tuner.graphs.stages import Depthwise
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.shortlists import completed, engines_of, varied_guesses
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_conv import ConvDivision
from tuner.providers.kernels.depthwise_planes import PlanesConvDivision, PlanesWgradDivision
from tuner.providers.kernels.depthwise_tiling import SHARED_BYTES
from tuner.providers.kernels.depthwise_wgrad import WgradDivision

_ENGINE = 0
_MOST_REGISTERS = 232

_Division = ConvDivision | WgradDivision | PlanesConvDivision | PlanesWgradDivision


def depthwise_space(stage: Depthwise) -> KnobSpace:
    divisions = _divisions(stage)
    cycles = {config: division.cycles for config, division in divisions.items()}
    guesses = varied_guesses(cycles, lambda same, _: 1 + 0.015 * len(same) ** 2)
    return KnobSpace(1, engines_of(divisions), guesses)


def depthwise_source(stage: Depthwise, config: EngineConfig) -> KernelSource | None:
    divisions = _divisions(stage)
    division = divisions.get(completed(config, divisions))
    return division.source() if division else None


def _kind(stage: Depthwise) -> type[_Division]:
    is_wgrad = stage.problem.op == "conv_wgrad"
    if has_contiguous_channels(stage.problem):
        return WgradDivision if is_wgrad else ConvDivision
    return PlanesWgradDivision if is_wgrad else PlanesConvDivision


@lru_cache(maxsize=64)
def _divisions(stage: Depthwise) -> dict[EngineConfig, _Division]:
    """The configs that fit in registers, best first, or failing that the one that comes nearest."""
    kind = _kind(stage)
    values = kind.knob_values(stage)
    settings = (dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))
    every = {EngineConfig.of(_ENGINE, knobs): kind(stage, knobs) for knobs in settings}
    possible = {config: each for config, each in every.items() if each.shared_bytes <= SHARED_BYTES}
    leanest = min(possible, key=lambda config: possible[config].registers)
    kept = (
        (config, each)
        for config, each in possible.items()
        if (each.fits and each.registers <= _MOST_REGISTERS) or config == leanest
    )
    return dict(sorted(kept, key=lambda pair: pair[1].cycles))
