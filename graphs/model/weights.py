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
            image = np.asarray(weight.values(constants).transpose(tensor.order), dtype, order="C")
    except FloatingPointError:
        raise InputError(
            f"folding {', '.join(weight.names)} gives values too large for {tensor.dtype}; use a wider dtype"
        ) from None
    return image.reshape(-1).view(np.uint8)
