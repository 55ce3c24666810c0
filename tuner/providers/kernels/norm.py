"""The provider of the norm kernels. Their configs depend on the device's multiprocessors and caches."""

from functools import lru_cache

from tuner.graphs.norm import Norm
from tuner.graphs.stages import KernelNorm
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.platform import Device
from tuner.knob_spaces.shortlists import engines_of, varied_guesses
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Argument
from tuner.providers.kernels.norm_division import Division, configs
from tuner.providers.kernels.sequences import SequenceProvider

_MOST_SLOWDOWN = 4  # by the cost model; configs beyond it are not offered


class NormProvider(SequenceProvider):
    def space(self, stage: KernelNorm, leaders: int | None = None) -> KnobSpace:
        return _space(stage.problem, self.platform.device)

    def ranked(self, stage: KernelNorm) -> dict[EngineConfig, Division]:
        return _divisions(stage.problem, self.platform.device)

    def arguments(self, stage: KernelNorm, division: Division) -> list[tuple[Argument, ...]]:
        return [division.arguments for _ in division.sources()]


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
    guesses = varied_guesses(times_us, lambda same, _: 1.03 + 0.01 * len(same) ** 2)
    leanest = sorted(ranked, key=lambda config: ranked[config].workspace_bytes)[:1]  # for a tight limit
    return KnobSpace(2, engines_of(ranked), guesses, tuple(each for each in leanest if each not in guesses))
