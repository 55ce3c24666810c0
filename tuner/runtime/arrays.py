"""The array libraries whose memory plans use in place: PyTorch and CuPy."""

import sys
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

from graphs.tensor import ITEM_BYTES, Shape, Tensor
from tuner.backend.driver import driver
from tuner.backend.library import DOCTOR
from tuner.errors import InputError, OutOfMemoryError, UnavailableError


class View(NamedTuple):
    """What an array is, before it is known to be a valid Tensor: it may be empty or run backwards."""

    shape: Shape
    strides: Shape
    dtype: str
    ordinal: int


class Library(Protocol):
    def signature(self, array: Any) -> Hashable:
        """Quickly: equal for two arrays of this library exactly if their views are."""

    def view(self, name: str, array: Any) -> View: ...

    def pointer(self, array: Any) -> int: ...

    def stream(self, ordinal: int) -> int:
        """The caller's current stream."""

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any: ...

    def copy(self, target: Any, source: Any) -> None: ...

    def zero(self, target: Any) -> None: ...

    def adopt(self, array: Any) -> Any:
        """Another library's device array, without a copy and ordered before the current stream."""


class _Torch:
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {name: getattr(torch, name) for name in ITEM_BYTES}
        self._device = cache(lambda ordinal: torch.device("cuda", ordinal))
        self.pointer = torch.Tensor.data_ptr
        # The public route builds a Stream object, which takes as long as the rest of a call.
        self.stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
        )

    def signature(self, array: Any) -> Hashable:
        return None if array is None else (array.shape, array.stride(), array.dtype, array.get_device())

    def view(self, name: str, array: Any) -> View:
        if not array.is_cuda:
            raise InputError(f"{name} is on {array.device}, not on a GPU; move it there with .cuda()")
        if array.layout != self._torch.strided:
            raise InputError(f"{name} has layout {array.layout}; make it dense with .to_dense()")
        dtype = checked_dtype(name, str(array.dtype).removeprefix("torch."))
        return View(tuple(array.shape), array.stride(), dtype, array.get_device())

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any:
        try:
            return self._torch.empty_strided(
                shape, strides, dtype=self._dtypes[dtype], device=self._device(ordinal)
            )
        except self._torch.OutOfMemoryError as error:
            raise OutOfMemoryError("torch.empty_strided", str(error)) from None

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def zero(self, target: Any) -> None:
        target.detach().zero_()

    def adopt(self, array: Any) -> Any:
        return self._torch.from_dlpack(array)


class _CuPy:
    def __init__(self) -> None:
        driver()
        try:
            import cupy
        except ImportError as error:
            raise UnavailableError(f"CuPy does not import ({error}). {DOCTOR}") from error
        self._cupy = cupy

    def signature(self, array: Any) -> Hashable:
        return None if array is None else (array.shape, array.strides, array.dtype, array.data.device_id)

    def view(self, name: str, array: Any) -> View:
        dtype = checked_dtype(name, array.dtype.name)
        if any(stride % array.itemsize for stride in array.strides):
            raise InputError(f"{name} has byte strides {array.strides}, which are not whole elements")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.shape, strides, dtype, array.device.id)

    def pointer(self, array: Any) -> int:
        return array.data.ptr

    def stream(self, ordinal: int) -> int:
        return self._cupy.cuda.get_current_stream(ordinal).ptr

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any:
        """On the current device."""
        size_bytes, byte_strides = _extent(shape, strides, dtype)
        try:
            memory = self._cupy.cuda.alloc(size_bytes)
        except MemoryError as error:
            raise OutOfMemoryError("cupy.cuda.alloc", str(error)) from None
        return self._cupy.ndarray(shape, numpy_dtype(dtype), memory, byte_strides)

    def copy(self, target: Any, source: Any) -> None:
        self._cupy.copyto(_bits(target), _bits(source))

    def zero(self, target: Any) -> None:
        _bits(target).fill(0)

    def adopt(self, array: Any) -> Any:
        numpy_dtype("bfloat16")  # CuPy knows it only once ml_dtypes is imported
        return self._cupy.from_dlpack(array)


def _bits(array: Any) -> Any:
    """Copies of integers keep every bit, and need no bfloat16 support."""
    return array.view(f"uint{8 * array.itemsize}")


@lru_cache(maxsize=4096)
def _extent(shape: Shape, strides: Shape, dtype: str) -> tuple[int, Shape]:
    size_bytes = 0 if 0 in shape else Tensor(shape, strides, dtype).span_bytes
    return size_bytes, tuple([stride * ITEM_BYTES[dtype] for stride in strides])


def checked_dtype(name: str, dtype: str) -> str:
    if dtype not in ITEM_BYTES:
        raise InputError(f"{name} has dtype {dtype}; convert it to one of {', '.join(ITEM_BYTES)}")
    return dtype


@cache
def numpy_dtype(name: str) -> Any:
    import ml_dtypes
    import numpy

    return numpy.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


@cache
def cupy_library() -> Library:
    return _CuPy()


@cache
def _torch_library() -> Library:
    return _Torch()


_libraries: dict[type, Library] = {}


def library_of(array: Any) -> Library | None:
    """An array's library, if it is one of the two. Neither is imported for the question."""
    library = _libraries.get(type(array))
    if library is None:
        if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            library = _libraries[type(array)] = _torch_library()
        elif "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
            library = _libraries[type(array)] = cupy_library()
    return library
