"""A product with its scales, and a result dtype of its own, from a user's arguments."""

from collections.abc import Sequence
from numbers import Real

from msgspec.structs import replace

from tuner.graphs.arguments import dtype_name
from tuner.graphs.dtypes import DTYPES, RESULT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import activation_step, bias_axis, broadcast_operand
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Tensor

Scale = float | Tensor


def scaled_problem(
    plain: Problem,
    *,
    scale: Scale | Sequence[Scale] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: float | None = None,
    activation: str | None = None,
    out_scale: Scale | None = None,
    out_dtype: object = None,
    out: Tensor | None = None,
) -> Problem:
    """`activation(plain * scale + bias + residual * residual_scale) * out_scale`, rounded to `out_dtype`.

    A 1-D scale or bias is per channel, or per column for a matmul. Several scales are all applied.
    """
    scales = [] if scale is None else scale if isinstance(scale, list | tuple) else [scale]
    steps = [*plain.epilogue, *(_scale_step(plain, "scale", each) for each in scales)]
    if bias is not None:
        steps.append(Step("add", _per_channel(plain, "bias", bias)))
    if residual is not None:
        operand = broadcast_operand("residual", residual, plain.out.shape)
        if residual_scale is None:
            steps.append(Step("add", operand))
        else:
            steps.append(Step("add_scaled", operand, _number("residual_scale", residual_scale, "a number")))
    elif residual_scale is not None:
        raise InputError("residual_scale is given without a residual; pass both or neither")
    if activation is not None:
        steps.append(activation_step(activation))
    if out_scale is not None:
        steps.append(_scale_step(plain, "out_scale", out_scale))
    return replace(plain, out=_result(plain, bool(steps), out_dtype, out), epilogue=tuple(steps))


def _scale_step(plain: Problem, name: str, scale: object) -> Step:
    if not isinstance(scale, Tensor):
        return Step("scale", value=_number(name, scale, "a number or an array"))
    if scale.elements == 1:
        scale = Tensor((), (), scale.dtype)
    return Step("mul", _per_channel(plain, name, scale))


def _per_channel(plain: Problem, name: str, operand: Tensor) -> Tensor:
    return broadcast_operand(name, operand, plain.out.shape, bias_axis(plain) if operand.rank == 1 else None)


def _number(name: str, value: object, allowed: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be {allowed}, not {value!r}")
    return float(value)


def _result(plain: Problem, has_steps: bool, out_dtype: object, out: Tensor | None) -> Tensor:
    if out_dtype is not None:
        dtype = dtype_name(out_dtype, RESULT_DTYPES)
    elif out and DTYPES[plain.dtype].is_8_bit:
        dtype = out.dtype
    else:
        holds_sums = DTYPES[plain.out.dtype].is_integer and not DTYPES[plain.out.dtype].is_8_bit
        dtype = "float32" if has_steps and holds_sums else plain.out.dtype
    if out is None:
        return replace(plain.out, dtype=dtype)
    if out.shape != plain.out.shape:
        raise InputError(f"out has shape {out.shape}, but the result has {plain.out.shape}")
    if out.dtype != dtype:
        raise InputError(f"out has dtype {out.dtype}, but the result has {dtype}")
    if out.overlaps:
        raise InputError(f"out has strides {out.strides}, which make its elements overlap")
    return out
