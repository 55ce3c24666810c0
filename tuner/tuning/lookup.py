"""Finding the winner for a problem: in the cache, or as `on_miss` says."""

import warnings
from collections.abc import Container
from functools import cache, partial

from msgspec.structs import replace

from tuner.cache import Cache, Entry, Key, explain_miss, open_cache
from tuner.cuda.driver import call, on_device
from tuner.errors import CacheMissError, CacheWarning, CudaError, NoCandidateError
from tuner.execution.executable import Executable
from tuner.execution.rebuilding import rebuilt
from tuner.execution.stand_ins import stand_in, why_withheld
from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import WORKSPACE_SHARE
from tuner.knob_spaces.trials import Candidate
from tuner.providers.platform import live_platform
from tuner.providers.registry import Providers
from tuner.settings import Settings


def find(problem: AnyProblem, settings: Settings, ordinal: int) -> tuple[Entry, Executable]:
    """The entry's `tuned` is False where `on_miss="heuristic"` chose it."""
    store, key = open_cache(settings), Key(problem, live_platform(ordinal), settings.limits)
    if cached := store.get(key):
        try:
            return load_entry(cached, settings, ordinal)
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
        entry, executable = _untuned(key, settings, ordinal)
        store.note_missed(Item(entry.name, problem), key.limits)
        return entry, executable
    from tuner.tuning import live, searches  # a warm start does without the search

    with live.claimed(store, key, settings):
        if cached:  # the search would take it for its answer
            settings = replace(settings, read_only_caches=())
            if store.get(key) == cached:
                store.discard(key)
        # Whoever held the lock may have stored it, which spares this process the start of a worker.
        entry = open_cache(settings).get(key) or searches.tune_problem(problem, settings, ordinal)
    return load_entry(entry, settings, ordinal)


def load_entry(entry: Entry, settings: Settings, ordinal: int) -> tuple[Entry, Executable]:
    """Build a cached entry. Native code that is absent or does not load is made again, and stored."""
    problem, store = entry.key.problem, open_cache(settings)
    if reason := why_withheld(entry, Providers.for_device(ordinal)):
        settings = replace(settings, limits=entry.key.limits)
        return stand_in(entry, reason, store, ordinal, partial(_untuned, entry.key, settings, ordinal))
    if not entry.needs_rebuild:
        try:
            return entry, Executable(problem, entry.program, ordinal)
        except CudaError as error:
            if isinstance(error, MemoryError) or not any(entry.program.binaries):
                raise
    fresh = rebuilt(entry, Providers.for_device(ordinal))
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


def _untuned(
    key: Key, settings: Settings, ordinal: int, inaccurate: Container[Candidate] = ()
) -> tuple[Entry, Executable]:
    from tuner.execution.untuned import untuned_choice  # a warm start does without it

    @cache
    def share_bytes() -> int:
        with on_device(ordinal):
            return int(call("cuMemGetInfo")[0] * WORKSPACE_SHARE)

    providers = Providers.for_device(ordinal)
    choice = untuned_choice(key.problem, key.limits, providers, share_bytes)
    if choice and choice.entry.winner.candidate not in inaccurate:
        return choice.entry, Executable(key.problem, choice.entry.program, ordinal, choice.stages(providers))
    from tuner.tuning import searches

    entry = replace(searches.heuristic_entry(key.problem, settings, ordinal), tuned=False)
    return entry, Executable(key.problem, entry.program, ordinal)
