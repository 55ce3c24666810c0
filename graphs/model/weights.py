"""Weights: what a model keeps on the device, and how each follows from the graph's constants."""

from collections.abc import Mapping
from functools import reduce
from typing import Protocol

import numpy as np
from msgspec import Struct

from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.tensor import Shape, Tensor

Constants = Mapping[str, np.ndarray]

_STRIP_COLUMNS = 16
_LEAST_STRIP_ROWS = 256  # with fewer, the calls cost more than the strips save
_CACHE_LINE_BYTES = 64


class Weight(Protocol):
    """Equal ones hold the same bytes, and share their memory."""

    @property
    def tensor(self) -> Tensor: ...

    @property
    def names(self) -> tuple[str, ...]:
        """The constants that it follows from."""

    def values(self, constants: Constants) -> np.ndarray: ...

    def __hash__(self) -> int: ...


class Plain(Struct, frozen=True):
    """A constant as it was given, in the layout of `tensor`."""

    tensor: Tensor
    name: str

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def values(self, constants: Constants) -> np.ndarray:
        return constants[self.name]


class Shares(Struct, frozen=True):
    """One over the number of elements in each window of an average, from the counts along each axis."""

    tensor: Tensor
    counts: tuple[Shape, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def values(self, constants: Constants) -> np.ndarray:
        return 1 / reduce(np.multiply.outer, map(np.array, self.counts)).reshape(self.tensor.shape)


def memory_image(weight: Weight, constants: Constants) -> np.ndarray:
    """The bytes of a weight as they lie on the device."""
    tensor, dtype = weight.tensor, numpy_dtype(weight.tensor.dtype)
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            image = _row_major(weight.values(constants).transpose(tensor.order), dtype)
    except FloatingPointError:
        raise InputError(
            f"folding {', '.join(weight.names)} gives values too large for {tensor.dtype}; use a wider dtype"
        ) from None
    return image.reshape(-1).view(np.uint8)


def _row_major(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A transpose is copied in strips. NumPy would go row by row, and miss the cache at every element."""
    columns = array.shape[-1] if array.ndim else 1
    is_large = columns > _STRIP_COLUMNS and array.size >= columns * _LEAST_STRIP_ROWS
    if not is_large or abs(array.strides[-1]) < _CACHE_LINE_BYTES:
        return np.asarray(array, dtype, order="C")
    copy = np.empty(array.shape, dtype)
    for start in range(0, columns, _STRIP_COLUMNS):
        copy[..., start : start + _STRIP_COLUMNS] = array[..., start : start + _STRIP_COLUMNS]
    return copy
