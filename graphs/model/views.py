"""Seeing the same memory with other shapes and strides."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tuner.graphs.operations import with_rank
from tuner.graphs.tensor import Shape, Tensor, channels_first, packed


class Piece(NamedTuple):
    """A factor of an axis of each of two shapes that hold the same elements."""

    size: int
    first: int
    second: int


def pieces(first: Sequence[int], second: Sequence[int]) -> list[Piece] | None:
    """The coarsest shape that splits the axes of both. None if there is none, as for (6, 4) and (4, 6)."""
    found: list[Piece] = []
    left, right = (
        [[size, axis] for axis, size in enumerate(shape) if size > 1][::-1] for shape in (first, second)
    )
    while left:
        size = min(left[-1][0], right[-1][0])
        found.append(Piece(size, left[-1][1], right[-1][1]))
        for rest in (left, right):
            if rest[-1][0] % size:
                return None
            rest[-1][0] //= size
            if rest[-1][0] == 1:
                rest.pop()
    return found


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """None where an axis of `shape` would span a gap, or axes that lie in another order."""
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        if size > 1 and steps and steps[-1] == size * stride:
            sizes[-1], steps[-1] = sizes[-1] * size, stride
        elif size > 1:
            sizes.append(size)
            steps.append(stride)
    found = pieces(sizes, shape)
    if found is None or len(found) > sum(size > 1 for size in shape):
        return None
    strides = [0] * len(shape)
    for size, run, axis in reversed(found):
        strides[axis] = steps[run]
        steps[run] *= size
    return Tensor(tuple(shape), tuple(strides), tensor.dtype).canonical(channels_first(len(shape)))


def reshaped_operand(own: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape that broadcasts to `new` as `own` does to `old`, if there is one."""
    seen = reshaped(expanded(packed(own, "float32"), old), new)
    if seen is None:
        return None
    return tuple(n if step else 1 for n, step in zip(seen.shape, seen.strides, strict=True))


def expanded(tensor: Tensor, shape: Shape) -> Tensor:
    """Broadcast by NumPy's rule."""
    tensor = with_rank(tensor, len(shape))
    axes = zip(tensor.shape, tensor.strides, shape, strict=True)
    return Tensor(shape, tuple(stride if size == full else 0 for size, stride, full in axes), tensor.dtype)


def sliced(tensor: Tensor, starts: Shape, steps: Shape, shape: Shape) -> tuple[Tensor, int]:
    """The view, and how many bytes into the tensor it starts. No step may be negative."""
    strides = tuple(map(prod, zip(tensor.strides, steps, strict=True)))
    offset = sum(map(prod, zip(tensor.strides, starts, strict=True)))
    return Tensor(shape, strides, tensor.dtype), offset * tensor.item_bytes


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))
