"""The array libraries whose memory plans use in place: PyTorch and CuPy."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, Protocol

from tuner.cuda.driver import is_capturing
from tuner.cuda.failures import translating
from tuner.cuda.streams import LEGACY, cupy_stream, import_cupy
from tuner.errors import InputError
from tuner.graphs.dtypes import DTYPES, checked_dtype, numpy_dtype
from tuner.graphs.tensor import Shape, Tensor
from tuner.runtime.allocators import Allocator, resolve_allocator
from tuner.runtime.captures import capture_on
from tuner.runtime.dlpack import AsBytes

# What `signature` raises for an array of another kind. ValueError is NumPy's, for bfloat16.
OTHER_KIND = (AttributeError, TypeError, RuntimeError, ValueError)

# A tensor whose storage was freed has its offset for an address. One below this is worth a look by `view`.
SUSPECT_ADDRESS = 1 << 36


class View(NamedTuple):
    """What an array is, before it is known to be a valid Tensor: it may be empty or run backwards."""

    shape: Shape
    strides: Shape
    dtype: str
    ordinal: int


class Library(Hashable, Protocol):
    allocator: Allocator  # the library's own pool

    def signature(self, array: Any) -> Hashable:
        """Quickly: equal for two arrays of this library exactly if their views are."""

    def view(self, name: str, array: Any) -> View: ...

    def pointer(self, array: Any) -> int: ...

    def ordinal(self, array: Any) -> int:
        """Below 0 for an array that is on no GPU."""

    def note_written(self, arrays: Iterable[Any]) -> None:
        """Tell the library that we write these through their addresses, so that autograd can refuse them."""

    def stream(self, ordinal: int) -> int:
        """The caller's current stream."""

    def using(self, stream: int, ordinal: int) -> AbstractContextManager[object]:
        """Make a stream the current one for a block."""

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any: ...

    def maker(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        """The quickest `empty`. Call it with the device current; it raises the library's own errors."""

    def wrap(self, pointer: int, view: View, owner: Any) -> Any:
        """An array over memory that `owner` keeps alive."""

    def copy(self, target: Any, source: Any) -> None: ...

    def zero(self, target: Any) -> None: ...

    def adopt(self, array: Any) -> Any:
        """Another library's device array, without a copy and ordered before the current stream."""


class _Torch:
    def __init__(self) -> None:
        from tuner import torch_compat

        self._torch = torch = sys.modules["torch"]
        self._compat = torch_compat
        self._dtypes = {name: getattr(torch, name) for name in DTYPES}
        self._device = cache(lambda ordinal: torch.device("cuda", ordinal))
        self.pointer = torch.Tensor.data_ptr
        self.ordinal = methodcaller("get_device")
        self.note_written = torch_compat.increment_version  # it passes over inference tensors
        self.stream = torch_compat.current_stream
        self.allocator = resolve_allocator("torch")

    def signature(self, array: Any) -> Hashable:
        if array is None:
            return None
        return array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg()

    def view(self, name: str, array: Any) -> View:
        """A pinned tensor has the ordinal -1."""
        if array.layout != self._torch.strided:
            raise InputError(f"{name} has layout {array.layout}; make it dense with .to_dense()")
        if not array.is_cuda and not (array.is_cpu and array.is_pinned()):
            raise InputError(f"{name} is on {array.device}, not on a GPU; use .cuda() or .pin_memory()")
        if array.is_neg():
            raise InputError(f"{name} is negated lazily, which its memory does not show; use .resolve_neg()")
        dtype = checked_dtype(name, str(array.dtype).removeprefix("torch."))
        view = View(tuple(array.shape), array.stride(), dtype, array.get_device())
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        needed_bytes = (array.storage_offset() + last + 1) * DTYPES[dtype].item_bytes
        if 0 not in view.shape and (held_bytes := array.untyped_storage().nbytes()) < needed_bytes:
            raise InputError(
                f"{name} needs {needed_bytes} bytes, but its storage was resized to {held_bytes}; "
                "give it its memory back first, by unsharding it if FSDP did that"
            )
        return view

    @contextmanager
    def using(self, stream: int, ordinal: int) -> Iterator[None]:
        cuda = self._torch.cuda
        with translating("torch.cuda.stream"):
            own = cuda.default_stream(ordinal) if stream == LEGACY else cuda.ExternalStream(stream, ordinal)
        with cuda.stream(own):
            yield

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any:
        with translating("torch.empty_strided"):
            return self._torch.empty_strided(
                shape, strides, dtype=self._dtypes[dtype], device=self._device(ordinal)
            )

    def maker(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        self._torch.cuda.init()
        shape, strides = tuple(tensor.shape), tuple(tensor.strides)
        return partial(self._compat.empty_strided_cuda, shape, strides, self._dtypes[tensor.dtype])

    def wrap(self, pointer: int, view: View, owner: Any) -> Any:
        size_bytes, _ = _extent(view.shape, view.strides, view.dtype)
        array = self.empty((0,), (1,), view.dtype, view.ordinal)
        with translating("torch.Tensor.set_"):
            storage = self._compat.storage_at(pointer, array.device, size_bytes)
            array.set_(storage, 0, view.shape, view.strides)
        array._owner = owner
        return array

    def copy(self, target: Any, source: Any) -> None:
        with translating("torch.Tensor.copy_"):
            target.detach().copy_(source.detach())

    def zero(self, target: Any) -> None:
        with translating("torch.Tensor.zero_"):
            target.detach().zero_()

    def adopt(self, array: Any) -> Any:
        with translating("torch.from_dlpack"):
            return self._torch.from_dlpack(array)


class _CuPy:
    def __init__(self) -> None:
        self._cupy = import_cupy()
        self._current_stream = self._cupy.cuda.get_current_stream
        self.pointer, self.ordinal = attrgetter("data.ptr"), attrgetter("data.device_id")
        self.allocator = resolve_allocator("cupy")

    def signature(self, array: Any) -> Hashable:
        return None if array is None else (array.shape, array.strides, array.dtype, array.data.device_id)

    def view(self, name: str, array: Any) -> View:
        dtype = checked_dtype(name, array.dtype.name)
        if any(stride % array.itemsize for stride in array.strides):
            raise InputError(f"{name} has byte strides {array.strides}, which are not whole elements")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.shape, strides, dtype, array.device.id)

    def note_written(self, arrays: Iterable[Any]) -> None:
        """CuPy keeps no count."""

    def stream(self, ordinal: int) -> int:
        return self._current_stream(ordinal).ptr

    def using(self, stream: int, ordinal: int) -> AbstractContextManager[object]:
        return cupy_stream(stream)

    def empty(self, shape: Shape, strides: Shape, dtype: str, ordinal: int) -> Any:
        """On the current device."""
        size_bytes, byte_strides = _extent(shape, strides, dtype)
        with translating("cupy.cuda.alloc"):
            memory = self._cupy.cuda.alloc(size_bytes)
        return self._cupy.ndarray(shape, numpy_dtype(dtype), memory, byte_strides)

    def maker(self, tensor: Tensor, ordinal: int) -> Callable[[], Any]:
        shape, dtype = tensor.shape, numpy_dtype(tensor.dtype)
        size_bytes, byte_strides = _extent(shape, tensor.strides, tensor.dtype)
        ndarray, alloc = self._cupy.ndarray, self._cupy.cuda.alloc
        return lambda: ndarray(shape, dtype, alloc(size_bytes), byte_strides)

    def wrap(self, pointer: int, view: View, owner: Any) -> Any:
        size_bytes, byte_strides = _extent(view.shape, view.strides, view.dtype)
        cuda = self._cupy.cuda
        memory = cuda.MemoryPointer(cuda.UnownedMemory(pointer, size_bytes, owner, view.ordinal), 0)
        return self._cupy.ndarray(view.shape, numpy_dtype(view.dtype), memory, byte_strides)

    def copy(self, target: Any, source: Any) -> None:
        with translating("cupy.copyto"):
            self._cupy.copyto(_bits(target), _bits(source))

    def zero(self, target: Any) -> None:
        with translating("cupy.ndarray.fill"):
            _bits(target).fill(0)

    def adopt(self, array: Any) -> Any:
        import ml_dtypes  # noqa: F401 (CuPy knows its dtypes only once it is imported)

        with translating("cupy.from_dlpack"):
            adopted = self._cupy.from_dlpack(export := AsBytes(array))
        return adopted.view(numpy_dtype(export.dtype)) if export.dtype else adopted


def temporary(library: Library, tensor: Tensor, ordinal: int) -> Any:
    """An array for this call alone. In a capture it lasts as long as the graph, which writes to it."""
    stream = library.stream(ordinal)
    if not is_capturing(stream):
        return library.empty(tensor.shape, tensor.strides, tensor.dtype, ordinal)
    block = capture_on(stream).block(library.allocator, tensor.span_bytes, ordinal)
    return library.wrap(block.pointer, View(tensor.shape, tensor.strides, tensor.dtype, ordinal), block)


def note_written(array: Any) -> None:
    """`Library.note_written`, for an array of any kind."""
    if library := library_of(array):
        library.note_written((array,))


def _bits(array: Any) -> Any:
    """Copies of integers keep every bit, and need no bfloat16 support."""
    return array.view(f"uint{8 * array.itemsize}")


@lru_cache(maxsize=4096)
def _extent(shape: Shape, strides: Shape, dtype: str) -> tuple[int, Shape]:
    size_bytes = 0 if 0 in shape else Tensor(shape, strides, dtype).span_bytes
    return size_bytes, tuple([stride * DTYPES[dtype].item_bytes for stride in strides])


@cache
def cupy_library() -> Library:
    return _CuPy()


@cache
def torch_library() -> Library:
    return _Torch()


_libraries: dict[type, Library] = {}


def library_of(array: Any) -> Library | None:
    """An array's library, if it is one of the two. Neither is imported for the question."""
    library = _libraries.get(type(array))
    if library is None:
        if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            library = _libraries[type(array)] = torch_library()
        elif "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
            library = _libraries[type(array)] = cupy_library()
    return library
