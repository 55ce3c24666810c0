"""Loading and launching our own compiled kernels."""

import ctypes
from functools import cache
from typing import Any

from tuner.backend.driver import call, driver, failure, on_device
from tuner.program import CompiledKernel

_DEFAULT_SHARED_MEMORY_BYTES = 48 * 1024


@cache
def _function(code: bytes, name: str, shared_memory_bytes: int, ordinal: int) -> Any:
    """Modules stay loaded, since a graph that a user captured may still launch them."""
    with on_device(ordinal):
        function = call("cuModuleGetFunction", call("cuModuleLoadData", code), name.encode())
        if shared_memory_bytes > _DEFAULT_SHARED_MEMORY_BYTES:
            limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, limit, shared_memory_bytes)
    return function


class LoadedKernel:
    """A kernel whose arguments are `count` pointers. One thread launches it at a time."""

    workspace_bytes = 0

    def __init__(self, kernel: CompiledKernel, count: int, ordinal: int) -> None:
        function = _function(kernel.code, kernel.name, kernel.shared_memory_bytes, ordinal)
        self._shape = (function, *kernel.grid, *kernel.block, kernel.shared_memory_bytes)
        self._values = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self._values)
        self._arguments = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._address = ctypes.addressof(self._arguments)
        self._launch = driver().cuLaunchKernel

    def launch(self, pointers: list[Any], stream: int) -> None:
        self._values[:] = pointers
        (status,) = self._launch(*self._shape, stream, self._address, 0)
        if status:
            raise failure("cuLaunchKernel", status)
