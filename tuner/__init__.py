"""Tuned convolutions and matmuls on NVIDIA GPUs. Only what `__all__` lists, and `tuner.torch`, is public."""

from contextlib import suppress
from importlib import import_module

import lazy_loader

__version__ = "0.1.0"

# optuna imports this at the first search, and Python refuses that once the main thread has returned.
with suppress(RuntimeError):
    import_module("concurrent.futures.thread")

# Each name is imported on first use, so that running a cached plan never loads the search.
_load, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "torch":  # not in `__all__`, where a star import would need PyTorch and then hide it
        return import_module("tuner.torch")
    if name in __all__:
        return _load(name)
    raise AttributeError(f"module 'tuner' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
