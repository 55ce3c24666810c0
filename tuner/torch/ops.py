"""An op is one direction of a layer at given shapes. It maps to a problem, and PyTorch can run it too."""

from collections.abc import Sequence
from math import prod
from operator import add
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.nn import functional

from tuner import torch_compat as compat
from tuner.graphs import dtypes
from tuner.graphs.errors import InputError
from tuner.graphs.operations import (
    bias_axis,
    conv_problem,
    conv_transpose_problem,
    matmul_problem,
    with_rank,
)
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Shape, Tensor, channels_first, channels_last, packed
from tuner.graphs.workload import gradient
from tuner.torch.activations import activated, step_of
from tuner.torch.flags import makes_gradients

DTYPES = {getattr(torch, name): name for name in dtypes.FLOAT_DTYPES}

_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class Geometry(NamedTuple):
    """The arguments of `torch.convolution`, and the layout of its tensors.

    Uneven `padding` has what comes before each axis, and then what comes after each. A matmul has no axes.
    Its w is [n, k], or [k, n] if `transposed`, behind any batch axes, which x must share.
    """

    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    transposed: bool = False
    output_padding: Shape = ()
    groups: int = 1
    channels_last: bool = False

    @classmethod
    def of(cls, *fields: Any) -> "Geometry":
        """From an operator's arguments, where tuples arrive as lists."""
        stride, padding, dilation, transposed, extra, groups, last = fields
        return cls(tuple(stride), tuple(padding), tuple(dilation), transposed, tuple(extra), groups, last)

    @property
    def memory_format(self) -> torch.memory_format:
        return _CHANNELS_LAST[len(self.stride)] if self.channels_last else torch.contiguous_format

    @property
    def sides(self) -> tuple[Shape, Shape]:
        """The padding before each axis, and after each."""
        axes = len(self.stride)
        return self.padding[:axes], self.padding[-axes:]

    def padded(self, before: Sequence[int], after: Sequence[int]) -> "Geometry":
        """With this much more padding."""
        own = self.sides
        before, after = tuple(map(add, own[0], before)), tuple(map(add, own[1], after))
        return self._replace(padding=before if before == after else before + after)

    def order(self, rank: int) -> Shape:
        return channels_last(rank) if self.channels_last else channels_first(rank)

    def strides(self, shape: Sequence[Any], w_rank: int) -> list[Any]:
        """Of a packed operand, whose sizes may be symbolic. Vectors have fewer axes than the weight."""
        strides, step = [1] * len(shape), 1
        for axis in reversed(self.order(len(shape)) if len(shape) == w_rank else range(len(shape))):
            strides[axis], step = step, step * shape[axis]
        return strides

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.channels_last and len(self.stride) == 1:  # PyTorch has no memory format for it
            return tensor.mT.contiguous().mT
        return tensor.contiguous(memory_format=self.memory_format)

    def empty(self, like: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
        return like.new_empty_strided(shape, self.strides(shape, len(shape)))

    def laid_out_for(self, x: torch.Tensor, w: torch.Tensor) -> "Geometry":
        """With the layout that PyTorch gives the result: channels-last if either operand is."""
        last = _CHANNELS_LAST.get(len(self.stride))
        return self._replace(channels_last=last in map(compat.memory_format_of, (x, w)))

    def output_shape(self, x: Sequence[Any], w: Sequence[Any]) -> tuple[Any, ...]:
        """Unchecked, so that the sizes may be symbolic."""
        if not self.stride:
            return (*x[:-1], w[-1 if self.transposed else -2])
        sizes = []
        for axis, (stride, padding) in enumerate(zip(self.stride, map(add, *self.sides), strict=True)):
            size, reach = x[axis + 2], self.dilation[axis] * (w[axis + 2] - 1) + 1
            if self.transposed:
                sizes.append((size - 1) * stride - padding + reach + self.output_padding[axis])
            else:
                sizes.append((size + padding - reach) // stride + 1)
        return (x[0], w[1] * self.groups if self.transposed else w[0], *sizes)

    def per_channel(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.reshape(-1, *(1,) * len(self.stride))

    def channel_sums(self, y: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        axes = (0, *range(2, y.dim())) if self.stride else tuple(range(y.dim() - 1))
        return y.sum(axes, dtype=dtype) if axes else y.clone()


LINEAR = Geometry()


def conv_geometry(
    kernel: Sequence[int],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    transposed: bool = False,
    output_padding: Any = 0,
) -> Geometry:
    """From arguments in any of the forms that PyTorch takes."""

    def per_axis(value: Any) -> Shape:
        values = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(type(each) is int for each in values) or len(values) not in (1, len(kernel)):
            raise InputError(f"{value!r} is not one fixed integer for each spatial axis")
        return values * (len(kernel) // len(values))

    stride, dilation = per_axis(stride), per_axis(dilation)
    if padding == "same":
        totals = [step * (taps - 1) for step, taps in zip(dilation, kernel, strict=True)]
        if any(total % 2 for total in totals) or set(stride) != {1}:
            raise InputError("its padding 'same' is uneven")
        padding = [total // 2 for total in totals]
    padding = per_axis(0 if padding == "valid" else padding)
    return Geometry(stride, padding, dilation, transposed, per_axis(output_padding), groups)


class LayerOp(NamedTuple):
    """Forward, it is `activation((product + bias) * scale + residual)`, with vectors for bias and scale.

    The inputs, all packed in the geometry's layout, are for fprop x, w and whichever operands it has; for
    dgrad dy and w; and for wgrad x and dy.
    """

    direction: str
    geometry: Geometry
    x_shape: Shape
    w_shape: Shape
    dtype: torch.dtype
    bias: bool = False
    scale: bool = False
    residual: bool = False
    activation: str | None = None
    slope: float = 0.0
    constants: tuple[int, ...] = ()  # the places of the inputs that never change

    def bare(self, direction: str = "fprop") -> "LayerOp":
        return LayerOp(direction, self.geometry, self.x_shape, self.w_shape, self.dtype)

    def tensors(self) -> list[Tensor]:
        """The inputs and then the output, as PyTorch sees them."""
        x, w, y = self._layer()
        if self.direction != "fprop":
            return [y, w, x] if self.direction == "dgrad" else [x, y, w]
        vector = packed((y.shape[1 if self.geometry.stride else -1],), y.dtype)
        return [x, w, *[vector] * (self.bias + self.scale), *[y] * self.residual, y]

    @property
    def results(self) -> int:
        return 1

    @property
    def swapped(self) -> bool:
        """Whether the problem takes the two inputs in the other order."""
        return self.direction == "wgrad" and self.geometry.transposed == bool(self.geometry.stride)

    def problem(self) -> Problem:
        """Raises InputError where there is none."""
        stride, padding, dilation, transposed, output_padding, groups, _ = self.geometry
        x, w, y = self._layer()
        if not stride:
            x, w, y = (_matrices(each, len(self.w_shape) - 2) for each in (x, w, y))
            if self.direction == "dgrad":
                return matmul_problem(y, _turned(w) if transposed else w, x)
            if self.direction == "wgrad":
                return matmul_problem(_turned(x), y, w) if transposed else matmul_problem(_turned(y), x, w)
            forward = matmul_problem(x, w if transposed else _turned(w), y)
        elif transposed:
            forward = conv_transpose_problem(x, w, stride, padding, output_padding, dilation, groups, y)
        else:
            pairs = list(zip(*self.geometry.sides, strict=True))
            forward = conv_problem(x, w, stride, pairs, dilation, groups, y)
        if self.direction != "fprop":
            return gradient(forward, self.direction)
        axis = bias_axis(forward)
        vector = with_rank(packed((y.shape[axis],), y.dtype), y.rank, axis)
        operands = ((self.bias, "add", vector), (self.scale, "mul", vector), (self.residual, "add", y))
        steps = [Step(kind, operand) for present, kind, operand in operands if present]
        if self.activation:
            steps.append(step_of(self.activation, self.slope))
        return replace(forward, epilogue=tuple(steps), constants=self.constants)

    def problems(self) -> list[Problem]:
        """Its problem, if it has one."""
        try:
            return [self.problem()]
        except InputError:
            return []

    def in_pytorch(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result from PyTorch's own differentiable operators."""
        a, b, *operands = inputs
        geometry = self.geometry
        if len(geometry.padding) > len(geometry.stride):
            return self._padded_apart(inputs)
        if self.direction == "fprop":
            bias = operands.pop(0) if self.bias else None
            if geometry.stride:
                y = torch.convolution(a, b, bias, *geometry[:6])
            elif b.dim() == 2:
                y = functional.linear(a, b.t() if geometry.transposed else b, bias)
            else:
                y = a @ (b if geometry.transposed else b.mT)
                y = y if bias is None else y + bias
            if self.scale:
                y = y * geometry.per_channel(operands.pop(0))
            return self.activated(y + operands[0] if self.residual else y)
        is_dgrad = self.direction == "dgrad"
        if not geometry.stride:
            if is_dgrad:
                return a @ (b.mT if geometry.transposed else b)
            x, dy = (each.reshape(*self.w_shape[:-2], -1, each.shape[-1]) for each in (a, b))
            return x.mT @ dy if geometry.transposed else dy.mT @ x
        # Only the shape and layout of the tensor whose gradient is wanted are read.
        shape = self.x_shape if is_dgrad else self.w_shape
        wanted = geometry.empty(a, shape)
        tensors = (a, wanted, b) if is_dgrad else (b, a, wanted)
        mask = (is_dgrad, not is_dgrad, False)
        return torch.ops.aten.convolution_backward.default(*tensors, None, *geometry[:6], mask)[not is_dgrad]

    def _padded_apart(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """PyTorch's convolutions pad both sides alike."""
        before, after = self.geometry.sides
        amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
        shape = (*self.x_shape[:2], *map(sum, zip(self.x_shape[2:], before, after, strict=True)))
        even = self._replace(geometry=self.geometry._replace(padding=(0,) * len(before)), x_shape=shape)
        if self.direction == "dgrad":
            return functional.pad(even.in_pytorch(inputs), [-amount for amount in amounts])
        return even.in_pytorch([functional.pad(inputs[0], amounts), *inputs[1:]])

    def activated(self, y: torch.Tensor) -> torch.Tensor:
        return activated(y, self.activation, self.slope)

    def empty_inputs(self, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.empty_strided(tensor.shape, tensor.strides, dtype=self.dtype, device=device)
            for tensor in self.tensors()[:-1]
        ]

    def _layer(self) -> tuple[Tensor, Tensor, Tensor]:
        x, w, axes = self.x_shape, self.w_shape, len(self.geometry.stride)
        if self.dtype not in DTYPES:
            raise InputError(f"its dtype is {self.dtype}, not one of {', '.join(DTYPES.values())}")
        if axes:
            fits = len(x) == len(w) == axes + 2
        else:
            fits = bool(x) if len(w) == 2 else len(x) == len(w) > 2 and x[:-2] == w[:-2]
        if not fits:
            raise InputError(f"an input of shape {x} is not a batch for a weight of shape {w}")
        if 0 in x + w + self.geometry.stride:
            raise InputError("a tensor is empty")
        shapes = (x, w, self.geometry.output_shape(x, w))
        a, b, y = (packed(shape, DTYPES[self.dtype], self.geometry.order(len(shape))) for shape in shapes)
        return a, b, y


def _matrices(tensor: Tensor, batch_axes: int) -> Tensor:
    """A packed tensor with one batch axis at most, and one axis of rows."""
    batch = (prod(tensor.shape[:batch_axes]),) if batch_axes else ()
    return packed((*batch, prod(tensor.shape[batch_axes:-1]), tensor.shape[-1]), tensor.dtype)


def _turned(tensor: Tensor) -> Tensor:
    return tensor.permuted((*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2))


class Signature(NamedTuple):
    """How a layer's operands arrive: x, w and, if the op has one, the bias."""

    op: LayerOp
    unfit: tuple[int, ...]  # those that PyTorch first brings to the op's dtype and layout
    wide: tuple[bool, ...]  # whether each is then still in float32, for an op that is not
    needs: tuple[bool, ...]  # whether each needs a gradient
    share: float | None = None  # a batch norm's momentum, where a kernel of ours can update its buffers

    @classmethod
    def of(cls, op: LayerOp, operands: Sequence[torch.Tensor]) -> "Signature":
        layouts = (*[op.geometry.memory_format] * 2, torch.contiguous_format)
        fit = [
            each.dtype in (op.dtype, torch.float32) and each.is_contiguous(memory_format=layout)
            for each, layout in zip(operands, layouts, strict=False)
        ]
        return cls(
            op,
            tuple(n for n, fits in enumerate(fit) if not fits),
            tuple(fits and each.dtype != op.dtype for each, fits in zip(operands, fit, strict=True)),
            tuple(makes_gradients() and each.requires_grad for each in operands),
        )
