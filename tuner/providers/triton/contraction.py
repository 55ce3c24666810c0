"""Any problem as one matrix product over compound indices.

Each dimension of the product is a number whose digits are variables: the rows of a forward convolution
are (image, y, x). A tensor's address is affine in the variables, and so is each coordinate that may fall
into padding.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import gcd, prod
from typing import Literal, NamedTuple

from tuner.graphs.formulations.sketch import Affine, ceil_div
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.tensor import Tensor

Dimension = Literal["batch", "phase", "m", "n", "k"]
Digits = tuple[int, ...]  # variables, outermost first

_ZERO = Affine({})


class Bound(NamedTuple):
    """An element exists only where `0 <= coordinate < size`."""

    coordinate: Affine
    size: int


class Access(NamedTuple):
    dtype: str
    address: Affine  # in elements
    bounds: tuple[Bound, ...] = ()
    needs_64_bits: bool = False

    @property
    def forms(self) -> list[Affine]:
        return [self.address, *(bound.coordinate for bound in self.bounds)]

    def stride(self, variable: int) -> int:
        return self.address.terms.get(variable, 0)


class Table(NamedTuple):
    """A value for each phase along one axis."""

    phase: int  # the variable
    values: tuple[int, ...]


@dataclass
class Contraction:
    """`out[batch, phase, m, n]` is the sum over k of `a[batch, phase, m, k] * b[batch, phase, k, n]`.

    Only a strided data gradient has phases: the classes of outputs that meet the same taps. Its variables
    in `lookups` are no digits but functions of the phase, and those in `tap_counts` end early in some.
    """

    extents: list[int] = field(default_factory=list)
    digits: dict[Dimension, Digits] = field(
        default_factory=lambda: {"batch": (), "phase": (), "m": (), "n": (), "k": ()}
    )
    accesses: list[Access] = field(default_factory=list)  # follows the problem's `tensors`
    lookups: dict[int, Table] = field(default_factory=dict)
    tap_counts: dict[int, Table] = field(default_factory=dict)

    def size(self, digits: Iterable[int]) -> int:
        return prod(map(self.extents.__getitem__, digits))

    def length(self, dimension: Dimension) -> int:
        return self.size(self.digits[dimension])

    def digit(self, dimension: Dimension, extent: int) -> Affine:
        """A new innermost digit, unless it could only be zero."""
        if extent == 1:
            return _ZERO
        self.digits[dimension] += (len(self.extents),)
        return self.variable(extent)

    def variable(self, extent: int) -> Affine:
        self.extents.append(extent)
        return Affine({len(self.extents) - 1: 1})

    def lookup(self, table: Table) -> Affine:
        self.lookups[len(self.extents)] = table
        return self.variable(1)

    def reach(self, form: Affine) -> tuple[int, int]:
        """No value of `form` is below the first or above the second."""
        least = most = form.offset
        for variable, factor in form.terms.items():
            table = self.lookups.get(variable)
            ends = [factor * value for value in (table.values if table else (0, self.extents[variable] - 1))]
            least, most = least + min(ends), most + max(ends)
        return least, most

    def access(self, tensor: Tensor, coordinates: Sequence[Affine], padded: bool = True) -> Access:
        """Unless `padded`, the coordinates are known to lie inside the tensor."""
        address, bounds = _ZERO, []
        for coordinate, size, stride in zip(coordinates, tensor.shape, tensor.strides, strict=True):
            address += coordinate * stride if size > 1 else _ZERO
            least, most = self.reach(coordinate)
            if padded and (least < 0 or most >= size):
                bounds.append(Bound(coordinate, size))
        is_long = max(map(abs, self.reach(address))) >= 2**31
        return Access(tensor.dtype, address, tuple(bounds), is_long)

    def broadcast_access(self, tensor: Tensor, coordinates: Sequence[Affine]) -> Access:
        kept = zip(coordinates, tensor.shape, strict=True)
        return self.access(tensor, [coordinate if size > 1 else _ZERO for coordinate, size in kept])


def contraction_of(problem: Problem) -> Contraction:
    """With the digits in logical order. `arranged` puts them in the order of memory."""
    product = Contraction()
    out = _OPERANDS[problem.op](product, problem)
    product.accesses += [product.broadcast_access(operand, out) for operand in problem.inputs[2:]]
    product.accesses.append(product.access(problem.out, out))
    return product


# Each of these declares the digits, adds the accesses of a and b, and gives the output's coordinates.


def _matmul(product: Contraction, problem: Problem) -> list[Affine]:
    # A batch axis that only one operand has is more rows or more columns.
    sizes = zip(problem.a.shape[:-2], problem.b.shape[:-2], strict=True)
    batch = [product.digit("m" if b == 1 else "n" if a == 1 else "batch", max(a, b)) for a, b in sizes]
    m, n = product.digit("m", problem.out.shape[-2]), product.digit("n", problem.out.shape[-1])
    k = product.digit("k", problem.sum_length)
    product.accesses += [
        product.broadcast_access(problem.a, [*batch, m, k]),
        product.broadcast_access(problem.b, [*batch, k, n]),
    ]
    return [*batch, m, n]


def _windows(
    product: Contraction, problem: Problem, pixels: Dimension, window: Dimension
) -> tuple[Access, list[Affine], list[Affine]]:
    """The access of x, and the coordinates of w and y."""
    conv, (filters, channels, *taps) = _geometry(problem), problem.w.shape
    group, image = product.digit("batch", conv.groups), product.digit(pixels, problem.y.shape[0])
    channel = product.digit(window, channels)
    result = group * (filters // conv.groups) + product.digit("n", filters // conv.groups)
    x, w, y = [image, group * channels + channel], [result, channel], [image, result]
    for axis, count in enumerate(taps):
        y.append(product.digit(pixels, problem.y.shape[2 + axis]))
        w.append(product.digit(window, count))
        x.append(y[-1] * conv.stride[axis] + w[-1] * conv.dilation[axis] - conv.pre_padding[axis])
    return product.access(problem.x, x), w, y


def _forward(product: Contraction, problem: Problem) -> list[Affine]:
    x, w, y = _windows(product, problem, pixels="m", window="k")
    product.accesses += [x, product.access(problem.w, w)]
    return y


def _weight_gradient(product: Contraction, problem: Problem) -> list[Affine]:
    x, w, y = _windows(product, problem, pixels="k", window="m")
    product.accesses += [x, product.access(problem.y, y)]
    return w


def _data_gradient(product: Contraction, problem: Problem) -> list[Affine]:
    conv, (filters, channels, *taps) = _geometry(problem), problem.w.shape
    group, image = product.digit("batch", conv.groups), product.digit("m", problem.x.shape[0])
    channel = product.digit("n", channels)
    result = group * (filters // conv.groups) + product.digit("k", filters // conv.groups)
    x, w, y = [image, group * channels + channel], [result, channel], [image, result]
    for axis, count in enumerate(taps):
        stride, dilation, padding = conv.stride[axis], conv.dilation[axis], conv.pre_padding[axis]
        is_even = count % stride == 0 and 1 in (stride, dilation)
        build = _even_phases if is_even else _uneven_phases
        made = build(product, problem.x.shape[2 + axis], count, stride, dilation, padding)
        for coordinates, coordinate in zip((x, w, y), made, strict=True):
            coordinates.append(coordinate)
    product.accesses += [product.access(problem.y, y), product.access(problem.w, w, padded=False)]
    return x


def _even_phases(
    product: Contraction, size: int, taps: int, stride: int, dilation: int, padding: int
) -> tuple[Affine, Affine, Affine]:
    """Coordinates of x, w and y where all phases read the same elements of y, and so are more columns."""
    first, last = padding // stride, (size - 1 + padding) // stride
    position = product.digit("m", last - first + 1) + first
    phase, tap = product.digit("n", stride), product.digit("k", taps // stride)
    return position * stride + phase - padding, tap * stride + phase, position - tap * dilation


def _uneven_phases(
    product: Contraction, size: int, taps: int, stride: int, dilation: int, padding: int
) -> tuple[Affine, Affine, Affine]:
    """Coordinates of x, w and y where each phase has programs of its own, which visit only its taps."""
    position, phase = product.digit("m", ceil_div(size, stride)), product.digit("phase", stride)
    (variable,) = phase.terms
    met: list[list[int]] = [[] for _ in range(stride)]
    for each in range(taps):
        met[(each * dilation - padding) % stride].append(each)
    firsts = tuple(own[0] if own else 0 for own in met)
    shifts = tuple((at + padding - own[0] * dilation) // stride if own else 0 for at, own in enumerate(met))
    counts = tuple(map(len, met))

    product.tap_counts[len(product.extents)] = Table(variable, counts)
    product.digits["k"] += (len(product.extents),)
    tap, common = product.variable(max(counts)), gcd(stride, dilation)
    w = product.lookup(Table(variable, firsts)) + tap * (stride // common)
    y = position + product.lookup(Table(variable, shifts)) - tap * (dilation // common)
    return position * stride + phase, w, y


def _geometry(problem: Problem) -> Conv:
    assert problem.conv
    return problem.conv


_OPERANDS = {
    "matmul": _matmul,
    "conv_fprop": _forward,
    "conv_dgrad": _data_gradient,
    "conv_wgrad": _weight_gradient,
}
