"""A tensor's shape, strides and dtype, and the layouts that strides can describe."""

from collections.abc import Sequence
from math import prod

from msgspec import Struct

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError

Shape = tuple[int, ...]

BLOCK_ALIGNMENT_BYTES = 256  # of what allocators give, and of the buffers that are placed within it


class Tensor(Struct, frozen=True):
    """Sizes in logical order, with strides counted in elements."""

    shape: Shape
    strides: Shape
    dtype: str

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"dtype {self.dtype!r} is not supported; use one of {', '.join(DTYPES)}")
        if len(self.shape) != len(self.strides):
            raise InputError(f"strides {self.strides} need one entry for each size in shape {self.shape}")
        if min(self.shape, default=1) < 1:
            raise InputError(f"shape {self.shape} has a size below 1")
        if min(self.strides, default=0) < 0:
            raise InputError(f"strides {self.strides} hold a negative value")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype].item_bytes

    @property
    def size_bytes(self) -> int:
        return self.elements * self.item_bytes

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last, gaps included."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.item_bytes

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(self.rank), key=lambda axis: (-self.strides[axis], self.shape[axis] == 1)))

    @property
    def is_dense(self) -> bool:
        return self.is_packed(self.order)

    @property
    def overlaps(self) -> bool:
        """Whether the axes fail to nest, so that two indices may share an element."""
        reach = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1:
                if self.strides[axis] < reach:
                    return True
                reach += (self.shape[axis] - 1) * self.strides[axis]
        return False

    def is_packed(self, order: Sequence[int]) -> bool:
        """Whether the elements lie without gaps in this order of axes."""
        return self.has_strides(packed_strides(self.shape, order))

    def is_ordered(self, order: Sequence[int]) -> bool:
        """Whether the strides fall along this order of axes, gaps or not."""
        strides = [self.strides[axis] for axis in order if self.shape[axis] > 1]
        return strides == sorted(strides, reverse=True)

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Whether `strides` address the same elements: those of size-1 axes do not matter."""
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    def canonical(self, order: Sequence[int]) -> "Tensor":
        """Give size-1 axes the strides that they would have in `order`.

        They address nothing, yet cuDNN reads them to decide which engines apply.
        """
        if 1 not in self.shape:
            return self
        strides, reach = list(self.strides), 1
        for axis in reversed(order):
            if self.shape[axis] == 1:
                strides[axis] = reach
            reach = max(reach, strides[axis] * self.shape[axis])
        return Tensor(self.shape, tuple(strides), self.dtype)

    def permuted(self, axes: Sequence[int]) -> "Tensor":
        return Tensor(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.dtype)

    def merged(self, *groups: Sequence[int]) -> "Tensor | None":
        """View each group of axes, outermost first, as one axis; None where the strides forbid it."""
        shape, strides = [], []
        for group in groups:
            size, stride = 1, 1
            for axis in reversed(group):
                if size == 1:
                    stride = self.strides[axis]
                elif self.shape[axis] > 1 and self.strides[axis] != stride * size:
                    return None
                size *= self.shape[axis]
            shape.append(size)
            strides.append(stride)
        return Tensor(tuple(shape), tuple(strides), self.dtype)


def channels_first(rank: int) -> Shape:
    """The order of axes in a row-major tensor."""
    return tuple(range(rank))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def layout_of(*tensors: Tensor) -> Shape:
    """The layout of the first tensor that is clearly in one; channels-last, the faster, if none is."""
    first, last = channels_first(tensors[0].rank), channels_last(tensors[0].rank)
    for tensor in tensors:
        if tensor.is_ordered(first) != tensor.is_ordered(last):
            return first if tensor.is_ordered(first) else last
    return last


def block_bytes(size_bytes: int) -> int:
    """What a buffer takes up where the next one starts aligned."""
    return -(-size_bytes // BLOCK_ALIGNMENT_BYTES) * BLOCK_ALIGNMENT_BYTES


def packed_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def packed(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Tensor:
    """A tensor without gaps; row-major unless `order` is given."""
    return Tensor(tuple(shape), packed_strides(shape, order or channels_first(len(shape))), dtype)
