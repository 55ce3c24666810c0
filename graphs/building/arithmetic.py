"""Literals, casts, arithmetic, activations and quantisation."""

from collections.abc import Callable, Sequence
from math import isfinite
from numbers import Integral
from typing import Any

import numpy as np

from tuner.graphs import nodes, operations
from tuner.graphs.arguments import MAX_INTEGER, axis_of, choice, dtype_name, integer, real
from tuner.graphs.core import GraphCore, Value
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.functions import FUNCTIONS, compute_dtype, kind_of
from tuner.graphs.meaning import converted
from tuner.graphs.nodes.base import broadcast_shape
from tuner.graphs.problem import Bounds

Operand = Value | float

# A literal is hashed for every key and written out with the graph. Weights are constant inputs.
MAX_LITERAL_ELEMENTS = 2**16


def literal(self: GraphCore, values: Any, dtype: Any = None) -> Value:
    """A number or a small array that the graph carries. Python's floats are float32 by default."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"values must be a number or an array of numbers on the host: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name not in DTYPES:
        raise InputError(f"values must be a number or an array of numbers, not of {array.dtype}")
    if array.size > MAX_LITERAL_ELEMENTS:
        raise InputError(
            f"a literal has at most {MAX_LITERAL_ELEMENTS} elements, not {array.size}; "
            "declare an input with constant=True"
        )
    default = "float32" if array.dtype == np.float64 else array.dtype
    name = dtype_name(default if dtype is None else dtype)
    stored = converted(array, name)
    if DTYPES[name].is_integer and (stored != array).any():
        raise InputError(f"{name} does not hold the value {array[stored != array][0]}; choose another dtype")
    return self._append(nodes.Literal((), array.shape, name, stored.tobytes()))


def cast(self: GraphCore, x: Value, dtype: Any) -> Value:
    """Convert `x`. Floats are truncated towards 0 to become integers; `quantize` rounds them."""
    self._tensor("x", x)
    return self._append(nodes.Elementwise((x.source,), "cast", dtype_name(dtype)))


def apply(self: GraphCore, function: str, *operands: Operand) -> Value:
    """An elementwise function by its name. The operands, values or numbers, broadcast by NumPy's rule."""
    name = choice("function", function, [each for each in FUNCTIONS if each != "cast"])
    row = FUNCTIONS[name]
    if len(operands) != row.arity:
        raise InputError(f"{name} takes {row.arity} operands, not {len(operands)}")
    arguments = (("x",), ("a", "b"), ("condition", "a", "b"))[row.arity - 1]
    dtypes = [_dtype(self, *each) for each in zip(arguments, operands, strict=True)]
    computed = compute_dtype(name, dtypes)
    given = [each for each in operands if isinstance(each, Value)]
    broadcast_shape((), *(each.shape for each in given))
    dtype = "bool" if row.gives == "bool" else _result_dtype(computed, given)
    values = [each if isinstance(each, Value) else _number(self, each, computed) for each in operands]
    return self._append(nodes.Elementwise(tuple(value.source for value in values), name, dtype))


def of_one(function: str) -> Callable[[GraphCore, Value], Value]:
    def method(self: GraphCore, x: Value) -> Value:
        return apply(self, function, x)

    return _named(method, function)


def of_two(function: str) -> Callable[[GraphCore, Operand, Operand], Value]:
    def method(self: GraphCore, a: Operand, b: Operand) -> Value:
        return apply(self, function, a, b)

    return _named(method, function)


def activation(function: str) -> Callable[..., Value]:
    def method(self: GraphCore, x: Value) -> Value:
        return unary(self, function, x)

    return _named(method, function)


