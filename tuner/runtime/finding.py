"""Finding the winner for a problem: in the cache, or as `on_miss` says."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from graphs.describe import describe
from graphs.problem import Problem
from graphs.stages import Contraction, Formulation, Stage
from graphs.workload import Item
from knob_spaces.deny import Denials
from knob_spaces.engines import EngineConfig
from knob_spaces.limits import Limits
from knob_spaces.space import KnobSpace
from knob_spaces.trials import Candidate, Outcome, Trial
from tuner.backend.driver import call, on_device
from tuner.backend.planner import Planner
from tuner.backend.platform import live_platform
from tuner.cache import Cache, Entry, Key, explain_miss, open_cache
from tuner.cache.rebuilding import rebuilt, stage_space
from tuner.errors import CacheMissError, CacheWarning, CudaError, NoCandidateError
from tuner.program import Program, SerializedPlan
from tuner.runtime.executable import Executable
from tuner.runtime.memory_plan import memory_plan
from tuner.settings import Settings

_WORKSPACE_SHARE = 0.25  # of the free memory, as in a search
_UNTUNED = "untuned: the heuristics' choice, neither timed nor verified"


def find(problem: Problem, settings: Settings, ordinal: int) -> tuple[Entry, Executable]:
    """The entry's `tuned` is False where `on_miss="heuristic"` chose it."""
    store, key = open_cache(settings), Key(problem, live_platform(ordinal), settings.limits)
    if cached := store.get(key):
        try:
            return load_entry(cached, store, ordinal)
        except MemoryError:
            raise
        except (CudaError, NoCandidateError) as error:
            message = f"the cached plan for {describe(problem)} cannot be built, so it is a miss: {error}"
            if settings.on_miss == "error":
                raise CacheMissError(f"{message}; tune it again, with `cudnn-tuner tune --force`") from error
            warnings.warn(message, CacheWarning, stacklevel=2)
    if settings.on_miss == "error":
        raise miss_error(store, key)
    if settings.on_miss == "heuristic":
        entry = _untuned(key, settings, ordinal)
        store.note_missed(Item(entry.name, problem), key.limits)
        return entry, Executable(problem, entry.program, ordinal)
    from tuner import tuning  # a warm start does without the search

    with store.lock(key):
        if cached:  # the search would take it for its answer
            settings = replace(settings, read_only_caches=())
            if store.get(key) == cached:
                store.discard(key)
        # Whoever held the lock may have stored it, which spares this process the start of a worker.
        entry = open_cache(settings).get(key) or tuning.tune_problem(problem, settings, ordinal)
    return load_entry(entry, store, ordinal)


def load_entry(entry: Entry, store: Cache, ordinal: int) -> tuple[Entry, Executable]:
    """Build a cached entry. Native code that is absent or does not load is made again, and stored."""
    problem = entry.key.problem
    if not entry.needs_rebuild:
        try:
            return entry, Executable(problem, entry.program, ordinal)
        except CudaError as error:
            if isinstance(error, MemoryError) or not any(entry.program.binaries):
                raise
    fresh = rebuilt(entry, Planner.for_device(ordinal))
    executable = Executable(problem, fresh.program, ordinal)
    if store.get(entry.key) == entry:  # a search may have stored a better one meanwhile
        store.put(fresh)
    return fresh, executable


def miss_error(store: Cache, key: Key) -> CacheMissError:
    miss = explain_miss(store, key)
    if miss.stale:
        remedy = "tune it again, with `cudnn-tuner tune --stale`"
    elif miss.changed == ("limits",):
        remedy = "use those limits, or tune it with these"
    else:
        remedy = "tune it first, with tuner.tune() or `cudnn-tuner tune`"
    where = f"{describe(key.problem)} on {key.platform.device.name}"
    return CacheMissError(f"{store} holds no plan for {where}: {miss.reason}; {remedy}")


def _untuned(key: Key, settings: Settings, ordinal: int) -> Entry:
    @cache
    def share_bytes() -> int:
        with on_device(ordinal):
            return int(call("cuMemGetInfo")[0] * _WORKSPACE_SHARE)

    if entry := untuned_entry(key.problem, key.limits, Planner.for_device(ordinal), share_bytes):
        return entry
    from tuner import tuning

    return replace(tuning.heuristic_entry(key.problem, settings, ordinal), tuned=False)


def untuned_entry(
    problem: Problem, limits: Limits, planner: Planner, default_workspace_bytes: Callable[[], int]
) -> Entry | None:
    """The heuristics' first choice that is allowed, fits and builds, from what compiles the least.

    None where only a worker can answer: a kernel's shared memory is known only once it is launched.
    """
    from graphs.formulations import formulations

    device_bytes = planner.platform.device.shared_memory_bytes
    if limits.max_shared_memory_bytes is not None and limits.max_shared_memory_bytes < device_bytes:
        return None

    def fits(size_bytes: int) -> bool:
        if limits.max_workspace_bytes is None:
            return size_bytes == 0 or size_bytes <= default_workspace_bytes()
        return size_bytes <= limits.max_workspace_bytes

    chooser = _Chooser(problem, limits, planner, fits)
    offered = sorted(formulations(problem), key=_has_our_kernels)
    for runtime_compiled in (False, True):
        for formulation in offered:
            if program := chooser.program(formulation, runtime_compiled):
                trial = Trial(Candidate(formulation.name, program.configs), Outcome.TIMED, _UNTUNED)
                key = Key(problem, planner.platform, limits)
                return Entry(key, describe(problem), 1, program, trial, trial, tuned=False)
    return None


def _has_our_kernels(formulation: Formulation) -> bool:
    return not all(isinstance(stage, Contraction) for stage in formulation.stages)


class _Chooser:
    def __init__(
        self, problem: Problem, limits: Limits, planner: Planner, fits: Callable[[int], bool]
    ) -> None:
        self._problem, self._limits, self._planner, self._fits = problem, limits, planner, fits
        self._spaces: dict[Problem | Stage, KnobSpace] = {}

    def program(self, formulation: Formulation, runtime_compiled: bool) -> Program | None:
        memory = memory_plan(self._problem, formulation)
        scratch_bytes = memory.scratch_bytes + memory.constant_bytes
        if not self._fits(scratch_bytes):
            return None
        choices = []
        for stage in formulation.stages:
            if (choice := self._choice(stage, scratch_bytes, runtime_compiled)) is None:
                return None
            choices.append(choice)
        configs, binaries = zip(*choices, strict=True)
        return Program(formulation, configs, binaries)

    def _choice(
        self, stage: Stage, scratch_bytes: int, runtime_compiled: bool
    ) -> tuple[EngineConfig, SerializedPlan | None] | None:
        subject = stage.problem if isinstance(stage, Contraction) else stage
        if subject not in self._spaces:
            self._spaces[subject] = stage_space(stage, self._planner)
        space = self._spaces[subject]
        denials = Denials(stage, space, self._planner.platform, self._limits)
        for config in space.heuristics + space.fallbacks:
            if denials.reason(config):
                continue
            if not isinstance(stage, Contraction):
                return config, None  # compiled once the other stages are known to build
            compiles = space.engine(config.engine).runtime_compiled
            if compiles and not runtime_compiled:
                continue
            with suppress(CudaError):
                if self._fits(scratch_bytes + self._planner.screen(stage.problem, config)):
                    plan = self._planner.build(stage.problem, config)
                    return config, SerializedPlan(plan.serialize()) if compiles else None
        return None
