"""A scale that is given as a number goes into device memory, so that its value is no part of the problem."""

import struct
from functools import lru_cache
from math import isfinite
from numbers import Real
from threading import get_ident
from typing import Any

from tuner.cuda.driver import call, driver, on_device
from tuner.errors import InputError
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.tensor import packed
from tuner.runtime.arrays import Library, library_of, temporary

_NUMBER = packed((1,), "float32")


def scale_array(name: str, scale: Any, first: Any) -> Any:
    """`scale` itself if it is an array. A number goes where the call's `first` array is."""
    if library_of(scale):
        return scale
    if isinstance(scale, bool | list | tuple | str | None):
        raise InputError(f"{name} must be a number or an array, not {scale!r:.60}; put several in a tuple")
    if not isinstance(scale, float | Real):
        return scale
    value = float(scale)
    if not isfinite(value) or abs(value) > DTYPES[_NUMBER.dtype].largest:
        raise InputError(f"{name} must be finite in {_NUMBER.dtype}, not {scale!r}")
    library = library_of(first)
    if library is None or (ordinal := library.ordinal(first)) < 0:
        import numpy

        return numpy.full(_NUMBER.shape, value, _NUMBER.dtype)
    stream = library.stream(ordinal)
    failed, capturing = driver().cuStreamIsCapturing(stream)  # it fails in a thread with no context
    if failed or capturing:  # a graph writes its own copy, and keeps it
        return _filled(library, ordinal, stream, value)
    return _kept(library, ordinal, stream, value, get_ident())


@lru_cache(maxsize=1024)
def _kept(library: Library, ordinal: int, stream: int, value: float, thread: int) -> Any:
    """Only one stream uses it, so it is written before any use. The per-thread streams share a handle."""
    return _filled(library, ordinal, stream, value)


def _filled(library: Library, ordinal: int, stream: int, value: float) -> Any:
    (bits,) = struct.unpack("I", struct.pack("f", value))
    with on_device(ordinal):
        array = temporary(library, _NUMBER, ordinal)
        call("cuMemsetD32Async", library.pointer(array), bits, 1, stream)
    return array
