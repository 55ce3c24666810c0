"""Finding the winner for a problem: in the cache, or as `on_miss` says."""

import warnings

from graphs.describe import describe
from graphs.problem import Problem
from tuner.backend.platform import live_platform
from tuner.cache import Cache, Entry, Key
from tuner.errors import CacheMissError, CacheWarning, CudaError
from tuner.runtime.executable import Executable
from tuner.settings import Settings


def find(problem: Problem, settings: Settings, ordinal: int) -> tuple[Entry, Executable]:
    key = Key(problem, live_platform(ordinal), settings.limits)
    if entry := Cache(settings.cache).get(key):
        try:
            return entry, Executable(problem, entry.program, ordinal)
        except MemoryError:
            raise
        except CudaError as error:
            message = f"the cached plan for {describe(problem)} does not build, so it is a miss: {error}"
            warnings.warn(message, CacheWarning, stacklevel=2)
    if settings.on_miss == "error":
        raise CacheMissError(
            f"{settings.cache} holds no plan for {describe(problem)} on {key.platform.device.name} "
            "with these limits and libraries; tune it first, with tuner.tune() or `cudnn-tuner tune`"
        )
    from tuner import tuning  # a warm start does without the search

    search = tuning.tune_problem if settings.on_miss == "tune" else tuning.heuristic_entry
    entry = search(problem, settings, ordinal)
    return entry, Executable(problem, entry.program, ordinal)
