"""The one-shot functions.

Arrays are in logical N, C, (D,) (H,) W order, and their strides give the layout. The result is the same
kind of array as the first argument, and the work is queued on that library's current stream. A problem
that is not cached is dealt with as `configure(on_miss=...)` says. No gradient is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tuner.errors import InputError
from tuner.graphs import operations
from tuner.graphs.arguments import integers
from tuner.graphs.norm import Norm, norm_problem
from tuner.graphs.operations import Padding, PerAxis
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Shape, Tensor
from tuner.runtime.oneshot import dispatch

_Tensors = dict[str, Tensor]
_Sizes = Callable[[Shape], Shape]
# By whether the weight and the bias are left out. The names join a call's key, as the two look alike.
_NORM_NAMES: dict[tuple[bool, bool], tuple[str, ...]] = {
    (False, False): ("x", "weight", "bias"),
    (False, True): ("x", "weight"),
    (True, False): ("x", "bias"),
    (True, True): ("x",),
}


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: Any = None,
    out: Any = None,
) -> Any:
    """`activation(convolution(x, w) + bias + residual)`, in 1, 2 or 3 dimensions.

    `w` is [K, C / groups, ...]. `padding` is an integer, one for each axis, a (before, after) pair for
    each axis, "same" or "valid".
    """
    options = (activation, stride, padding, dilation, groups)
    return dispatch(_conv, ("x", "w", "bias", "residual"), (x, w, bias, residual), out, options)


def conv_dgrad(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Any = None,
) -> Any:
    """The gradient of a convolution with respect to its input, which has `input_shape`."""
    return dispatch(_conv_dgrad, ("dy", "w"), (dy, w), out, (input_shape, stride, padding, dilation, groups))


def conv_wgrad(
    x: Any,
    dy: Any,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Any = None,
) -> Any:
    """The gradient of a convolution with respect to its filter, which has `weight_shape`."""
    return dispatch(_conv_wgrad, ("x", "dy"), (x, dy), out, (weight_shape, stride, padding, dilation, groups))


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Any = None,
) -> Any:
    """A transposed convolution, as in PyTorch: `w` is [C, K / groups, ...]."""
    options = (stride, padding, output_padding, dilation, groups)
    return dispatch(_conv_transpose, ("x", "w", "bias"), (x, w, bias), out, options)


def matmul(
    a: Any, b: Any, bias: Any = None, activation: str | None = None, residual: Any = None, out: Any = None
) -> Any:
    """`activation(a @ b + bias + residual)`, with NumPy's rules for batch axes and vectors."""
    return dispatch(_matmul, ("a", "b", "bias", "residual"), (a, b, bias, residual), out, (activation,))


def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: str | None = None,
    out: Any = None,
) -> Any:
    """`activation(normalised * weight + bias)`, with `x` [N, C, ...] normalised as in PyTorch's group norm.

    `weight` and `bias` are [C], and need not have the dtype of `x`.
    """
    names = _NORM_NAMES[weight is None, bias is None]
    given = (x, *[each for each in (weight, bias) if each is not None])
    return dispatch(_group_norm, names, given, out, (groups, eps, activation, names))


def _group_norm(
    t: _Tensors, groups: int, eps: float, activation: str | None, _names: object, sizes: _Sizes = tuple
) -> tuple[Norm, Tensor]:
    step = None if activation is None else operations.activation_step(activation)
    problem = norm_problem(t["x"], groups, t.get("weight"), t.get("bias"), eps, step, **_out(t))
    return problem, problem.out


def _out(tensors: _Tensors) -> dict[str, Any]:
    return {"out": tensors.get("out")}


def _fused(problem: Problem, tensors: _Tensors, activation: str | None = None) -> tuple[Problem, Tensor]:
    fused = operations.with_epilogue(problem, tensors.get("bias"), tensors.get("residual"), activation)
    return fused, fused.out


def _conv(
    t: _Tensors, activation: str | None, *geometry: Any, sizes: _Sizes = tuple
) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_problem(t["x"], t["w"], *geometry, **_out(t)), t, activation)


def _conv_dgrad(t: _Tensors, shape: Any, *geometry: Any, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    shape = sizes(integers("input_shape", shape, least=0))
    return _fused(operations.conv_dgrad_problem(t["dy"], t["w"], shape, *geometry, **_out(t)), t)


def _conv_wgrad(t: _Tensors, *geometry: Any, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_wgrad_problem(t["x"], t["dy"], *geometry, **_out(t)), t)


def _conv_transpose(t: _Tensors, *geometry: Any, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_transpose_problem(t["x"], t["w"], *geometry, **_out(t)), t)


def _matmul(t: _Tensors, activation: str | None, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    a, b = t["a"], t["b"]
    if a.rank != 1 and b.rank != 1:
        return _fused(operations.matmul_problem(a, b, t.get("out")), t, activation)

    # A vector is a matrix of one row, or of one column, and the result lacks that axis.
    left = operations.with_rank(a, 2) if a.rank == 1 else a
    right = operations.with_rank(b, 2, 0) if b.rank == 1 else b
    problem = operations.matmul_problem(left, right)
    *batch, rows, columns = range(problem.out.rank)
    kept = [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)]
    result = problem.out.permuted(kept)
    if "out" in t and (t["out"].shape, t["out"].dtype) != (result.shape, result.dtype):
        raise InputError(
            f"out is {t['out'].dtype} {t['out'].shape}, but the result is {result.dtype} {result.shape}"
        )
    groups = [[kept.index(axis)] if axis in kept else [] for axis in range(problem.out.rank)]
    operands = {
        name: operations.broadcast_operand(name, t[name], result.shape).merged(*groups)
        for name in ("bias", "residual")
        if name in t
    }
    return operations.with_epilogue(
        problem, operands.get("bias"), operands.get("residual"), activation
    ), result
