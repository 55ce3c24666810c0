"""Loading and launching our own compiled kernels."""

import ctypes
from collections import defaultdict
from functools import lru_cache
from typing import Any

from tuner.cuda.driver import call, driver, failure, on_device
from tuner.program import CompiledKernel

KEPT_MODULES = 256  # the latest stay loaded for the next plan that needs them
UNLOADED_TOGETHER = 64  # each unloading waits for the whole device

_DEFAULT_SHARED_MEMORY_BYTES = 48 * 1024

_dropped: defaultdict[int, list[Any]] = defaultdict(list)  # for each device, modules that nothing holds


class _Module:
    """One kernel's code on a device. Work may still be running it when it is dropped."""

    _handle = None

    def __init__(self, code: bytes, name: str, shared_memory_bytes: int, ordinal: int) -> None:
        self._ordinal = ordinal
        with on_device(ordinal):
            self._handle = call("cuModuleLoadData", code)
            self.function = call("cuModuleGetFunction", self._handle, name.encode())
            if shared_memory_bytes > _DEFAULT_SHARED_MEMORY_BYTES:
                limit = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", self.function, limit, shared_memory_bytes)

    def __del__(self, dropped: defaultdict[int, list[Any]] = _dropped) -> None:
        if self._handle is not None:
            dropped[self._ordinal].append(self._handle)


_module = lru_cache(maxsize=KEPT_MODULES)(_Module)


def unload_modules() -> int:
    """Unload the dropped modules of each device where enough have gathered, and give how many.

    That synchronises the device, so call it only where no stream is capturing.
    """
    count = 0
    for ordinal in list(_dropped):
        if len(_dropped[ordinal]) >= UNLOADED_TOGETHER:
            handles = tuple(_dropped.pop(ordinal, ()))
            with on_device(ordinal):
                call("cuCtxSynchronize")
                for handle in handles:
                    call("cuModuleUnload", handle)
            count += len(handles)
    return count


class LoadedKernel:
    """A kernel whose arguments are `count` pointers. One thread launches it at a time.

    Whoever keeps a CUDA graph that launches it must keep it too.
    """

    workspace_bytes = 0

    def __init__(self, kernel: CompiledKernel, count: int, ordinal: int) -> None:
        self._module = _module(kernel.code, kernel.name, kernel.shared_memory_bytes, ordinal)
        self._shape = (self._module.function, *kernel.grid, *kernel.block, kernel.shared_memory_bytes)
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
