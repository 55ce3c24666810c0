"""Loading and launching our own compiled kernels."""

import ctypes
from collections import defaultdict
from functools import lru_cache
from typing import Any

from tuner.cuda.driver import call, driver, failure, on_device
from tuner.errors import CudaError
from tuner.program import Binary, CompiledKernel, KernelSequence

KEPT_MODULES = 256  # the latest stay loaded for the next plan that needs them
UNLOADED_TOGETHER = 64  # each unloading waits for the whole device

_DEFAULT_SHARED_MEMORY_BYTES = 48 * 1024
_FIRST_DRIVER_WITH_DEPENDENT_EDGES = 12030  # in graphs, and any launch may be captured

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
        self._values: Any = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self._values)
        self._arguments = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self._address = ctypes.addressof(self._arguments)
        self._launch = driver().cuLaunchKernel

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: object = None) -> None:
        self._values[:] = pointers
        (status,) = self._launch(*self._shape, stream, self._address, 0)
        if status:
            raise failure("cuLaunchKernel", status)


class _DependentKernel(LoadedKernel):
    """A programmatic dependent launch."""

    def __init__(self, kernel: CompiledKernel, count: int, ordinal: int) -> None:
        super().__init__(kernel, count, ordinal)
        attribute = driver().CUlaunchAttribute()
        attribute.id = driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        self._config = config = driver().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = kernel.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.block
        config.sharedMemBytes, config.attrs, config.numAttrs = kernel.shared_memory_bytes, [attribute], 1
        self._launch, self._stream = driver().cuLaunchKernelEx, 0

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: object = None) -> None:
        self._values[:] = pointers
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = self._launch(self._config, self._module.function, self._address, 0)
        if status:
            raise failure("cuLaunchKernelEx", status)


def load_kernel(kernel: CompiledKernel, count: int, ordinal: int) -> LoadedKernel:
    is_dependent = kernel.dependent and call("cuDriverGetVersion") >= _FIRST_DRIVER_WITH_DEPENDENT_EDGES
    return (_DependentKernel if is_dependent else LoadedKernel)(kernel, count, ordinal)


class LoadedSequence:
    def __init__(self, sequence: KernelSequence, ordinal: int) -> None:
        self.workspace_bytes = sequence.workspace_bytes
        self._steps = [
            (load_kernel(each.kernel, len(each.arguments), ordinal), each.arguments)
            for each in sequence.launches
        ]

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: object = None) -> None:
        bases = [*pointers, workspace, 0]  # WORKSPACE and NULL count from the end
        for kernel, arguments in self._steps:
            kernel.launch([bases[each.base] + each.offset_bytes for each in arguments], 0, stream)


def load_cubin(binary: Binary, count: int, ordinal: int) -> LoadedKernel | LoadedSequence:
    """For a stage with `count` refs."""
    if isinstance(binary, KernelSequence):
        return LoadedSequence(binary, ordinal)
    if isinstance(binary, CompiledKernel):
        return load_kernel(binary, count, ordinal)
    raise CudaError("loading a kernel", "its stored code is not a cubin")
