"""A layer in other dtypes, with the scales that they need, as workloads state them in words."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs.arguments import choice
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, product_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.operations import bias_axis
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Tensor, packed

# A layer is built in this dtype, which takes any steps, and is then given its own.
STAND_IN = "float32"
SCALES = ("tensor", "channel", "row")
ONLY_MATMULS_HAVE_ROWS = "only a matmul has a scale for each row; use tensor or channel"
_MOST_SCALES = 4
_OTHER_WORDS = {"scalar": "tensor", "column": "channel", "token": "row"}


def scale_kinds(name: str, text: str) -> tuple[str, ...]:
    """From "none", or words such as "channel", "per-tensor" or "row+channel"."""
    if (text := text.strip().lower()) in ("", "none"):
        return ()
    words = [re.sub(r"^per[ _-]?|[ _-]?wise$", "", word.strip()) for word in text[:80].split("+")]
    if len(words) > _MOST_SCALES:
        raise InputError(f"{name} may have at most {_MOST_SCALES} parts, not {len(words)}")
    return tuple(
        choice(name, _OTHER_WORDS.get(word, word), (*SCALES, "none")) for word in words if word != "none"
    )


def scale_kind(problem: Problem, scale: Tensor) -> str:
    if scale.elements == 1:
        return "tensor"
    return "channel" if scale.shape[bias_axis(problem)] > 1 else "row"


def retyped(
    layer: Problem,
    operands: Sequence[str],
    out_dtype: str | None = None,
    scales: Sequence[str] = (),
    out_scales: Sequence[str] = (),
    bias_dtype: str | None = None,
) -> Problem:
    """`operands` are the dtypes of a and b. `scales` go before the layer's steps, and `out_scales` after.

    A residual has the result's dtype. So has a bias by default, but float32 where that has 8 bits.
    """
    if out_dtype is None:
        out_dtype = product_dtype(operands[0])
        if out_dtype not in FLOAT_DTYPES and (layer.epilogue or scales or out_scales):
            out_dtype = STAND_IN
    bias_dtype = bias_dtype or (STAND_IN if DTYPES[out_dtype].is_8_bit else out_dtype)
    steps, bias_shape = [_scale(layer, kind) for kind in scales], _shape(layer, "channel")
    for step in layer.epilogue:
        if step.operand:
            is_bias = step.operand.shape == bias_shape and all(each.kind != "add" for each in steps)
            step = replace(step, operand=replace(step.operand, dtype=bias_dtype if is_bias else out_dtype))
        steps.append(step)
    steps += [_scale(layer, kind) for kind in out_scales]
    tensors = zip((layer.a, layer.b, layer.out), (operands[0], operands[-1], out_dtype), strict=True)
    a, b, out = (replace(tensor, dtype=dtype) for tensor, dtype in tensors)
    return replace(layer, a=a, b=b, out=out, epilogue=tuple(steps))


def _scale(layer: Problem, kind: str) -> Step:
    if kind == "row" and layer.conv:
        raise InputError(ONLY_MATMULS_HAVE_ROWS)
    return Step("mul", packed(_shape(layer, kind), STAND_IN))


def _shape(layer: Problem, kind: str) -> tuple[int, ...]:
    axes = {"tensor": (), "channel": (bias_axis(layer),), "row": range(layer.out.rank - 1)}[kind]
    return tuple(size if axis in axes else 1 for axis, size in enumerate(layer.out.shape))
