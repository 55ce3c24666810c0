"""A layer's forward problem from its sizes, as problem lists and architectures give them."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs.arguments import layout_order
from tuner.graphs.errors import InputError
from tuner.graphs.operations import Padding, PerAxis, conv_problem, conv_transpose_problem, matmul_problem
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import packed


def conv_layer(
    x_shape: Sequence[int],
    out_channels: int,
    filter_size: Sequence[int],
    dtype: str,
    layout: str,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Problem:
    """A convolution or transposed convolution whose three tensors are all in `layout`."""
    channels, order = x_shape[1], layout_order(layout, len(x_shape))
    if channels % groups or out_channels % groups:
        raise InputError(
            f"groups={groups} must divide the channels in (c={channels}) and out (k={out_channels})"
        )
    x = packed(x_shape, dtype, order)
    if transposed:
        w = packed((channels, out_channels // groups, *filter_size), dtype, order)
        problem = conv_transpose_problem(x, w, stride, padding, output_padding, dilation, groups)
    else:
        w = packed((out_channels, channels // groups, *filter_size), dtype, order)
        problem = conv_problem(x, w, stride, padding, dilation, groups)
    # With one input channel the operands fit both layouts, so the result's cannot be left to inference.
    return replace(problem, out=packed(problem.out.shape, dtype, order))


def matmul_layer(
    m: int, n: int, k: int, dtype: str, *, batch: int = 1, trans_a: bool = False, trans_b: bool = False
) -> Problem:
    """[m, k] times [k, n], `batch` times over. `trans_a` stores A as [k, m], and `trans_b` B as [n, k]."""
    lead = (batch,) if batch > 1 else ()
    turned = layout_order("column_major", len(lead) + 2)
    a = packed((*lead, m, k), dtype, turned if trans_a else None)
    b = packed((*lead, k, n), dtype, turned if trans_b else None)
    return matmul_problem(a, b)
