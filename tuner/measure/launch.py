"""All that verification asks of CuPy: memory, and launches of verify.cu and reference.cu.

Work goes on the current stream. CuPy's own kernels are avoided, as each takes long to compile.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.providers.kernels.compiler import compile_cubin, read_code

SOURCES = ("common.cuh", "verify.cu", "reference.cu", "norm_reference.cu")

# As in verify.cu.
THREADS = 256
MAX_RANK = 8
FLOAT64_CODE = 3

_ITEMS_PER_THREAD = 8
_MAX_BLOCKS = 2048


def allocate(size_bytes: int) -> Any:
    """Device memory with a 256-byte aligned `.ptr`, freed when it is dropped."""
    import cupy

    return cupy.cuda.alloc(size_bytes)


def set_bytes(pointer: int, value: int, size_bytes: int) -> None:
    import cupy

    cupy.cuda.runtime.memsetAsync(pointer, value, size_bytes, cupy.cuda.get_current_stream().ptr)


def download(pointer: int, count: int, dtype: type) -> np.ndarray:
    """Wait for the stream, and give `count` values."""
    import cupy

    runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream()
    values: np.ndarray = np.empty(count, dtype)
    runtime.memcpyAsync(values.ctypes.data, pointer, values.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
    stream.synchronize()
    return values


def dtype_code(dtype: str) -> int:
    if (code := DTYPES[dtype].kernel_code) is None:
        raise InputError(f"results in {dtype} cannot be verified; use another dtype")
    return code


def pack(*fields: float) -> bytes:
    """Part of a kernel's struct. The Python type decides: a float is a double, an int 64 bits."""
    return struct.pack("".join("d" if isinstance(field, float) else "q" for field in fields), *fields)


def pack_layout(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bytes:
    """A `Layout` that walks the axes in `order`, outermost first, merging those that it can."""
    sizes: list[int] = []
    steps: list[int] = []
    for axis in reversed(order):
        if sizes and strides[axis] == sizes[-1] * steps[-1]:
            sizes[-1] *= shape[axis]
        elif shape[axis] > 1:
            sizes.append(shape[axis])
            steps.append(strides[axis])
    if len(sizes) > MAX_RANK:
        raise InputError(f"shape {tuple(shape)} has more than {MAX_RANK} axes; merge some batch axes")
    unused = [0] * (MAX_RANK - len(sizes))
    return pack(len(sizes), *sizes, *unused, *steps, *unused)


def blocks_for(items: int) -> int:
    """How many blocks a kernel that loops over `items` should get."""
    return min(-(-items // (THREADS * _ITEMS_PER_THREAD)), _MAX_BLOCKS)


def launch(name: str, blocks: int, job: bytes) -> None:
    """Start a kernel, whose one argument is the struct `job`."""
    import cupy

    # CuPy passes a NumPy array of one element by value.
    argument = np.frombuffer(bytearray(job), _struct_dtype(len(job)))
    _kernel(cupy.cuda.runtime.getDevice(), name)((blocks,), (THREADS,), (argument,))


@cache
def _struct_dtype(size_bytes: int) -> np.dtype:
    return np.dtype([("fields", np.int64, (size_bytes // 8,))])


@cache
def _kernel(ordinal: int, name: str) -> Any:
    return load_kernels(ordinal, *SOURCES).get_function(name)


@cache
def load_kernels(ordinal: int, *sources: str) -> Any:
    import cupy

    module = cupy.cuda.Module()
    module.load(compile_cubin(read_code(*sources), int(cupy.cuda.Device(ordinal).compute_capability)))
    return module
