"""Keeping the memory of arrays whose addresses are used after a call has returned."""

import sys
from collections.abc import Callable, Iterable
from operator import call
from typing import Any


class Hold:
    """A CuPy or NumPy array keeps its memory for life, but a PyTorch tensor does not.

    `.data =`, `set_` and `Module.to` give a tensor another storage, so the storage is held too. Resizing a
    storage frees its memory whoever holds it, so ask `moved` before relying on an address.
    """

    def __init__(self, arrays: Iterable[Any]) -> None:
        self._arrays = list(arrays)
        self._probes: list[Callable[[], int]] = []
        tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
        for array in self._arrays:
            if isinstance(owner := _owner(array), Hold):
                self._probes += owner._probes
            elif isinstance(array, tensor_type):
                self._probes += array.data_ptr, array.untyped_storage().nbytes  # which holds the storage
        self._seen = list(map(call, self._probes))

    def moved(self) -> bool:
        """Whether any array now has other memory, or less or more of it."""
        return list(map(call, self._probes)) != self._seen


def _owner(array: Any) -> object:
    """What `Library.wrap` was given, if that made the array."""
    cupy_type: Any = getattr(sys.modules.get("cupy"), "ndarray", ())
    if isinstance(array, cupy_type):
        array = array.data.mem
    return getattr(array, "_owner", None)
