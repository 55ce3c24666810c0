"""The knob space of a depthwise stage, with guesses at its best configs."""

from functools import lru_cache
from itertools import product

from tuner.graphs.formulations.depthwise import has_contiguous_channels
from tuner.graphs.stages import Depthwise
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.depthwise_conv import ConvDivision
from tuner.providers.kernels.depthwise_planes import PlanesConvDivision, PlanesWgradDivision
from tuner.providers.kernels.depthwise_tiling import SHARED_BYTES
from tuner.providers.kernels.depthwise_wgrad import WgradDivision

_ENGINE = 0
_GUESSES = 8
_MOST_REGISTERS = 232

_Division = ConvDivision | WgradDivision | PlanesConvDivision | PlanesWgradDivision


def depthwise_space(stage: Depthwise) -> KnobSpace:
    divisions = _divisions(stage)
    names = dict(next(iter(divisions)).knobs)
    offered = {name: sorted({dict(config.knobs)[name] for config in divisions}) for name in names}
    knobs = tuple(Knob(name, values[0], values[-1], 1, tuple(values)) for name, values in offered.items())

    cycles = {config: division.cycles for config, division in divisions.items()}
    guesses: list[EngineConfig] = []
    while cycles and len(guesses) < _GUESSES:
        guesses.append(min(cycles, key=cycles.__getitem__))
        del cycles[guesses[-1]]
        # The model is rough, so a guess that is much like an earlier one is worth less.
        for config in cycles:
            cycles[config] *= 1 + 0.015 * len(set(config.knobs) & set(guesses[-1].knobs)) ** 2
    return KnobSpace(1, (Engine(_ENGINE, knobs),), tuple(guesses))


def depthwise_source(stage: Depthwise, config: EngineConfig) -> KernelSource | None:
    divisions = _divisions(stage)
    default = min(divisions, key=lambda each: divisions[each].cycles)
    division = divisions.get(EngineConfig.of(config.engine, dict(default.knobs) | dict(config.knobs)))
    return division.source() if division else None


def _kind(stage: Depthwise) -> type[_Division]:
    is_wgrad = stage.problem.op == "conv_wgrad"
    if has_contiguous_channels(stage.problem):
        return WgradDivision if is_wgrad else ConvDivision
    return PlanesWgradDivision if is_wgrad else PlanesConvDivision


@lru_cache(maxsize=64)
def _divisions(stage: Depthwise) -> dict[EngineConfig, _Division]:
    """The configs that fit in registers, or failing that the one that comes nearest."""
    kind = _kind(stage)
    values = kind.knob_values(stage)
    settings = (dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))
    every = {EngineConfig.of(_ENGINE, knobs): kind(stage, knobs) for knobs in settings}
    possible = {config: each for config, each in every.items() if each.shared_bytes <= SHARED_BYTES}
    leanest = min(possible, key=lambda config: possible[config].registers)
    return {
        config: each
        for config, each in possible.items()
        if (each.fits and each.registers <= _MOST_REGISTERS) or config == leanest
    }
