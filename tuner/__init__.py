"""Tuned convolutions and matmuls on NVIDIA GPUs. What `__all__` lists is public, and nothing else is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphs.builder import Graph
    from knob_spaces.engines import Engine, EngineConfig, Knob
    from knob_spaces.space import KnobSpace
    from knob_spaces.trials import Candidate, Outcome, Trial
    from tuner.errors import (
        CacheMissError,
        CacheWarning,
        CudaError,
        InputError,
        NoCandidateError,
        OutOfMemoryError,
        TunerError,
        UnavailableError,
        WorkerError,
    )
    from tuner.result import TuneResult
    from tuner.runtime.functions import conv, conv_dgrad, conv_transpose, conv_wgrad, matmul
    from tuner.runtime.plan import Plan, load
    from tuner.settings import configure
    from tuner.spaces import knob_space
    from tuner.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "CacheMissError",
    "CacheWarning",
    "Candidate",
    "CudaError",
    "Engine",
    "EngineConfig",
    "Graph",
    "InputError",
    "Knob",
    "KnobSpace",
    "NoCandidateError",
    "OutOfMemoryError",
    "Outcome",
    "Plan",
    "Trial",
    "TuneResult",
    "TunerError",
    "UnavailableError",
    "WorkerError",
    "configure",
    "conv",
    "conv_dgrad",
    "conv_transpose",
    "conv_wgrad",
    "knob_space",
    "load",
    "matmul",
    "tune",
]

# Searched in order on first use, so that running a cached plan never loads the search.
_MODULES = (
    "tuner.errors",
    "tuner.settings",
    "graphs.builder",
    "knob_spaces.engines",
    "knob_spaces.space",
    "knob_spaces.trials",
    "tuner.runtime.functions",
    "tuner.runtime.plan",
    "tuner.spaces",
    "tuner.result",
    "tuner.tuning",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in map(import_module, _MODULES):
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
