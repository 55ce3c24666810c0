"""Checked problems from tensors and PyTorch-style arguments."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs.arguments import choice, integer, integer_per_axis, integers, is_sequence, per_axis
from tuner.graphs.dtypes import can_multiply, product_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.problem import ACTIVATIONS, Conv, Problem, Step, matmul_shape
from tuner.graphs.tensor import Shape, Tensor, channels_first, layout_of, packed

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

DEFAULT_SLOPE = 0.01


def conv_problem(
    x: Tensor,
    w: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Tensor | None = None,
) -> Problem:
    _check_operands(x=x, w=w)
    conv = _geometry(x.shape, w.shape, stride, padding, dilation, groups)
    y = _result(conv.output_shape(x.shape, w.shape), x.dtype, layout_of(x, w), out)
    return Problem("conv_fprop", x, w, y, conv)


def conv_dgrad_problem(
    dy: Tensor,
    w: Tensor,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Tensor | None = None,
) -> Problem:
    _check_operands(dy=dy, w=w)
    shape = _full_shape("input_shape", input_shape, dy)
    conv = _geometry(shape, w.shape, stride, padding, dilation, groups)
    _check_gradient(dy, conv, shape, w.shape, f"input_shape {shape} and w {w.shape}")
    return Problem("conv_dgrad", dy, w, _result(shape, dy.dtype, layout_of(dy, w), out), conv)


def conv_wgrad_problem(
    x: Tensor,
    dy: Tensor,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Tensor | None = None,
) -> Problem:
    _check_operands(x=x, dy=dy)
    shape = _full_shape("weight_shape", weight_shape, dy)
    conv = _geometry(x.shape, shape, stride, padding, dilation, groups)
    _check_gradient(dy, conv, x.shape, shape, f"x {x.shape} and weight_shape {shape}")
    return Problem("conv_wgrad", x, dy, _result(shape, x.dtype, layout_of(x, dy), out), conv)


def conv_transpose_problem(
    x: Tensor,
    w: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Tensor | None = None,
) -> Problem:
    """The data gradient that equals this transposed convolution; `w` is [C_in, C_out / groups, ...]."""
    _check_operands(x=x, w=w)
    if isinstance(padding, str) and choice("padding", padding, ("same", "valid")) == "same":
        raise InputError("padding 'same' is not defined for a transposed convolution; give numbers")
    conv = _geometry(x.shape, w.shape, stride, padding, dilation, groups)
    if w.shape[0] != x.shape[1]:
        raise InputError(f"w {w.shape} must have the {x.shape[1]} channels of x {x.shape} on axis 0")
    if x.shape[1] % conv.groups:
        raise InputError(f"groups={conv.groups} must divide the input channels ({x.shape[1]})")
    extras = integer_per_axis("output_padding", output_padding, x.rank - 2, least=0)
    axes = [
        _transposed_axis(conv, i, x.shape[i + 2], w.shape[i + 2], extra) for i, extra in enumerate(extras)
    ]
    sizes, post_padding = zip(*axes, strict=True)
    y = _result((x.shape[0], w.shape[1] * conv.groups, *sizes), x.dtype, layout_of(x, w), out)
    return Problem("conv_dgrad", x, w, y, replace(conv, post_padding=post_padding))


def matmul_problem(a: Tensor, b: Tensor, out: Tensor | None = None) -> Problem:
    for name, operand in (("a", a), ("b", b)):
        if operand.rank < 2:
            raise InputError(f"{name} {operand.shape} must have at least 2 axes: [..., rows, columns]")
    _check_dtypes(a=a, b=b)
    rank = max(a.rank, b.rank)
    a, b = with_rank(a, rank), with_rank(b, rank)
    return Problem(
        "matmul", a, b, _result(matmul_shape(a.shape, b.shape), a.dtype, channels_first(rank), out)
    )


def with_epilogue(
    problem: Problem,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Problem:
    """`activation(problem + bias + residual)`. A 1-D bias is per channel, or per column for a matmul."""
    steps = list(problem.epilogue)
    if bias is not None:
        axis = bias_axis(problem) if bias.rank == 1 else None
        steps.append(Step("add", broadcast_operand("bias", bias, problem.out.shape, axis)))
    if residual is not None:
        steps.append(Step("add", broadcast_operand("residual", residual, problem.out.shape)))
    if activation is not None:
        steps.append(activation_step(activation))
    return replace(problem, epilogue=tuple(steps)) if steps else problem


def activation_step(name: str) -> Step:
    """From its name. A clamp's has the bounds too, as in "clamp:-1:1" or "clamp:0:"."""
    if isinstance(name, str) and name.partition(":")[0] == "clamp":
        try:
            low, high = (float(bound) if bound else None for bound in name.split(":")[1:])
        except ValueError:
            raise InputError(
                f"activation {name!r} needs its two bounds, as in 'clamp:-1:1'; one may be left empty"
            ) from None
        return Step("clamp", bounds=(low, high))
    kind = choice("activation", name, ACTIVATIONS)
    return Step(kind, value=DEFAULT_SLOPE if kind == "leaky_relu" else None)


def activation_name(step: Step) -> str:
    """As `activation_step` reads it. A slope is no part of it."""
    return ":".join([step.kind, *("" if bound is None else repr(bound) for bound in step.bounds or ())])


def bias_axis(problem: Problem) -> int:
    """The axis of the result along which a 1-D bias runs."""
    return 1 if problem.conv else problem.out.rank - 1


