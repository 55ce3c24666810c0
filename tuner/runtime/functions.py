"""The one-shot functions.

Arrays are in logical N, C, (D,) (H,) W order, and their strides give the layout. The result is the same
kind of array as the first argument, and the work is queued on that library's current stream. A problem
that is not cached is dealt with as `configure(on_miss=...)` says. No gradient is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tuner.errors import InputError
from tuner.graphs import operations
from tuner.graphs.arguments import integers
from tuner.graphs.norm import Norm, norm_problem
from tuner.graphs.operations import Padding, PerAxis
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.scaling import scaled_problem
from tuner.graphs.tensor import Shape, Tensor
from tuner.runtime.oneshot import Describe, dispatch
from tuner.runtime.scales import scale_array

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
    scale: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
) -> Any:
    """`activation(convolution(x, w) * scale + bias + residual) * out_scale`, in 1, 2 or 3 dimensions.

    `w` is [K, C / groups, ...]. `padding` is an integer, one for each axis, a (before, after) pair for
    each axis, "same" or "valid". The scales and `out_dtype` are as for `matmul`; a 1-D scale is per channel.
    """
    options = (activation, stride, padding, dilation, groups)
    if scale is None and out_dtype is None and out_scale is None:
        return dispatch(_conv, ("x", "w", "bias", "residual"), (x, w, bias, residual), out, options)
    return _scaled(_conv, {"x": x, "w": w}, scale, bias, residual, out_scale, out_dtype, out, options)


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
    scale: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
) -> Any:
    """A transposed convolution, as in PyTorch: `w` is [C, K / groups, ...].

    The scales and `out_dtype` are as for `conv`, but the operands cannot have 8 bits.
    """
    options = (stride, padding, output_padding, dilation, groups)
    if scale is None and out_dtype is None and out_scale is None:
        return dispatch(_conv_transpose, ("x", "w", "bias"), (x, w, bias), out, options)
    return _scaled(_conv_transpose, {"x": x, "w": w}, scale, bias, None, out_scale, out_dtype, out, options)


def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    out: Any = None,
    scale: Any = None,
    out_dtype: Any = None,
    out_scale: Any = None,
) -> Any:
    """`activation(a @ b * scale + bias + residual) * out_scale`, by NumPy's rules for batches and vectors.

    A scale is a number, or an array of one element, of one for each column [n], or for each row [m, 1].
    `scale` may be a tuple of them, such as those of `a` and `b`. Their values never cause a new search.

    The result has `out_dtype`, or else the operands'; for 8-bit operands `out`'s or float32, and int32 for
    a plain int8 product. An 8-bit result is rounded to nearest even, and saturates.
    """
    if scale is None and out_dtype is None and out_scale is None:
        return dispatch(_matmul, ("a", "b", "bias", "residual"), (a, b, bias, residual), out, (activation,))
    return _scaled(_matmul, {"a": a, "b": b}, scale, bias, residual, out_scale, out_dtype, out, (activation,))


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


def _scaled(
    describe: Describe,
    arrays: dict[str, Any],
    scale: Any,
    bias: Any,
    residual: Any,
    out_scale: Any,
    out_dtype: Any,
    out: Any,
    options: tuple[Any, ...],
) -> Any:
    """`arrays` starts as the operands, and gains the others in the order of the problem's inputs."""
    first = next(iter(arrays.values()))
    if isinstance(scale, tuple):
        for place, each in enumerate(scale):
            arrays[f"scale[{place}]"] = scale_array("scale", each, first)
    elif scale is not None:
        arrays["scale"] = scale_array("scale", scale, first)
    if bias is not None:
        arrays["bias"] = bias
    if residual is not None:
        arrays["residual"] = residual
    if out_scale is not None:
        arrays["out_scale"] = scale_array("out_scale", out_scale, first)
    names = tuple(arrays)
    return dispatch(_with_result, names, tuple(arrays.values()), out, (describe, out_dtype, names, *options))


def _with_result(
    t: _Tensors, describe: Describe, out_dtype: Any, _names: object, *options: Any, sizes: _Sizes = tuple
) -> tuple[AnyProblem, Tensor]:
    return describe(t, *options, out_dtype=out_dtype)


def _group_norm(
    t: _Tensors, groups: int, eps: float, activation: str | None, _names: object, sizes: _Sizes = tuple
) -> tuple[Norm, Tensor]:
    step = None if activation is None else operations.activation_step(activation)
    problem = norm_problem(t["x"], groups, t.get("weight"), t.get("bias"), eps, step, out=t.get("out"))
    return problem, problem.out


def _fused(
    plain: Problem, t: _Tensors, activation: str | None = None, out_dtype: Any = None
) -> tuple[Problem, Tensor]:
    scales = [tensor for name, tensor in t.items() if name.startswith("scale")]
    others: dict[str, Any] = {name: t.get(name) for name in ("bias", "residual", "out_scale", "out")}
    fused = scaled_problem(plain, scale=scales, activation=activation, out_dtype=out_dtype, **others)
    return fused, fused.out


def _conv(
    t: _Tensors, activation: str | None, *geometry: Any, sizes: _Sizes = tuple, out_dtype: Any = None
) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_problem(t["x"], t["w"], *geometry), t, activation, out_dtype)


def _conv_dgrad(t: _Tensors, shape: Any, *geometry: Any, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    shape = sizes(integers("input_shape", shape, least=0))
    return _fused(operations.conv_dgrad_problem(t["dy"], t["w"], shape, *geometry), t)


def _conv_wgrad(t: _Tensors, *geometry: Any, sizes: _Sizes = tuple) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_wgrad_problem(t["x"], t["dy"], *geometry), t)


def _conv_transpose(
    t: _Tensors, *geometry: Any, sizes: _Sizes = tuple, out_dtype: Any = None
) -> tuple[Problem, Tensor]:
    return _fused(operations.conv_transpose_problem(t["x"], t["w"], *geometry), t, None, out_dtype)


def _matmul(
    t: _Tensors, activation: str | None, sizes: _Sizes = tuple, out_dtype: Any = None
) -> tuple[Problem, Tensor]:
    a, b = t["a"], t["b"]
    if a.rank != 1 and b.rank != 1:
        return _fused(operations.matmul_problem(a, b), t, activation, out_dtype)

    # A vector is a matrix of one row, or of one column, and the result lacks that axis.
    left = operations.with_rank(a, 2) if a.rank == 1 else a
    right = operations.with_rank(b, 2, 0) if b.rank == 1 else b
    problem = operations.matmul_problem(left, right)
    *batch, rows, columns = range(problem.out.rank)
    kept = [*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)]
    shape = problem.out.permuted(kept).shape
    if "out" in t and t["out"].shape != shape:
        raise InputError(f"out has shape {t['out'].shape}, but the result has {shape}")
    groups = [[kept.index(axis)] if axis in kept else [] for axis in range(problem.out.rank)]
    others: dict[str, Any] = {
        name: tensor
        if "scale" in name and tensor.elements == 1
        else operations.broadcast_operand(name, tensor, shape).merged(*groups)
        for name, tensor in t.items()
        if name not in ("a", "b", "out")
    }
    if "out" in t:
        others["out"] = replace(problem.out, dtype=t["out"].dtype)
    fused, out = _fused(problem, others, activation, out_dtype)
    return fused, out.permuted(kept)
