"""Tuned convolutions and matmuls on NVIDIA GPUs. Only what `__all__` lists, and `tuner.torch`, is public."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from tuner.graphs.builder import Graph
    from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
    from tuner.knob_spaces.space import KnobSpace
    from tuner.knob_spaces.trials import Candidate, Outcome, Trial
    from tuner.model.benchmark import Benchmark
    from tuner.model.model import Model
    from tuner.model.run import Run
    from tuner.result import TuneResult
    from tuner.runtime.allocators import Allocator, TrackingAllocator
    from tuner.runtime.functions import conv, conv_dgrad, conv_transpose, conv_wgrad, matmul
    from tuner.runtime.oneshot import set_allocator
    from tuner.runtime.plan import BoundPlan, Plan, load
    from tuner.settings import configure
    from tuner.tuning.searches import tune
    from tuner.tuning.spaces import knob_space

__version__ = "0.1.0"

# optuna imports this at the first search, and Python refuses that once the main thread has returned.
with suppress(RuntimeError):
    import_module("concurrent.futures.thread")

__all__ = [
    "Allocator",
    "Benchmark",
    "BoundPlan",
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
    "Model",
    "NoCandidateError",
    "OutOfMemoryError",
    "Outcome",
    "Plan",
    "Run",
    "TrackingAllocator",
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
    "set_allocator",
    "tune",
]

# Searched in order on first use, so that running a cached plan never loads the search.
_MODULES = (
    "tuner.errors",
    "tuner.settings",
    "tuner.graphs.builder",
    "tuner.knob_spaces.engines",
    "tuner.knob_spaces.space",
    "tuner.knob_spaces.trials",
    "tuner.runtime.allocators",
    "tuner.runtime.oneshot",
    "tuner.runtime.functions",
    "tuner.runtime.plan",
    "tuner.model.model",
    "tuner.tuning.spaces",
    "tuner.result",
    "tuner.tuning.searches",
)


def __getattr__(name: str) -> Any:
    if name == "torch":  # not in `__all__`, where a star import would need PyTorch and then hide it
        return import_module("tuner.torch")
    if name in __all__:
        for module in map(import_module, _MODULES):
            if hasattr(module, name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
