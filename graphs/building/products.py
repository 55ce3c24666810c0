"""Convolutions and matmuls."""

from collections.abc import Sequence
from typing import Any

from tuner.graphs import nodes, operations
from tuner.graphs.arguments import dtype_name
from tuner.graphs.building import arithmetic
from tuner.graphs.core import GraphCore, Value
from tuner.graphs.dtypes import DTYPES, RESULT_DTYPES, product_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.functions import QUANTIZED
from tuner.graphs.operations import Padding, PerAxis
from tuner.graphs.problem import Problem

Scale = Value | float | tuple[Value | float, ...]


def conv(
    self: GraphCore,
    x: Value,
    w: Value,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    scale: Scale | None = None,
    out_dtype: Any = None,
) -> Value:
    """Convolve `x` [N, C, ...] with `w` [K, C / groups, ...].

    `padding` is an integer, an integer or a (before, after) pair for each axis, "same" or "valid".
    `scale` is a number, a value with one element or one for each output channel, or a tuple of those.
    """
    operands = self._tensor("x", x), self._tensor("w", w)
    return product(
        self, operations.conv_problem(*operands, stride, padding, dilation, groups), x, w, scale, out_dtype
    )


def conv_dgrad(
    self: GraphCore,
    dy: Value,
    w: Value,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of a convolution's input. The geometry is that of the forward convolution."""
    operands = self._tensor("dy", dy), self._tensor("w", w)
    problem = operations.conv_dgrad_problem(*operands, input_shape, stride, padding, dilation, groups)
    return product(self, problem, dy, w)


def conv_wgrad(
    self: GraphCore,
    x: Value,
    dy: Value,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of a convolution's filter. The geometry is that of the forward convolution."""
    operands = self._tensor("x", x), self._tensor("dy", dy)
    problem = operations.conv_wgrad_problem(*operands, weight_shape, stride, padding, dilation, groups)
    return product(self, problem, x, dy)


def conv_transpose(
    self: GraphCore,
    x: Value,
    w: Value,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    scale: Scale | None = None,
    out_dtype: Any = None,
) -> Value:
    """A transposed convolution as in PyTorch: `w` is [C, K / groups, ...]."""
    operands = self._tensor("x", x), self._tensor("w", w)
    problem = operations.conv_transpose_problem(*operands, stride, padding, output_padding, dilation, groups)
    return product(self, problem, x, w, scale, out_dtype)


def matmul(self: GraphCore, a: Value, b: Value, scale: Scale | None = None, out_dtype: Any = None) -> Value:
    """[..., m, k] times [..., k, n], with the batch axes broadcast.

    `scale` is a number, a value [n] for the columns or [m, 1] for the rows, or a tuple of those.
    """
    return product(
        self, operations.matmul_problem(self._tensor("a", a), self._tensor("b", b)), a, b, scale, out_dtype
    )


def product(
    self: GraphCore, problem: Problem, a: Value, b: Value, scale: Scale | None = None, out_dtype: Any = None
) -> Value:
    """The product of `problem`, without its epilogue, times `scale` and in `out_dtype`."""
    factors = () if scale is None else scale if isinstance(scale, tuple) else (scale,)
    default = product_dtype(problem.dtype)
    wanted = None if out_dtype is None else dtype_name(out_dtype, RESULT_DTYPES)
    dtype = wanted or default
    if wanted in QUANTIZED or (factors and not wanted and DTYPES[default].is_integer):
        dtype = "float32"
    elif factors and DTYPES[dtype].is_integer:
        raise InputError(f"out_dtype {dtype} is for exact sums, with no scale; choose a float or 8-bit dtype")
    value = self._append(
        nodes.product_node(problem, (a.source, b.source), None if dtype == default else dtype)
    )
    for factor in factors:
        is_single = isinstance(factor, Value) and factor.shape == (1,)
        value = (arithmetic.mul if is_single else arithmetic.scale)(self, value, factor)
    return arithmetic.quantize(self, value, 1, wanted) if wanted in QUANTIZED else value
