"""Arrays in host memory, as NumPy sees them."""

import sys
from typing import Any

import numpy as np

from tuner.cuda.driver import call, is_capturing, on_device
from tuner.cuda.failures import translating
from tuner.cuda.streams import import_cupy
from tuner.errors import InputError
from tuner.graphs.dtypes import checked_dtype, numpy_dtype
from tuner.graphs.tensor import Tensor, packed
from tuner.runtime.arguments import Arguments


def host_view(name: str, array: Any) -> np.ndarray | None:
    """A NumPy array, or a view of a PyTorch tensor on the CPU; None for anything else."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())  # read-only, as it is
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor) and array.is_cpu and array.layout == torch.strided:
        dtype = numpy_dtype(checked_dtype(name, str(array.dtype).removeprefix("torch.")))
        return array.detach().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
    return None


def check_array(name: str, shape: tuple[int, ...], dtype: str, tensor: Tensor) -> None:
    if shape != tensor.shape:
        raise InputError(f"{name} has shape {shape}, but the model needs {tensor.shape}")
    if dtype != tensor.dtype:
        raise InputError(f"{name} has dtype {dtype}, but the model needs {tensor.dtype}; convert it")


def lies_as(array: np.ndarray, tensor: Tensor) -> bool:
    """Whether the array's bytes are those of the dense tensor, in order."""
    return array.dtype.isnative and array.transpose(tensor.order).flags.c_contiguous


def host_empty(tensor: Tensor, pinned: bool = False) -> np.ndarray:
    if pinned:
        with translating("cupy.cuda.alloc_pinned_memory"):
            memory = import_cupy().cuda.alloc_pinned_memory(tensor.size_bytes)
    else:
        memory = np.empty(tensor.size_bytes, np.uint8)
    strides = [stride * tensor.item_bytes for stride in tensor.strides]
    return np.ndarray(tensor.shape, numpy_dtype(tensor.dtype), memory, strides=strides)


def host_copy(name: str, array: Any, tensor: Tensor) -> np.ndarray:
    """A row-major copy of an array from the host or any device, after its library's queued work."""
    tensor = packed(tensor.shape, tensor.dtype)
    copy = host_empty(tensor)
    if (view := host_view(name, array)) is not None:
        check_array(name, view.shape, view.dtype.name, tensor)
        copy[...] = view
        return copy
    arguments = Arguments({name: array})
    check_array(name, arguments.views[name].shape, arguments.views[name].dtype, tensor)
    with on_device(arguments.ordinal):
        stream = arguments.library.stream(arguments.ordinal)
        if is_capturing(stream):
            raise InputError(f"{name} cannot be read during a capture; set constants before it begins")
        source = arguments.conformed(name, tensor)
        call("cuMemcpyAsync", copy.ctypes.data, arguments.library.pointer(source), tensor.size_bytes, stream)
        call("cuStreamSynchronize", stream)
    return copy
