"""A batch norm, folded into weights."""

import numpy as np
from msgspec import Struct

from tuner.graphs.errors import InputError
from tuner.graphs.model.weights import Constants
from tuner.graphs.tensor import Tensor


class Norm(Struct, frozen=True):
    """A batch norm, by the names of its constants. It maps x to `x * scale + shift`."""

    eps: float
    mean: str
    variance: str
    weight: str | None = None
    bias: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.mean, self.variance, self.weight, self.bias)))

    def scale(self, constants: Constants) -> np.ndarray:
        variance = _vector(constants, self.variance) + self.eps
        if (variance <= 0).any():
            raise InputError(f"{self.variance} is a variance, so with eps={self.eps} it must be above 0")
        return _vector(constants, self.weight, 1.0) / np.sqrt(variance)


class Folded(Struct, frozen=True):
    """A filter or matrix times a norm's scale. Within each group, the result's channels run along `axis`."""

    tensor: Tensor
    name: str
    norm: Norm
    axis: int
    groups: int = 1

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.norm.names)

    def values(self, constants: Constants) -> np.ndarray:
        rows, columns = self.tensor.shape[:2]
        grouped = constants[self.name].reshape(self.groups, rows // self.groups, columns, -1)
        shape = (self.groups, 1, -1, 1) if self.axis else (self.groups, -1, 1, 1)
        scale = self.norm.scale(constants).astype(np.float32).reshape(shape)
        return (grouped.astype(np.float32) * scale).reshape(self.tensor.shape)


class Scale(Struct, frozen=True):
    tensor: Tensor
    norm: Norm

    @property
    def names(self) -> tuple[str, ...]:
        return self.norm.names

    def values(self, constants: Constants) -> np.ndarray:
        return self.norm.scale(constants).reshape(self.tensor.shape)


class Shift(Struct, frozen=True):
    """What a norm adds, with the `bias` that came before it, if any."""

    tensor: Tensor
    norm: Norm
    bias: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.norm.names, *filter(None, [self.bias]))

    def values(self, constants: Constants) -> np.ndarray:
        centred = _vector(constants, self.bias) - _vector(constants, self.norm.mean)
        shift = centred * self.norm.scale(constants) + _vector(constants, self.norm.bias)
        return shift.reshape(self.tensor.shape)


def _vector(constants: Constants, name: str | None, default: float = 0.0) -> np.ndarray:
    return np.array([default]) if name is None else constants[name].astype(np.float64).reshape(-1)
