"""The windows of a pooling operation, laid out as PyTorch does."""

from msgspec import Struct

from tuner.graphs.arguments import flag, integer_per_axis
from tuner.graphs.errors import InputError
from tuner.graphs.operations import PerAxis
from tuner.graphs.tensor import Shape, Tensor


class Window(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One entry for each spatial axis. With `ceil_mode`, a last window may hang over the padded end."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        if {len(self.stride), len(self.padding), len(self.dilation)} != {len(self.size)}:
            raise InputError("a window's size, stride, padding and dilation need one entry for each axis")
        if min(self.size + self.stride + self.dilation, default=1) < 1:
            raise InputError("a window's size, stride and dilation must be at least 1")
        if any(not 0 <= 2 * pad <= size for pad, size in zip(self.padding, self.size, strict=True)):
            raise InputError(f"padding {self.padding} must be from 0 to half of the window {self.size}")

    def output_shape(self, x: Shape) -> Shape:
        _check_rank(x)
        if len(x) != len(self.size) + 2:
            raise InputError(f"the window {self.size} needs one entry for each spatial axis of x {x}")
        sizes = []
        for size, taps, stride, pad, dilation in zip(
            x[2:], self.size, self.stride, self.padding, self.dilation, strict=True
        ):
            room = size + 2 * pad - (taps - 1) * dilation - 1
            count = (room + (stride - 1) * self.ceil_mode) // stride + 1
            # No window starts in the padding at the end.
            sizes.append(count - (self.ceil_mode and (count - 1) * stride >= size + pad))
        if min(sizes) < 1:
            raise InputError(f"the window {self.size} does not fit into x {x} with padding {self.padding}")
        return (*x[:2], *sizes)

    def counts(self, x: Shape, include_padding: bool) -> tuple[Shape, ...]:
        """For each spatial axis, how many elements each window along it averages over."""
        counts = []
        for size, windows, taps, stride, pad in zip(
            x[2:], self.output_shape(x)[2:], self.size, self.stride, self.padding, strict=True
        ):
            low, high = (-pad, size + pad) if include_padding else (0, size)
            starts = (number * stride - pad for number in range(windows))
            counts.append(tuple(min(start + taps, high) - max(start, low) for start in starts))
        return tuple(counts)


class MaxPooling(Struct, frozen=True, tag="max_pool"):
    """The work of our max pooling kernel. Both tensors start at an aligned address and share a dtype."""

    source: Tensor
    target: Tensor
    window: Window


def window_for(
    x: Shape, size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
) -> Window:
    _check_rank(x)
    axes = len(x) - 2
    sizes = integer_per_axis("kernel_size", size, axes, least=1)
    return Window(
        sizes,
        sizes if stride is None else integer_per_axis("stride", stride, axes, least=1),
        integer_per_axis("padding", padding, axes, least=0),
        integer_per_axis("dilation", dilation, axes, least=1),
        flag("ceil_mode", ceil_mode),
    )


def _check_rank(x: Shape) -> None:
    if not 3 <= len(x) <= 5:
        raise InputError(f"x {x} must have 3, 4 or 5 axes to be pooled: N, C and the spatial ones")