def where(self: GraphCore, condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where the bool `condition` holds, and else `b`."""
    return apply(self, "where", condition, a, b)


def elu(self: GraphCore, x: Value, alpha: float = 1.0) -> Value:
    return apply(self, "elu", x, real("alpha", alpha))


def add(self: GraphCore, a: Operand, b: Operand) -> Value:
    """`a + b`, broadcast by NumPy's rule. Either may be a number."""
    return _commutative(self, nodes.Add, a, b)


def mul(self: GraphCore, a: Operand, b: Operand) -> Value:
    """`a * b`, broadcast by NumPy's rule. Either may be a number."""
    return _commutative(self, nodes.Mul, a, b)


def bias(self: GraphCore, x: Value, bias: Value, axis: int | None = None) -> Value:
    """Add `bias`. A 1-D one goes along `axis`: by default channels, or a matmul's columns."""
    return _per_channel(self, nodes.Add, x, "bias", bias, axis)


def scale(self: GraphCore, x: Value, factor: Value | float, axis: int | None = None) -> Value:
    """Multiply by a number, or by a tensor that is placed as a bias is."""
    if isinstance(factor, Value):
        return _per_channel(self, nodes.Mul, x, "factor", factor, axis)
    return unary(self, "scale", x, real("factor", factor))


def leaky_relu(self: GraphCore, x: Value, negative_slope: float = operations.DEFAULT_SLOPE) -> Value:
    return unary(self, "leaky_relu", x, real("negative_slope", negative_slope))


def gelu(self: GraphCore, x: Value, approximate: str = "none") -> Value:
    """The exact GELU, or with `approximate="tanh"` its tanh form."""
    exact = choice("approximate", approximate, ("none", "tanh")) == "none"
    return unary(self, "gelu" if exact else "gelu_tanh", x)


def clamp(self: GraphCore, x: Value, min: float | None = None, max: float | None = None) -> Value:
    """Keep `x` between two numbers, of which one may be left out."""
    if kind_of(self._tensor("x", x).dtype) == "int" and not _is_product(self, x):
        bounds = [(name, v) for name, v in (("maximum", min), ("minimum", max)) if v is not None]
        if bounds and all(isinstance(v, Integral) for _, v in bounds):
            for name, bound in bounds:
                x = apply(self, name, x, bound)
            return x
    low, high = (v if v is None else real(name, v) for name, v in (("min", min), ("max", max)))
    return unary(self, "clamp", x, bounds=(low, high))


def quantize(
    self: GraphCore, x: Value, scale: Operand, dtype: Any = "int8", axis: int | None = None
) -> Value:
    """`x / scale` in int8 or FP8, rounded to nearest even and saturated. A 1-D `scale` goes along `axis`."""
    return _scaling(self, nodes.Quantize, x, scale, dtype, axis)


def dequantize(
    self: GraphCore, x: Value, scale: Operand, dtype: Any = "float32", axis: int | None = None
) -> Value:
    """`x * scale`, of 8-bit values or int32 sums. A 1-D `scale` goes along `axis`."""
    return _scaling(self, nodes.Dequantize, x, scale, dtype, axis)


def unary(
    self: GraphCore, function: str, x: Value, value: float | None = None, bounds: Bounds | None = None
) -> Value:
    self._tensor("x", x)
    return self._append(nodes.Unary((_as_float(self, x).source,), function, value, bounds))


def _named(method: Any, name: str) -> Any:
    method.__name__, method.__qualname__ = name, f"Graph.{name}"
    method.__doc__ = f"The elementwise function `{name}`."
    return method


def _dtype(self: GraphCore, name: str, operand: object) -> str:
    if isinstance(operand, bool | np.bool_):
        return "bool"
    if isinstance(operand, Integral):
        integer(name, operand, least=-MAX_INTEGER - 1)
        return "int64"
    return "float32" if isinstance(operand, float | np.floating) else self._tensor(name, operand).dtype


def _number(self: GraphCore, number: float, computed: str) -> Value:
    is_flag = isinstance(number, bool | np.bool_)
    return literal(self, bool(number)) if is_flag or computed == "bool" else literal(self, number, computed)


def _precedence(value: Value) -> tuple[int, int, bool, bool]:
    """The larger, or else the computed one, gives the result its dtype."""
    return value.tensor.elements, len(value.shape), _is_float(value), isinstance(value.source, int)


def _result_dtype(computed: str, values: Sequence[Value]) -> str:
    alike = [value for value in values if kind_of(value.dtype) == kind_of(computed)]
    if not alike:
        return computed
    if kind_of(computed) == "float":
        return max(alike, key=_precedence).dtype
    widest = max(value.tensor.item_bytes for value in alike)
    dtype, *others = {value.dtype for value in alike if value.tensor.item_bytes == widest}
    return "int32" if others else dtype  # neither of int8 and uint8 holds the other


def _is_float(value: Value) -> bool:
    return kind_of(value.dtype) == "float"


def _is_product(self: GraphCore, value: Value) -> bool:
    return isinstance(value.source, int) and isinstance(self._nodes[value.source], nodes.Product)


def _as_float(self: GraphCore, value: Value) -> Value:
    return value if _is_float(value) else cast(self, value, "float32")


def _commutative(self: GraphCore, kind: type[nodes.Add | nodes.Mul], a: Operand, b: Operand) -> Value:
    """Where it can be, the node is one that an epilogue takes."""
    function = str(kind.__struct_config__.tag)
    floats = "float" in (kind_of(_dtype(self, "a", a)), kind_of(_dtype(self, "b", b)))
    if floats:  # the exact sums of int8 products need the range of float32
        a, b = (_as_float(self, v) if isinstance(v, Value) and _is_product(self, v) else v for v in (a, b))
    swap = isinstance(b, Value) and (not isinstance(a, Value) or _precedence(b) > _precedence(a))
    value, name, other = (b, "a", a) if swap else (a, "b", b)
    if isinstance(value, Value) and _is_float(value):
        if not isinstance(other, Value):
            if kind is nodes.Mul and isfinite(other):
                return unary(self, "scale", value, float(other))
        elif not _broadcast_together(value, other):
            raise InputError(f"{name} has shape {other.shape}, which does not broadcast with {value.shape}")
        elif broadcast_shape(value.shape, other.shape) == value.shape:
            return self._append(kind((value.source, _as_float(self, other).source)))
    return apply(self, function, a, b)


def _broadcast_together(a: Value, b: Value) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))


def _per_channel(
    self: GraphCore, kind: type[nodes.Add | nodes.Mul], x: Value, name: str, other: Value, axis: int | None
) -> Value:
    rank, operand = self._tensor("x", x).rank, self._tensor(name, other)
    if axis is not None:
        axis = axis_of("axis", axis, rank)
    elif operand.rank == 1:
        axis = x.bias_axis
        if axis is None and rank > 2:
            raise InputError(f"x is not from a convolution or matmul, so a 1-D {name} needs an axis")
    operations.broadcast_operand(name, operand, x.shape, axis)
    return self._append(kind((_as_float(self, x).source, _as_float(self, other).source), axis))


def _scaling(
    self: GraphCore,
    kind: type[nodes.Quantize | nodes.Dequantize],
    x: Value,
    scale: Operand,
    dtype: Any,
    axis: int | None,
) -> Value:
    rank, name = self._tensor("x", x).rank, dtype_name(dtype)
    axis = None if axis is None else axis_of("axis", axis, rank)
    if not isinstance(scale, Value):
        row = DTYPES["float32"]
        if not row.smallest <= real("scale", scale) <= row.largest:
            raise InputError(f"scale must be above 0 and within the range of float32, not {scale}")
        scale = literal(self, scale, "float32")
    if self._tensor("scale", scale).elements == 1:
        axis = None
    return self._append(kind((x.source, scale.source), name, axis))
