"""The provider of the norm kernels. Their configs depend on the device's multiprocessors and caches."""

from functools import lru_cache

from tuner.errors import UnsupportedError
from tuner.graphs.norm import Norm
from tuner.graphs.stages import KernelNorm
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.space import KnobSpace
from tuner.program import KernelSequence, Launch
from tuner.providers.kernels.compiler import compile_kernel
from tuner.providers.kernels.norm_division import Division, configs
from tuner.providers.protocol import Provider

_GUESSES = 8
_MOST_SLOWDOWN = 4  # by the cost model; configs beyond it are not offered


class NormProvider(Provider):
    def space(self, stage: KernelNorm, leaders: int | None = None) -> KnobSpace:
        return _space(stage.problem, self.platform.device)

    def screen(self, stage: KernelNorm, config: EngineConfig) -> int:
        return self.division(stage, config).workspace_bytes

    def compile(self, stage: KernelNorm, config: EngineConfig) -> KernelSequence:
        division, architecture = self.division(stage, config), self.platform.device.architecture
        kernels = (compile_kernel(source, architecture) for source in division.sources())
        launches = tuple(Launch(kernel, division.arguments) for kernel in kernels)
        return KernelSequence(launches, division.workspace_bytes)

    def division(self, stage: KernelNorm, config: EngineConfig) -> Division:
        """A knob that is left out keeps its value in the engine's first guess."""
        ranked = _divisions(stage.problem, self.platform.device)
        default = next((each for each in ranked if each.engine == config.engine), config)
        if division := ranked.get(EngineConfig.of(config.engine, dict(default.knobs + config.knobs))):
            return division
        raise UnsupportedError("compiling a kernel", f"{config} does not apply")


@lru_cache(maxsize=64)
def _divisions(problem: Norm, device: Device) -> dict[EngineConfig, Division]:
    """The configs that fit and give distinct code, best first."""
    distinct: dict[tuple[int, ...], tuple[float, EngineConfig, Division]] = {}
    for config in configs(problem) if problem.is_packed else ():
        division = Division(problem, device, config)
        if division.fits and division.shape not in distinct:
            distinct[division.shape] = division.time_us, config, division
    ranked = sorted(distinct.values(), key=lambda each: each[:2])
    leanest = min((each for *_, each in ranked), key=lambda each: each.workspace_bytes, default=None)
    return {
        config: each
        for time_us, config, each in ranked
        if time_us <= _MOST_SLOWDOWN * ranked[0][0] or each is leanest
    }


@lru_cache(maxsize=64)
def _space(problem: Norm, device: Device) -> KnobSpace:
    ranked = _divisions(problem, device)
    times_us = {config: each.time_us for config, each in ranked.items()}
    offered: dict[int, dict[str, set[int]]] = {}
    for config in times_us:
        for name, value in config.knobs:
            offered.setdefault(config.engine, {}).setdefault(name, set()).add(value)
    engines = tuple(
        Engine(number, tuple(Knob(name, min(v), max(v), 1, tuple(sorted(v))) for name, v in knobs.items()))
        for number, knobs in sorted(offered.items())
    )
    guesses: list[EngineConfig] = []
    while times_us and len(guesses) < _GUESSES:
        guesses.append(last := min(times_us, key=times_us.__getitem__))
        del times_us[last]
        # The model is rough, so a guess that is much like an earlier one is worth less.
        for config in (each for each in times_us if each.engine == last.engine):
            times_us[config] *= 1.03 + 0.01 * len(set(config.knobs) & set(last.knobs)) ** 2
    leanest = sorted(ranked, key=lambda config: ranked[config].workspace_bytes)[:1]  # for a tight limit
    return KnobSpace(2, engines, tuple(guesses), tuple(each for each in leanest if each not in guesses))
