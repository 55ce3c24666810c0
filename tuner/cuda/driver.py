"""The few CUDA driver calls that plans need. They spare PyTorch users the import of CuPy."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tuner.errors import DOCTOR, CudaError, InputError, OutOfMemoryError, UnavailableError

SHARE_GPU = "sudo nvidia-smi -c DEFAULT"

# What the driver answers to every call in such a child, even cuInit.
_FORKED = "CUDA_ERROR_NOT_INITIALIZED"
USE_SPAWN = (
    "CUDA does not work in a child forked from a process that has used it; start the child with spawn, "
    'as in multiprocessing.get_context("spawn")'
)


@cache
def driver() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise UnavailableError(f"cuda-bindings does not import ({error}). {DOCTOR}") from error
    try:
        (status,) = bindings.cuInit(0)
    except RuntimeError as error:
        raise UnavailableError(f"No usable GPU: the NVIDIA driver is not installed. {DOCTOR}") from error
    if status.name == _FORKED:
        raise UnavailableError(f"No usable GPU: cuInit gave {status.name}. {USE_SPAWN}. {DOCTOR}")
    if status:
        raise UnavailableError(f"No usable GPU: cuInit gave {status.name}. {DOCTOR}")
    return bindings


def failure(name: str, status: Any) -> CudaError:
    if status.name == _FORKED:
        return CudaError(name, f"{status.name} ({USE_SPAWN})")
    if status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
        advice = "the legacy default stream cannot be used during this capture; use the capturing stream"
        return CudaError(name, f"{status.name} ({advice})")
    return (OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else CudaError)(name, status.name)


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function, and give its one result or a list of them."""
    status, *results = getattr(driver(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


@cache
def device_handle(ordinal: int) -> Any:
    count = call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise InputError(f"there is no GPU {ordinal}; the visible ones are 0 to {count - 1}")
    return call("cuDeviceGet", ordinal)


def device_name(ordinal: int) -> str:
    return call("cuDeviceGetName", 256, device_handle(ordinal)).split(b"\0")[0].decode()


def device_attribute(name: str, ordinal: int) -> int:
    code = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", code, device_handle(ordinal)))


def capability(ordinal: int) -> tuple[int, int]:
    major, minor = (device_attribute(f"COMPUTE_CAPABILITY_{part}", ordinal) for part in ("MAJOR", "MINOR"))
    return major, minor


def compute_mode(ordinal: int) -> str:
    """As nvidia-smi spells it: DEFAULT, EXCLUSIVE_PROCESS or PROHIBITED."""
    mode = driver().CUcomputemode(device_attribute("COMPUTE_MODE", ordinal))
    return str(mode.name).removeprefix("CU_COMPUTEMODE_")


def why_not_shared(ordinal: int) -> str:
    """What keeps a second process off a GPU, with the way out, or "" if nothing is known to."""
    try:
        mode = compute_mode(ordinal)
    except (UnavailableError, CudaError):  # a forked child can search, yet cannot ask the driver
        return ""
    if mode == "DEFAULT":
        return ""
    return (
        f"GPU {ordinal} is in {mode} compute mode, and a search needs several processes on it. "
        f"Set the default mode ({SHARE_GPU}), or tune on another GPU of its kind and import the plans"
    )


@cache
def primary_context(ordinal: int) -> Any:
    """The context that CuPy, PyTorch and cuDNN all use for a device."""
    return call("cuDevicePrimaryCtxRetain", device_handle(ordinal))


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make a device current for the block, and let set-up calls pass while a stream is capturing."""
    call("cuCtxPushCurrent", primary_context(ordinal))
    try:
        with relaxed():
            yield
    finally:
        driver().cuCtxPopCurrent()


@contextmanager
def relaxed() -> Iterator[None]:
    """Let set-up and tear-down calls pass while a stream is capturing, where they would ruin the capture."""
    exchange = driver().cuThreadExchangeStreamCaptureMode
    status, mode = exchange(_relaxed())
    try:
        yield
    finally:
        if not status:
            exchange(mode)


def _relaxed() -> Any:
    return driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def is_capturing(stream: int) -> bool:
    return bool(call("cuStreamIsCapturing", stream))


_idle_streams: defaultdict[int, list[int]] = defaultdict(list)


@contextmanager
def private_stream(ordinal: int) -> Iterator[int]:
    """Borrow a non-blocking stream that nothing else uses meanwhile. Call it with the device current."""
    try:
        stream = _idle_streams[ordinal].pop()
    except IndexError:
        stream = int(call("cuStreamCreate", int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))
    try:
        yield stream
    finally:
        _idle_streams[ordinal].append(stream)


class CapturedGraph:
    """Work captured from a stream, to inspect and replay."""

    handle = _executable = None

    def __init__(self, stream: int, work: Callable[[], object]) -> None:
        self._driver = driver()
        call("cuStreamBeginCapture", stream, _relaxed())
        try:
            work()
        finally:
            status, graph = self._driver.cuStreamEndCapture(stream)
            self.handle = None if status else graph
        if status:
            raise failure("cuStreamEndCapture", status)

    def instantiate(self, stream: int) -> "CapturedGraph":
        """Make it ready to launch, so that the first launch costs what the others do."""
        self._executable = call("cuGraphInstantiate", self.handle, 0)
        call("cuGraphUpload", self._executable, stream)
        return self

    def launch(self, stream: int) -> None:
        (status,) = self._driver.cuGraphLaunch(self._executable, stream)
        if status:
            raise failure("cuGraphLaunch", status)

    def shared_memory_bytes(self) -> int:
        """The most that a block of any kernel uses. cuDNN itself reports this for few engines."""
        return max(_shared_memory_bytes(self.handle), default=0)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.handle is None or finalizing():
            return
        with relaxed():
            # The driver defers both until launches in flight have ended.
            if self._executable is not None:
                self._driver.cuGraphExecDestroy(self._executable)
            self._driver.cuGraphDestroy(self.handle)


def _shared_memory_bytes(graph: Any) -> Iterator[int]:
    kinds = driver().CUgraphNodeType
    static = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    _, count = call("cuGraphGetNodes", graph)
    for node in call("cuGraphGetNodes", graph, count)[0] if count else ():
        kind = call("cuGraphNodeGetType", node)
        if kind == kinds.CU_GRAPH_NODE_TYPE_GRAPH:
            yield from _shared_memory_bytes(call("cuGraphChildGraphNodeGetGraph", node))
        elif kind == kinds.CU_GRAPH_NODE_TYPE_KERNEL:
            launch = call("cuGraphKernelNodeGetParams", node)
            function = launch.func if int(launch.func) else call("cuKernelGetFunction", launch.kern)
            yield launch.sharedMemBytes + call("cuFuncGetAttribute", static, function)
