"""Bringing a call's arrays into one library on one device, and handing the result back in kind."""

import sys
from collections.abc import Mapping
from typing import Any

from graphs.tensor import Tensor, packed
from tuner.backend.driver import call, on_device
from tuner.backend.platform import current_ordinal
from tuner.errors import InputError
from tuner.runtime.arrays import Library, View, checked_dtype, cupy_library, library_of, numpy_dtype

_DLPACK_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged


class Arguments:
    """`arrays` and `views` by name. The first array sets the library, the device and the result's kind."""

    def __init__(self, given: Mapping[str, Any], ordinal: int | None = None) -> None:
        self._given = given
        for name, array in given.items():
            _check(name, array)
        self._first = next(iter(given.values()))
        self.library: Library = library_of(self._first) or cupy_library()
        ordinals = {name: _ordinal(array) for name, array in given.items() if not _on_host(array)}
        leader = next(iter(ordinals), "") if ordinal is None else "the plan"
        if ordinal is None:
            ordinal = ordinals[leader] if ordinals else current_ordinal()
        for name, own in ordinals.items():
            if own != ordinal:
                raise InputError(f"{name} is on GPU {own}, but {leader} is on GPU {ordinal}; move it there")
        self.ordinal = ordinal
        with on_device(self.ordinal):
            self.arrays = {name: self._adopted(array) for name, array in given.items()}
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
        copy = self.library.empty(tensor.shape, tensor.strides, tensor.dtype, self.ordinal)
        self.library.copy(copy, self.arrays[name])
        return copy

    def delivered(self, result: Any, out: str | None) -> Any:
        """`result` in the array named `out`, or else as the kind of array that came first."""
        if out is None:
            if _on_host(self._first):
                return _download(result)
            if library_of(self._first) is None and hasattr(self._first, "__array_namespace__"):
                return self._first.__array_namespace__().from_dlpack(result)
            return result
        given = self._given[out]
        if result is not self.arrays[out]:
            self.library.copy(self.arrays[out], result)
        if _on_host(given):
            given[...] = _download(cupy_library().adopt(self.arrays[out]))
        elif given is not self.arrays[out]:
            # The array's owner knows nothing of our stream, so the result must be there on return.
            call("cuStreamSynchronize", self.library.stream(self.ordinal))
        return given

    def _adopted(self, array: Any) -> Any:
        if _on_host(array):
            array = _upload(array)
        if library_of(array) is self.library:
            return array
        return self.library.adopt(array.detach() if hasattr(array, "detach") else array)


def usable(view: View) -> Tensor:
    """The view as a Tensor, or a packed one in its place if it runs backwards or repeats elements."""
    tensor = Tensor(view.shape, tuple(map(abs, view.strides)), view.dtype)
    if tensor.overlaps:
        return packed(view.shape, view.dtype)
    return tensor if tensor.has_strides(view.strides) else packed(view.shape, view.dtype, tensor.order)


def _on_host(array: Any) -> bool:
    return "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray)


def _check(name: str, array: Any) -> None:
    if _on_host(array):
        checked_dtype(name, array.dtype.name)
    elif library := library_of(array):
        library.view(name, array)
    elif not hasattr(array, "__dlpack_device__"):
        raise InputError(f"{name} is a {type(array).__name__}; pass a CuPy, PyTorch, NumPy or DLPack array")
    elif array.__dlpack_device__()[0] not in _DLPACK_GPU:
        raise InputError(f"{name} is not on an NVIDIA GPU; move it there, or pass a NumPy array")


def _ordinal(array: Any) -> int:
    library = library_of(array)
    return library.view("", array).ordinal if library else int(array.__dlpack_device__()[1])


def _upload(array: Any) -> Any:
    """A CuPy copy with the same order of axes, since that decides which engines apply."""
    import numpy

    cupy_library()
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dtype = numpy_dtype(array.dtype.name)
    host = numpy.asarray(array.transpose(order), dtype, order="C")
    device = sys.modules["cupy"].asarray(host.view(f"uint{8 * dtype.itemsize}"))
    return device.view(dtype).transpose(numpy.argsort(order).tolist())


def _download(array: Any) -> Any:
    import numpy

    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    host = array.view(f"uint{8 * array.itemsize}").transpose(order).get()
    return host.view(array.dtype).transpose(numpy.argsort(order))
