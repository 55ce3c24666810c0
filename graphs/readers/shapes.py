"""Problems from checked sizes. Each is built once, as a long list spends most of its time here."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from tuner.graphs.arguments import layout_order
from tuner.graphs.errors import InputError
from tuner.graphs.operations import bias_axis, conv_transpose_problem
from tuner.graphs.problem import Conv, Problem, Step, matmul_shape
from tuner.graphs.tensor import Shape, Tensor, packed_strides

# Those of x, w and y.
Layouts = tuple[str, str, str]

_order = lru_cache(maxsize=64)(layout_order)


@lru_cache(maxsize=4096)
def _tensor(shape: Shape, dtype: str, layout: str) -> Tensor:
    return Tensor(shape, packed_strides(shape, _order(layout, len(shape))), dtype)


def convolution(
    x_shape: Shape,
    out_channels: int,
    taps: Sequence[int],
    conv: Conv,
    dtype: str,
    layouts: Layouts,
    output_padding: Sequence[int] | None = None,
) -> Problem:
    """A forward convolution, or with an `output_padding` a transposed one."""
    channels, groups = x_shape[1], conv.groups
    if channels % groups or out_channels % groups:
        raise InputError(
            f"groups={groups} must divide the channels in (c={channels}) and out (k={out_channels})"
        )
    x = _tensor(x_shape, dtype, layouts[0])
    if output_padding is None:
        w = _tensor((out_channels, channels // groups, *taps), dtype, layouts[1])
        return Problem(
            "conv_fprop", x, w, _tensor(conv.output_shape(x_shape, w.shape), dtype, layouts[2]), conv
        )
    w = _tensor((channels, out_channels // groups, *taps), dtype, layouts[1])
    padding = list(zip(conv.pre_padding, conv.post_padding, strict=True))
    found = conv_transpose_problem(x, w, conv.stride, padding, output_padding, conv.dilation, groups)
    return Problem("conv_dgrad", x, w, _tensor(found.out.shape, dtype, layouts[2]), found.conv)


def product(
    a_shape: Shape,
    b_shape: Shape,
    dtype: str,
    transposed: tuple[bool, bool] = (False, False),
    leading: Sequence[int | None] = (None, None, None),
    has_bias: bool = False,
) -> Problem:
    """[..., m, k] times [..., k, n]. `leading` holds the distances between the stored rows of A, B and C."""
    out = _matrix("C", matmul_shape(a_shape, b_shape), dtype, False, leading[2])
    a = _matrix("A", a_shape, dtype, transposed[0], leading[0])
    b = _matrix("B", b_shape, dtype, transposed[1], leading[1])
    return Problem("matmul", a, b, out, None, (_bias(out, -1),) if has_bias else ())


@lru_cache(maxsize=4096)
def _matrix(name: str, shape: Shape, dtype: str, transposed: bool, leading: int | None) -> Tensor:
    order = _order("column_major" if transposed else "row_major", len(shape))
    stored = list(shape)
    # With one stored row, there is no distance to the next.
    if leading is not None and shape[order[-2]] > 1:
        if leading < shape[order[-1]]:
            raise InputError(
                f"the leading dimension of {name} is {leading}, but must be at least {shape[order[-1]]}"
            )
        stored[order[-1]] = leading
    return Tensor(shape, packed_strides(stored, order), dtype)


def strided_product(a: Tensor, b: Tensor, out: Tensor) -> Problem:
    """`out = a @ b` as a call gives it. An operand with a batch stride of 0 is shared among the products."""
    if a.rank == b.rank:
        b = _shared(b, a)
        a = _shared(a, b)
    return Problem("matmul", a, b, out)


def _shared(operand: Tensor, other: Tensor) -> Tensor:
    batch = zip(operand.shape[:-2], operand.strides, other.shape, strict=False)
    sizes = [1 if stride == 0 and size == full else size for size, stride, full in batch]
    return replace(operand, shape=(*sizes, *operand.shape[-2:]))


def without_unit_batch(problem: Problem) -> Problem:
    """A matmul less its batch axes of size 1, so that equal products merge."""
    shape = problem.out.shape
    if 1 not in shape[:-2]:
        return problem
    kept = [axis for axis, size in enumerate(shape) if size > 1 or axis >= len(shape) - 2]
    return _permuted(problem, kept, problem.a, problem.b)


def turned_over(problem: Problem) -> Problem:
    """The same matmul on the same memory, with the transposed result: from column-major to row-major."""
    rank = problem.out.rank
    return _permuted(problem, _order("column_major", rank), problem.b, problem.a)


def _permuted(problem: Problem, axes: Sequence[int], a: Tensor, b: Tensor) -> Problem:
    steps = [replace(s, operand=s.operand.permuted(axes)) if s.operand else s for s in problem.epilogue]
    return Problem("matmul", a.permuted(axes), b.permuted(axes), problem.out.permuted(axes), None, (*steps,))


def bias(problem: Problem) -> Step:
    return _bias(problem.out, bias_axis(problem))


def _bias(out: Tensor, axis: int) -> Step:
    shape = [1] * out.rank
    shape[axis] = out.shape[axis]
    return Step("add", _tensor(tuple(shape), out.dtype, "row_major"))


def with_bias(problem: Problem) -> Problem:
    return replace(problem, epilogue=(*problem.epilogue, bias(problem)))
