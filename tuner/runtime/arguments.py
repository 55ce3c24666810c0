"""Bringing a call's arrays into one library on one device, and handing the result back in kind."""

import sys
from collections.abc import Mapping
from typing import Any

from tuner.cuda.driver import call, driver, is_capturing, on_device
from tuner.cuda.failures import translating
from tuner.cuda.managed_memory import mapped_address
from tuner.cuda.streams import order
from tuner.cuda.successions import entered
from tuner.errors import InputError
from tuner.graphs.dtypes import checked_dtype, numpy_dtype
from tuner.graphs.tensor import Tensor, packed
from tuner.providers.platform import current_ordinal
from tuner.runtime.allocators import Allocator, note_copy
from tuner.runtime.arrays import (
    Library,
    View,
    cupy_library,
    library_of,
    note_written,
    temporary,
)
from tuner.runtime.dlpack import exportable
from tuner.runtime.holds import Hold

_DLPACK_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged


class Arguments:
    """`arrays` and `views` by name. The first array sets the library, the device and the result's kind.

    The library's current stream is made to wait for the other library's, if that has an array here.
    `allocator` hears of each copy.
    """

    def __init__(
        self, given: Mapping[str, Any], ordinal: int | None = None, allocator: Allocator | None = None
    ) -> None:
        self._given = given
        self._allocator = allocator
        ordinals = {name: own for name, array in given.items() if (own := _checked_ordinal(name, array)) >= 0}
        self._first = next(iter(given.values()))
        self.library: Library = library_of(self._first) or cupy_library()
        leader = next(iter(ordinals), "") if ordinal is None else "the plan"
        if ordinal is None:
            ordinal = ordinals[leader] if ordinals else current_ordinal()
        for name, own in ordinals.items():
            if own != ordinal:
                raise InputError(f"{name} is on GPU {own}, but {leader} is on GPU {ordinal}; move it there")
        self.ordinal = ordinal
        self.uploaded: set[str] = set()
        self._mapped: set[str] = set()  # host arrays that the GPU uses where they lie
        self._other_streams: set[int] = set()
        with on_device(self.ordinal):
            self._succession = entered(self.library.stream(ordinal), ordinal)
            self.arrays = {name: self._adopted(name, array) for name, array in given.items()}
        self.views = {name: self.library.view(name, array) for name, array in self.arrays.items()}

    def check_writable(self, name: str) -> None:
        given, view = self._given[name], self.views[name]
        if _on_host(given) and not given.flags.writeable:
            raise InputError(f"{name} is read-only; pass a writable array")
        if 0 not in view.shape and Tensor(view.shape, tuple(map(abs, view.strides)), view.dtype).overlaps:
            raise InputError(f"{name} has strides {view.strides}, which make its elements overlap")

    def conformed(self, name: str, tensor: Tensor) -> Any:
        """The array itself if it has the tensor's strides, else a copy that has."""
        if tensor.has_strides(self.views[name].strides):
            return self.arrays[name]
        copy = temporary(self.library, tensor, self.ordinal)
        note_copy(self._allocator, f"{name} to strides {tensor.strides}", tensor.size_bytes)
        self.library.copy(copy, self.arrays[name])
        return copy

    def target(self, out: str | None, tensor: Tensor) -> Any:
        """Where to compute the result: in the array named `out` if that has the tensor's strides."""
        if out is None:
            return None
        if tensor.has_strides(self.views[out].strides):
            return self.arrays[out]
        return temporary(self.library, tensor, self.ordinal)

    def delivered(self, result: Any, out: str | None) -> Any:
        """`result` in the array named `out`, or else as the kind of array that came first."""
        if out is not None and result is not self.arrays[out]:
            note_copy(self._allocator, f"the result to {out}", result.nbytes)
            self.library.copy(self.arrays[out], result)
        self.finish()
        if out is None:
            if _on_host(self._first):
                return self._downloaded(result)
            if library_of(self._first) is None and hasattr(self._first, "__array_namespace__"):
                with translating("from_dlpack"):
                    return self._first.__array_namespace__().from_dlpack(exportable(result))
            return result
        if out in self.uploaded:
            self._given[out][...] = self._downloaded(self.arrays[out])
        note_written(self._given[out])
        return self._given[out]

    def finish(self) -> None:
        """After the work is queued: keep the arrays' owners from reading, changing or freeing them early."""
        stream = self.library.stream(self.ordinal)
        if self._succession:
            self._succession.leave()
        for other in self._other_streams:
            order(stream, other)
        # The host, and a library known only through DLPack, have no stream that could wait.
        unordered = self._mapped or any(
            library_of(array) is None and name not in self.uploaded for name, array in self._given.items()
        )
        if unordered and not is_capturing(stream):
            call("cuStreamSynchronize", stream)

    def _adopted(self, name: str, array: Any) -> Any:
        library = library_of(array)
        if _on_host(array):
            return self._from_host(name, array)
        if library is None:
            return self.library.adopt(array)
        view, pointer = library.view(name, array), library.pointer(array)
        if view.ordinal < 0:
            self._mapped.add(name)
        elif library is self.library:
            return array
        if library is not self.library:
            self._follow(name, library.stream(self.ordinal))
        return self._wrapped(name, pointer, view, array)

    def _wrapped(self, name: str, pointer: int, view: View, owner: Any) -> Any:
        if 0 in view.shape:
            return self.library.empty(view.shape, (1,) * len(view.shape), view.dtype, self.ordinal)
        if any(stride < 0 and size > 1 for size, stride in zip(view.shape, view.strides, strict=True)):
            raise InputError(f"{name} has strides {view.strides}, which PyTorch cannot view; pass a copy")
        view = View(view.shape, tuple(map(abs, view.strides)), view.dtype, self.ordinal)
        return self.library.wrap(pointer, view, Hold([owner]))

    def _follow(self, name: str, other: int) -> None:
        stream = self.library.stream(self.ordinal)
        if other == stream or other in self._other_streams:
            return
        ours, theirs = is_capturing(stream), bool(driver().cuStreamIsCapturing(other)[1])
        if theirs and not ours:
            raise InputError(
                f"the current stream of {name}'s library is capturing, but the work would go on the first "
                "array's, which is not; make that stream current in both, or pass arrays of one library"
            )
        if ours == theirs:  # a graph cannot wait for work outside it
            order(other, stream)
            self._other_streams.add(other)

    def _from_host(self, name: str, array: Any) -> Any:
        item_bytes, pointer = array.itemsize, array.__array_interface__["data"][0]
        if array.size and array.dtype.isnative and all(s >= 0 and not s % item_bytes for s in array.strides):
            view = View(array.shape, tuple(s // item_bytes for s in array.strides), array.dtype.name, -1)
            address = mapped_address(pointer, Tensor(*view[:3]).span_bytes)
            if address and not address % item_bytes:
                self._mapped.add(name)
                return self._wrapped(name, address, view, array)
        self._refuse_in_capture(f"{name} is in pageable host memory")
        self.uploaded.add(name)
        note_copy(self._allocator, f"{name} to the device", array.nbytes)
        # CuPy copies it, on our stream, so that its pool orders the memory's reuse after our work.
        with translating("copying to the device"), self._cupy_on_our_stream():
            copy = _upload(array)
        if self.library is cupy_library():
            return copy
        return self._wrapped(name, copy.data.ptr, cupy_library().view(name, copy), copy)

    def _downloaded(self, array: Any) -> Any:
        self._refuse_in_capture("the result would be a new NumPy array")
        note_copy(self._allocator, "the result to the host", array.nbytes)
        if self.library is not cupy_library():
            array = cupy_library().wrap(self.library.pointer(array), self.library.view("", array), array)
        with translating("copying to the host"), self._cupy_on_our_stream():
            return _download(array)

    def _cupy_on_our_stream(self) -> Any:
        return cupy_library().using(self.library.stream(self.ordinal), self.ordinal)

    def _refuse_in_capture(self, reason: str) -> None:
        if is_capturing(self.library.stream(self.ordinal)):
            raise InputError(
                f"{reason}, which a capture cannot record; pass device or pinned arrays, and out="
            )


def usable(view: View) -> Tensor:
    """The view as a Tensor, or a packed one in its place if it runs backwards or repeats elements."""
    tensor = Tensor(view.shape, tuple(map(abs, view.strides)), view.dtype)
    if tensor.overlaps:
        return packed(view.shape, view.dtype)
    return tensor if tensor.has_strides(view.strides) else packed(view.shape, view.dtype, tensor.order)


def _on_host(array: Any) -> bool:
    return "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray)


def _checked_ordinal(name: str, array: Any) -> int:
    """The array's device, or -1 for the host."""
    if _on_host(array):
        checked_dtype(name, array.dtype.name)
        return -1
    if library := library_of(array):
        return library.view(name, array).ordinal
    if not hasattr(array, "__dlpack_device__"):
        raise InputError(f"{name} is a {type(array).__name__}; pass a CuPy, PyTorch, NumPy or DLPack array")
    kind, ordinal = array.__dlpack_device__()
    if kind not in _DLPACK_GPU:
        raise InputError(f"{name} is not on an NVIDIA GPU; move it there, or pass a NumPy array")
    return int(ordinal)


def _upload(array: Any) -> Any:
    """A CuPy copy with the same order of axes, since that decides which engines apply."""
    import numpy

    cupy_library()
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dtype = numpy_dtype(array.dtype.name)
    host = numpy.asarray(array.transpose(axes), dtype, order="C")
    device = sys.modules["cupy"].asarray(host.view(f"uint{8 * dtype.itemsize}"))
    return device.view(dtype).transpose(numpy.argsort(axes).tolist())


def _download(array: Any) -> Any:
    import numpy

    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    host = array.view(f"uint{8 * array.itemsize}").transpose(axes).get()
    return host.view(array.dtype).transpose(numpy.argsort(axes))
