"""Streams as the integers that CUDA knows them by, and ordering one after another."""

from typing import Any

from tuner.cuda.driver import driver
from tuner.cuda.events import Event
from tuner.errors import DOCTOR, InputError, UnavailableError

LEGACY = 0
PER_THREAD = 2
_LEGACY_BY_NAME = 1
_LOWEST_ADDRESS = 4096


def resolve_stream(stream: Any, ordinal: int | None = None) -> int:
    """The number of a CuPy or PyTorch stream, an object with `__cuda_stream__`, or an integer.

    With `ordinal`, a stream that says it belongs to another device is refused.
    """
    number, own = stream, -1
    if hasattr(stream, "cuda_stream"):
        number, own = stream.cuda_stream, stream.device_index
    elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
        number, own = stream.ptr, stream.device_id
    elif hasattr(stream, "__cuda_stream__") and not isinstance(stream, type):
        number = stream.__cuda_stream__()[1]
    if type(number) is not int or not (0 <= number <= PER_THREAD or _LOWEST_ADDRESS <= number < 2**64):
        raise InputError(
            "stream must be a CuPy or PyTorch stream, a CUDA stream's address, 0 for the legacy default "
            f"stream or 2 for the per-thread one, not {stream!r}"
        )
    if ordinal is not None and own not in (-1, ordinal):
        raise InputError(
            f"stream is on GPU {own}, but the work is on GPU {ordinal}; pass a stream of that GPU"
        )
    return LEGACY if number == _LEGACY_BY_NAME else number


def order(first: int, then: int) -> None:
    """Make what is queued on `then` from now on wait for what `first` holds now."""
    if first != then:
        Event(first).hold_back(then)


def import_cupy() -> Any:
    driver()
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(f"CuPy does not import ({error}). {DOCTOR}") from error
    return cupy


class _Numbered:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


def cupy_stream(stream: int) -> Any:
    """CuPy's object for a stream, to enter with `with`."""
    cuda = import_cupy().cuda
    if stream in (LEGACY, PER_THREAD):
        return cuda.Stream.ptds if stream else cuda.Stream.null
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(_Numbered(stream))
    return cuda.ExternalStream(stream)
