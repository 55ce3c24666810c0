"""Loading cuDNN, its frontend and the libraries that it calls."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tuner.errors import CudaError, OutOfMemoryError, UnavailableError

DOCTOR = "Run `cudnn-tuner doctor` to see what to install."


class UnsupportedError(CudaError):
    """cuDNN declines a graph or a config."""


@cache
def frontend() -> Any:
    """The `cudnn` module, with its backend loaded."""
    try:
        import cudnn
    except ImportError as error:
        raise UnavailableError(f"nvidia-cudnn-frontend does not import ({error}). {DOCTOR}") from error
    backend()
    # cuDNN opens these by name when an engine needs them, and misses copies outside its own folder.
    cublaslt()
    with suppress(UnavailableError):
        _load("nvrtc")
    return cudnn


@cache
def backend() -> ctypes.CDLL:
    """The copy of cuDNN that the frontend loaded, for what only the C interface answers."""
    try:
        return ctypes.CDLL("libcudnn.so.9")
    except OSError as error:
        raise UnavailableError(f"cuDNN 9 is not installed ({error}). {DOCTOR}") from error


@cache
def cublaslt() -> ctypes.CDLL:
    return _load("cublasLt")


def _load(name: str) -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # A system can hold several CUDA majors, and only the one that cuDNN was built for will be called.
    major = backend().cudnnGetCudartVersion() // 1000
    try:
        with suppress(RuntimeError):
            load_nvidia_dynamic_lib(name)
        return ctypes.CDLL(f"lib{name}.so.{major}")
    except OSError as error:
        raise UnavailableError(f"{name} for CUDA {major} is not installed ({error}). {DOCTOR}") from error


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
