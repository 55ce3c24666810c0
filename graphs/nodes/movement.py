"""Nodes that state, move or choose elements, and compute nothing. They take every dtype."""

import typing
from collections.abc import Sequence
from math import prod

import numpy as np

from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.functions import check_number, kind_of
from tuner.graphs.nodes.base import Operation, Source, check_axes, like
from tuner.graphs.tensor import Shape, Tensor, layout_of, packed

PadMode = typing.Literal["constant", "reflect", "edge", "wrap"]


class Literal(Operation, frozen=True, tag="literal"):
    """Values that the graph carries. `data` holds them in row-major order, little-endian."""

    operands: tuple[()]
    shape: Shape
    dtype: str
    data: bytes

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        result = packed(self.shape, self.dtype)
        if len(self.data) != result.size_bytes:
            raise InputError(
                f"{self.dtype} {self.shape} takes {result.size_bytes} bytes, not {len(self.data)}"
            )
        return result


class Reshape(Operation, frozen=True, tag="reshape"):
    operands: tuple[Source]
    shape: Shape

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        if min(self.shape, default=1) < 1 or prod(self.shape) != x.elements:
            raise InputError(
                f"shape {self.shape} must have axes that hold the {x.elements} elements of {x.shape}"
            )
        return packed(self.shape, x.dtype)


class Concat(Operation, frozen=True, tag="concat"):
    operands: tuple[Source, ...]
    axis: int

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        if not operands or not 0 <= self.axis < operands[0].rank:
            raise InputError(f"concat needs one or more values that have an axis {self.axis}")
        first = operands[0]
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for other in operands:
            if other.dtype != first.dtype:
                raise InputError(f"concat needs one dtype, not {first.dtype} and {other.dtype}")
            if other.rank != first.rank or other.shape != (*before, other.shape[self.axis], *after):
                raise InputError(
                    f"shapes {first.shape} and {other.shape} may differ only on axis {self.axis}"
                )
        shape = (*before, sum(other.shape[self.axis] for other in operands), *after)
        return packed(shape, first.dtype, layout_of(*operands) if first.rank > 2 else None)


class Transpose(Operation, frozen=True, tag="transpose"):
    """Axis `i` of the result is axis `axes[i]` of the operand."""

    operands: tuple[Source]
    axes: Shape

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        if sorted(self.axes) != list(range(x.rank)):
            raise InputError(f"axes {self.axes} must name each of the {x.rank} axes of {x.shape} once")
        return packed(x.permuted(self.axes).shape, x.dtype)


class Slice(Operation, frozen=True, tag="slice"):
    """The result's element at index `i` is the operand's at `starts + i * steps`."""

    operands: tuple[Source]
    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        _check_entries(x, starts=self.starts, steps=self.steps, shape=self.shape)
        for size, start, step, count in zip(x.shape, self.starts, self.steps, self.shape, strict=True):
            if not (step and 0 <= start < size and 0 <= start + (count - 1) * step < size):
                raise InputError(
                    f"an axis of size {size} has no {count} elements from {start} in steps of {step}"
                )
        return like(x, self.shape)


class Expand(Operation, frozen=True, tag="expand"):
    """Broadcast by NumPy's rule. The result's `batch_axis` grows and shrinks with the batch."""

    operands: tuple[Source]
    shape: Shape
    batch_axis: int | None = None

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
        if x.rank > len(self.shape) or any(size not in (1, full) for size, full in pairs):
            raise InputError(f"x has shape {x.shape}, which does not broadcast to {self.shape}")
        result = packed(self.shape, x.dtype)
        if self.batch_axis is not None:
            check_axes((self.batch_axis,), result)
        return result


class Pad(Operation, frozen=True, omit_defaults=False, tag="pad"):
    """As `numpy.pad`, with an entry for every axis. JSON has no infinities or NaN, so those are words."""

    operands: tuple[Source]
    before: Shape
    after: Shape
    mode: PadMode = "constant"
    value: int | float | typing.Literal["inf", "-inf", "nan"] = 0

    @property
    def fill(self) -> float:
        return float(self.value) if isinstance(self.value, str) else self.value

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        _check_entries(x, before=self.before, after=self.after)
        if min(self.before + self.after, default=0) < 0:
            raise InputError(f"padding {self.before} and {self.after} must be at least 0; crop with slice")
        if self.mode != "constant" and self.value != 0:
            raise InputError(f"only mode 'constant' takes a value, not {self.mode!r}; leave it out")
        check_number("value", self.fill, x.dtype)
        return like(x, list(map(sum, zip(x.shape, self.before, self.after, strict=True))))


class Indexing(Operation, frozen=True):
    """The second operand holds indices along `axis`. Negative ones count from the end; any outside give 0."""

    operands: tuple[Source, Source]
    axis: int

    def check(self, x: Tensor, indices: Tensor) -> None:
        check_axes((self.axis,), x)
        if kind_of(indices.dtype) != "int":
            raise InputError(f"indices must be integers, not {indices.dtype}; cast them to int32 or int64")


class Take(Indexing, frozen=True, tag="take"):
    """The axes of the indices take the place of `axis`."""

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        x, indices = operands
        self.check(x, indices)
        shape = (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])
        return like(x, shape) if indices.rank == 1 else packed(shape, x.dtype)


class TakeAlong(Indexing, frozen=True, tag="take_along"):
    """As `torch.gather`: the result has the shape of the indices."""

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        x, indices = operands
        self.check(x, indices)
        others = (axis for axis in range(x.rank) if axis != self.axis)
        if indices.rank != x.rank or any(indices.shape[axis] > x.shape[axis] for axis in others):
            raise InputError(
                f"indices {indices.shape} must have the axes of x {x.shape}, "
                f"and be larger on none but axis {self.axis}"
            )
        return packed(indices.shape, x.dtype)


def _check_entries(x: Tensor, **lists: Shape) -> None:
    for name, entries in lists.items():
        if len(entries) != x.rank:
            raise InputError(f"{name} {entries} must have one entry for each axis of x {x.shape}")
