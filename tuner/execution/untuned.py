"""The candidate that runs when a problem misses the cache and may not be searched."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from tuner.cache import Entry, Key
from tuner.cache.entry import UNTUNED
from tuner.errors import CudaError
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations import first_formulation
from tuner.graphs.problem import CONV_OPS, AnyProblem
from tuner.graphs.stages import Formulation, Stage, stage_key
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import needs_compiling
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.memory_plan import memory_plan
from tuner.program import Binary, Program
from tuner.providers.platform import require_dtypes
from tuner.providers.protocol import LoadedStage
from tuner.providers.registry import Providers, offered

_UNTUNED = f"{UNTUNED}: the heuristics' choice, neither timed nor verified"
_LEADERS = 3  # of the heuristic list, which nearly always hold the answer

_Chosen = tuple[EngineConfig, Binary | None, LoadedStage | None]


class UntunedChoice(NamedTuple):
    entry: Entry
    loaded: tuple[LoadedStage | None, ...]  # for each stage, what choosing it has already built

    def stages(self, providers: Providers) -> list[LoadedStage]:
        pairs = zip(self.loaded, self.entry.program.parts, strict=True)
        return [loaded or providers.load(*part) for loaded, part in pairs]


def untuned_choice(
    problem: AnyProblem, limits: Limits, providers: Providers, default_workspace_bytes: Callable[[], int]
) -> UntunedChoice | None:
    """The heuristics' first choice that is allowed, fits and builds, from what compiles the least.

    None where only a worker can answer: a kernel's shared memory is known only once it is launched.
    """
    platform, most_shared_bytes = providers.platform, limits.max_shared_memory_bytes
    require_dtypes(problem, platform.device)
    if most_shared_bytes is not None and most_shared_bytes < platform.device.shared_memory_bytes:
        return None

    def fits(size_bytes: int) -> bool:
        if limits.max_workspace_bytes is None:
            return size_bytes == 0 or size_bytes <= default_workspace_bytes()
        return size_bytes <= limits.max_workspace_bytes

    space_of = cache(providers.space)

    def first(stage: Stage, scratch_bytes: int, may_wait: bool) -> _Chosen | None:
        provider = providers.provider_for(stage)
        for space in (space_of(stage_key(stage), leaders) for leaders in (_LEADERS, None)):
            denials = Denials(stage, space, platform, limits)
            for config in space.heuristics + space.fallbacks:
                slow = stage.traits.compiles == "in_process" and needs_compiling(stage, space, config)
                if denials.reason(config) or (slow and not may_wait):
                    continue
                with suppress(CudaError):
                    if not fits(scratch_bytes + provider.screen(stage, config)):
                        continue
                    if stage.traits.compiles == "in_thread":
                        return config, None, None  # compiled once the other stages are known to build
                    binary = provider.compile(stage, config) if slow else None
                    return config, binary, provider.load(stage, config, binary)
        return None

    for formulation, may_wait in _attempts(problem):
        scratch_bytes = memory_plan(problem, formulation).total_bytes
        found = (first(stage, scratch_bytes, may_wait) for stage in formulation.stages if fits(scratch_bytes))
        if len(chosen := list(takewhile(bool, found))) == len(formulation.stages):
            configs, binaries, loaded = zip(*chosen, strict=True)
            trial = Trial(Candidate(formulation.name, configs), Outcome.TIMED, _UNTUNED)
            key, program = Key(problem, platform, limits), Program(formulation, configs, binaries)
            return UntunedChoice(Entry(key, describe(problem), 1, program, trial, trial, tuned=False), loaded)
    return None


def _attempts(problem: AnyProblem) -> Iterator[tuple[Formulation, bool]]:
    """Each with whether a slow compiler may run. The first spares most problems the listing of the rest."""
    yield (first := first_formulation(problem)), False
    # An optional library would be imported into the caller's process, and the worker can answer instead.
    built_in = (each for each in offered(problem) if not any(s.traits.library for s in each.stages))
    ranked = sorted(built_in, key=lambda each: not all(s.traits.precompiled for s in each.stages))
    if DTYPES[problem.dtype].is_8_bit:  # of precompiled engines, only matmuls' run it on tensor cores
        ranked.sort(key=lambda each: any(s.problem and s.problem.op in CONV_OPS for s in each.stages))
    yield from ((each, False) for each in ranked if each != first)
    yield from ((each, True) for each in ranked)
