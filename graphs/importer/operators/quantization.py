"""QuantizeLinear and DequantizeLinear. Only symmetric 8-bit forms become the builder's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner.graphs.arguments import axis_of
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.functions import QUANTIZED
from tuner.graphs.importer.draft import Draft, Operand, type_name

_RANGES = {f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (4, 8, 16)}
_RANGES |= {f"uint{bits}": (0, 2**bits - 1) for bits in (4, 8, 16)}


def _quantize(
    g: Draft,
    x: Value,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Value:
    if isinstance(scale, np.ndarray) and not np.isfinite(scale.astype(np.float32)).all():
        raise InputError(
            "its scale is not finite, as when an attention mask is calibrated; "
            "quantise only the products, with op_types_to_quantize=['Conv', 'Gemm', 'MatMul']"
        )
    dtype = str(zero.dtype) if zero is not None else type_name(output_dtype) if output_dtype else "uint8"
    if _is_symmetric(g, dtype, zero, block_size) and (saturate or dtype in _RANGES):
        return g.quantize(x, _scale(g, scale), dtype, _axis(scale, axis))
    if dtype not in _RANGES:
        raise InputError(f"{dtype} is supported only with saturation, no blocks and a zero point of 0")
    scale, zero = (_spread(g, each, x.shape, axis, block_size) for each in (scale, zero))
    y = g.apply("round", g.div(g.cast(x, "float32"), g.value(scale)))
    y = g.clamp(y if zero is None else g.add(y, g.value(zero)), *_RANGES[dtype])
    return g.cast(y, dtype if dtype in DTYPES else "int32")


def _dequantize(
    g: Draft,
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    dtype = g.dtype(type_name(output_dtype) if output_dtype else str(scale.dtype))
    # A bias is no operand of a product. A single number may be a parameter, such as what a Pad fills with.
    folds = isinstance(x, np.ndarray) and (x.dtype == np.int32 or x.shape in ((), (1,)))
    if not folds and _is_symmetric(g, str(x.dtype), zero, block_size):
        x = g.weight(x) if isinstance(x, np.ndarray) and x.size > 1 else g.value(x)
        return g.dequantize(x, _scale(g, scale), dtype, _axis(scale, axis))
    scale, zero = (_spread(g, each, x.shape, axis, block_size) for each in (scale, zero))
    if isinstance(x, np.ndarray) and isinstance(scale, np.ndarray) and isinstance(zero, np.ndarray | None):
        with np.errstate(over="ignore"):  # a mask's least number may come back as -inf
            return np.asarray((x.astype(np.float32) - (0 if zero is None else zero)) * scale).astype(dtype)
    y = g.cast(g.value(x), "float32")
    return g.cast(g.mul(y if zero is None else g.sub(y, g.value(zero)), g.value(scale)), dtype)


def _is_symmetric(g: Draft, dtype: str, zero: Operand | None, block_size: int) -> bool:
    is_centred = zero is None or (isinstance(zero, np.ndarray) and not zero.astype(np.float32).any())
    if dtype in QUANTIZED and is_centred and not block_size:
        return True
    form = "blocks" if block_size else "zero points" if dtype in QUANTIZED else dtype
    way_out = "for 8-bit arithmetic, quantise activations and weights symmetrically to int8"
    g.notes[f"Quantisation with {form} runs dequantised; {way_out}."] = None
    return False


def _axis(scale: Operand, axis: int) -> int | None:
    return None if set(scale.shape) <= {1} else axis


def _scale(g: Draft, scale: Operand) -> Value:
    is_vector = isinstance(scale, np.ndarray) and scale.size > 1
    return g.weight(g.constant(scale)) if is_vector else g.value(scale)


def _spread(g: Draft, given: Any, shape: tuple[int, ...], axis: int, block_size: int) -> Any:
    """A scale or zero point in float32, in a shape that broadcasts to x's."""
    if given is None:
        return None
    is_known = isinstance(given, np.ndarray)
    given = given.astype(np.float32) if is_known else g.cast(g.value(given), "float32")
    if block_size:
        return np.take(g.constant(given), np.arange(shape[axis]) // block_size, axis)
    after = None if _axis(given, axis) is None else len(shape) - 1 - axis_of("axis", axis, len(shape))
    sizes = () if after is None else (-1, *[1] * after)
    return given.reshape(sizes) if is_known else g.reshape(given, sizes)


OPERATORS: dict[str, Callable[..., Any]] = {
    f"{domain}{name}": function
    for domain in ("", "com.microsoft.")
    for name, function in (("QuantizeLinear", _quantize), ("DequantizeLinear", _dequantize))
}