def with_rank(tensor: Tensor, rank: int, first_axis: int | None = None) -> Tensor:
    """The same memory with size-1 axes added: in front, or so that its own start at `first_axis`."""
    added = rank - tensor.rank
    before = added if first_axis is None else first_axis
    front, back = (1,) * before, (1,) * (added - before)
    return Tensor(front + tensor.shape + back, front + tensor.strides + back, tensor.dtype)


def broadcast_operand(name: str, operand: Tensor, shape: Shape, axis: int | None = None) -> Tensor:
    """`operand` at the rank of `shape`: a vector along `axis`, or else aligned by NumPy's rule."""
    if axis is not None and operand.shape != (shape[axis],):
        raise InputError(
            f"{name} has shape {operand.shape}, but needs ({shape[axis]},): "
            f"one element for each index of axis {axis} of the result {shape}"
        )
    if operand.rank <= len(shape):
        ranked = with_rank(operand, len(shape), axis)
        if all(size in (1, full) for size, full in zip(ranked.shape, shape, strict=True)):
            return ranked
    raise InputError(f"{name} has shape {operand.shape}, which does not broadcast to the result's {shape}")


def _check_operands(**operands: Tensor) -> None:
    (name, tensor), (other_name, other) = operands.items()
    if not 3 <= tensor.rank <= 5:
        raise InputError(f"{name} {tensor.shape} must have 3, 4 or 5 axes: N, C and the spatial ones")
    if other.rank != tensor.rank:
        raise InputError(
            f"{other_name} {other.shape} must have {tensor.rank} axes, like {name} {tensor.shape}"
        )
    _check_dtypes(**operands)


def _check_dtypes(**operands: Tensor) -> None:
    (name, tensor), (other_name, other) = operands.items()
    if not can_multiply(tensor.dtype, other.dtype):
        raise InputError(f"{other_name} has dtype {other.dtype}, but {name} has {tensor.dtype}; convert one")


def _full_shape(name: str, value: Sequence[int], dy: Tensor) -> Shape:
    shape = integers(name, value, least=1)
    if len(shape) != dy.rank:
        raise InputError(f"{name} {shape} must have {dy.rank} entries, like dy {dy.shape}")
    return shape


def _check_gradient(dy: Tensor, conv: Conv, x: Shape, w: Shape, given: str) -> None:
    try:
        expected = conv.output_shape(x, w)
    except InputError as error:
        raise InputError(f"{given} do not go together: {error}") from None
    if dy.shape != expected:
        raise InputError(f"dy has shape {dy.shape}, but {given} give {expected} with this stride and padding")


def _geometry(x: Shape, w: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int) -> Conv:
    axes = len(x) - 2
    strides = integer_per_axis("stride", stride, axes, least=1)
    dilations = integer_per_axis("dilation", dilation, axes, least=1)
    if not isinstance(padding, str):
        pairs = [_padding_pair(entry) for entry in per_axis("padding", padding, axes)]
    elif choice("padding", padding, ("same", "valid")) == "same":
        totals = map(same_padding, x[2:], w[2:], strides, dilations)
        pairs = [(total // 2, total - total // 2) for total in totals]  # the odd element goes at the end
    else:
        pairs = [(0, 0)] * axes
    before, after = zip(*pairs, strict=True)
    return Conv(before, after, strides, dilations, integer("groups", groups, least=1))


def _padding_pair(entry: object) -> Shape:
    pair = integers("padding", entry, least=0) if is_sequence(entry) else (integer("padding", entry, 0),) * 2
    if len(pair) != 2:
        raise InputError(f"padding {entry!r} for one axis must be an integer or a (before, after) pair")
    return pair


def same_padding(size: int, taps: int, stride: int, dilation: int) -> int:
    """The padding of both sides together that gives ceil(size / stride) outputs."""
    return max(0, (size - 1) // stride * stride + (taps - 1) * dilation + 1 - size)


def _transposed_axis(conv: Conv, axis: int, size: int, taps: int, extra: int) -> tuple[int, int]:
    """The result's size on one axis, and the trailing padding of the convolution that maps it back."""
    stride, dilation = conv.stride[axis], conv.dilation[axis]
    before, after = conv.pre_padding[axis], conv.post_padding[axis]
    if extra >= max(stride, dilation):
        raise InputError(
            f"output_padding {extra} must be below the stride ({stride}) or dilation ({dilation})"
        )
    result = (size - 1) * stride + (taps - 1) * dilation + 1 - before - after + extra
    if result < 1:
        raise InputError(f"padding ({before}, {after}) leaves no output on spatial axis {axis}; use less")
    # From a whole stride on, the extra elements would give the forward convolution another output.
    surplus = max(0, extra - stride + 1)
    if surplus > after:
        raise InputError(
            f"output_padding {extra} must be below stride + padding ({stride + after}) on axis {axis + 2}: "
            "no input reaches the elements beyond that, so use less and pad the result"
        )
    return result, after - surplus


def _result(shape: Shape, dtype: str, order: Shape, out: Tensor | None) -> Tensor:
    dtype = product_dtype(dtype)
    if out is None:
        return packed(shape, dtype, order)
    if out.shape != shape:
        raise InputError(f"out has shape {out.shape}, but the result has {shape}")
    if out.dtype != dtype:
        raise InputError(f"out has dtype {out.dtype}, but the result has {dtype}")
    if out.overlaps:
        raise InputError(f"out has strides {out.strides}, which make its elements overlap")
    return out
