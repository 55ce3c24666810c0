"""Turning the failures of CuPy, PyTorch and allocators into our exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager

from tuner.cuda.driver import USE_SPAWN
from tuner.errors import CudaError, OutOfMemoryError, TunerError

# Both libraries raise kinds of RuntimeError for what CUDA reports, and DLPack raises BufferError.
FOREIGN = (RuntimeError, MemoryError, BufferError)


def translated(call: str, error: Exception) -> Exception:
    if isinstance(error, TunerError):
        return error
    status = (str(error).strip().splitlines() or [type(error).__name__])[0]
    if "cudaErrorInitializationError" in status:
        status += f" ({USE_SPAWN})"
    exhausted = isinstance(error, MemoryError) or "out of memory" in status.lower()
    return (OutOfMemoryError if exhausted else CudaError)(call, status)


@contextmanager
def translating(call: str) -> Iterator[None]:
    try:
        yield
    except TunerError:
        raise
    except FOREIGN as error:
        raise translated(call, error) from error
