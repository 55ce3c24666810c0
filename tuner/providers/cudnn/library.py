"""Loading cuDNN, its frontend and the libraries that it calls."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from tuner.cuda.loader import load_beside, loaded_file
from tuner.errors import DOCTOR, CudaError, OutOfMemoryError, UnavailableError, UnsupportedError

_CUDNN, _GRAPH = "libcudnn.so.9", "libcudnn_graph.so.9"


class Loaded(Struct, frozen=True):
    """The libraries that decide what a plan computes. A size tells a file from one that replaced it."""

    cudnn_version: int
    files: dict[str, tuple[str, int]]  # by name, in the order of loading: the path, and the size in bytes


_loaded: Loaded | None = None


@cache
def frontend() -> Any:
    """The `cudnn` module, with every library loaded that it or cuDNN would open by name."""
    global _loaded
    try:
        import cudnn
    except (ImportError, OSError) as error:
        raise UnavailableError(f"nvidia-cudnn-frontend does not import ({error}). {DOCTOR}") from error
    # The frontend opens a copy by path even where PyTorch has loaded another, and two copies do not mix.
    cudnn._pybind_module._set_dlhandle_cudnn(backend()._handle)
    version, major = backend().cudnnGetVersion(), cuda_major()
    names = [_CUDNN, _GRAPH]
    try:
        names += load_beside(_GRAPH, "libcudnn_engines_*.so.9", "libcudnn_heuristic.so.9")
    except OSError as error:
        raise UnavailableError(f"A part of cuDNN does not load ({error}). {DOCTOR}") from error
    # pip puts these where the loader does not look.
    names += [cublaslt()._name, cuda_library("cudart", major)._name]
    with suppress(UnavailableError, OSError):  # precompiled engines do without it
        names.append(nvrtc := cuda_library("nvrtc", major)._name)
        names += load_beside(nvrtc, f"libnvrtc-builtins.so.{nvrtc_version(major)}")
    # Or the frontend takes the oldest runtime that it finds, such as a system's CUDA 12.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{major}")
    paths = {name: path for name in names if (path := loaded_file(name))}
    _loaded = Loaded(version, {name: (str(path), _size_bytes(path)) for name, path in paths.items()})
    return cudnn


@cache
def backend() -> ctypes.CDLL:
    """The first copy of cuDNN that this process loaded: PyTorch's, or else the frontend's."""
    try:
        return ctypes.CDLL(_CUDNN)
    except OSError as error:
        raise UnavailableError(f"cuDNN 9 is not installed ({error}). {DOCTOR}") from error


def cuda_major() -> int:
    """A system can hold several CUDA majors, and only the one that cuDNN was built for will be called."""
    return int(backend().cudnnGetCudartVersion()) // 1000


@cache
def cublaslt() -> ctypes.CDLL:
    return cuda_library("cublasLt", cuda_major())


def cuda_library(name: str, major: int) -> ctypes.CDLL:
    try:
        with suppress(RuntimeError, ImportError):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            load_nvidia_dynamic_lib(name)
        return ctypes.CDLL(f"lib{name}.so.{major}")
    except OSError as error:
        raise UnavailableError(f"{name} for CUDA {major} is not installed ({error}). {DOCTOR}") from error


def nvrtc_version(major: int) -> str:
    first, second = ctypes.c_int(), ctypes.c_int()
    cuda_library("nvrtc", major).nvrtcVersion(ctypes.byref(first), ctypes.byref(second))
    return f"{first.value}.{second.value}"


def dotted(version: int) -> str:
    """A version number of cuDNN or cuBLASLt as it is written."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def loaded() -> Loaded | None:
    """None until this process has needed the libraries."""
    return _loaded


def adopt(callers: Loaded) -> None:
    """Load the libraries of the process that started this one, before anything else picks its own."""
    try:
        for path, _ in callers.files.values():
            ctypes.CDLL(path)
    except OSError as error:
        raise _differs(str(error)) from error
    frontend()
    assert _loaded is not None
    if _loaded.cudnn_version != callers.cudnn_version:
        ours, theirs = dotted(_loaded.cudnn_version), dotted(callers.cudnn_version)
        raise _differs(f"it has cuDNN {ours}, and its caller {theirs}")
    for name, (path, size_bytes) in callers.files.items():
        own_path, own_size_bytes = _loaded.files.get(name, ("missing", 0))
        if os.path.realpath(own_path) != os.path.realpath(path):
            raise _differs(f"its {name} is {own_path}, and its caller's {path}")
        if own_size_bytes != size_bytes:
            raise _differs(f"{path} has changed since its caller loaded it")


def _differs(difference: str) -> UnavailableError:
    return UnavailableError(
        f"The worker process cannot use its caller's libraries: {difference}. A plan must be verified on the "
        "libraries that run it. Start the program again if they were upgraded, and check LD_PRELOAD."
    )


def _size_bytes(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # uninstalled since it was loaded, which only a worker minds
        return 0


def translated(call: str, error: Exception) -> CudaError:
    """One of our exceptions for one of the frontend's."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    status = next((line for line in lines if "CUDNN_STATUS" in line), lines[0])[:300]
    if "ALLOC" in status and "FAILED" in status:
        return OutOfMemoryError(call, status)
    if isinstance(error, frontend().cudnnGraphNotSupportedError) or "NOT_SUPPORTED" in status:
        return UnsupportedError(call, status)
    return CudaError(call, status)


@contextmanager
def calling(call: str) -> Iterator[None]:
    """Translate what the frontend raises inside the block."""
    errors = (RuntimeError, ValueError, frontend().cudnnGraphNotSupportedError)
    try:
        yield
    except errors as error:
        raise (error if isinstance(error, CudaError) else translated(call, error)) from None
